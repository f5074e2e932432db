"""Checks, tokenizes and truncates the texts to embed and the pairs to rerank, as sentence-transformers does."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import BadArgument, ContextOverflow, Error, TextFault
from pyweb.text.limits import MAX_TEXT_BYTES
from pyweb.text.tokenizer import Tokenizer, encode_batch, pair_template
from pyweb.weights.pack import Pack

_BATCH_TEXTS = 256
_BATCH_CHARACTERS = 20_000
"""Texts are tokenized in batches that end at either limit, which take a few milliseconds each."""


class Text(NamedTuple):
    tokens: NDArray[np.uint32]
    pooled: range
    """The positions whose states are averaged."""


class TextBuilder:
    def __init__(self, pack: Pack, tokenizer: Tokenizer, context: int, vocabulary: int) -> None:
        assert pack.pooling is not None
        self._pooling, self._tokenizer, self._vocabulary = pack.pooling, tokenizer, vocabulary
        stated = pack.pooling.max_seq_length or pack.tokenizer_config.get("model_max_length")
        self.longest = min(stated, context) if type(stated) is int and stated > 2 else context
        """The most tokens that a text, or a pair, may have."""
        self._noun = "document" if pack.pooling.reranker else "text"

    def texts(self, texts: Iterable[str], kind: str, prefix: str | None, truncate: bool) -> Iterator[list[Text]]:
        if kind not in ("query", "document"):
            raise BadArgument(f"kind must be query or document, not {kind!r:.60}")
        if not isinstance(prefix, str | None):
            raise BadArgument(f"prefix must be a string, not {type(prefix).__name__}")
        pooling, tokenizer = self._pooling, self._tokenizer
        prompt = pooling.prompts[kind] if prefix is None else prefix
        wrapped, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
        opening = wrapped.index(bare[0])  # special tokens before a text
        closing = len(wrapped) - opening - len(bare)  # and after it
        skipped = len(tokenizer.encode(prompt)) - closing if prompt and not pooling.includes_prompt else 0

        def prepare(index: int, tokens: list[int]) -> Text:
            self._check(index, tokens, truncate)
            cut = opening if pooling.truncates_left else self.longest - closing
            del tokens[cut : cut + max(len(tokens) - self.longest, 0)]
            if not (own := range(skipped, len(tokens))):
                self._refuse(BadArgument, index, "has no tokens to pool; leave empty texts out")
            return self._text(tokens, own)

        return self._prepare(texts, prepare, prompt, add_special_tokens=True)

    def pairs(self, query: str, documents: Iterable[str], truncate: bool) -> Iterator[list[Text]]:
        if not isinstance(query, str):
            raise BadArgument(f"the query must be a string, not {type(query).__name__}")
        reranker = self._pooling.reranker
        assert reranker is not None
        template, (first,) = pair_template(self._tokenizer), self._encode([reranker.prompt + query])
        if (room := self.longest - len(template.join([], []))) < 2:
            raise ContextOverflow(f"a context of {self.longest} tokens has no room for a pair; load with a larger one")

        def prepare(index: int, second: list[int]) -> Text:
            self._check(index, [token for token, _ in template.join(first, second)], truncate)
            # Transformers' `longest_first`: the shorter text keeps up to half the room, and the longer one the rest.
            shorter = min(len(first), len(second), room // 2)
            kept = shorter if len(first) <= len(second) else room - shorter
            pair = template.join(self._cut(first, kept), self._cut(second, room - kept))
            # `ops.embed` reads a token's type from its id.
            tokens = [token + kind * self._vocabulary * reranker.token_types for token, kind in pair]
            return self._text(tokens, range(len(tokens)))

        return self._prepare(documents, prepare)

    def _prepare(
        self,
        texts: Iterable[str],
        prepare: Callable[[int, list[int]], Text],
        prompt: str = "",
        add_special_tokens: bool = False,
    ) -> Iterator[list[Text]]:
        """Reads and tokenizes a batch at a time. `prepare` is given each text's index and tokens."""
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            cause = f"{self._noun}s must be a list of strings, not {type(texts).__name__}"
            raise BadArgument(f"{cause}; put a single {self._noun} in a list")
        numbered = enumerate(texts)
        while batch := self._next_batch(numbered, prompt):
            yield [*map(prepare, batch, self._encode(batch.values(), add_special_tokens))]

    def _next_batch(self, numbered: Iterator[tuple[int, str]], prompt: str) -> dict[int, str]:
        batch, characters = {}, 0
        for index, text in numbered:
            if not isinstance(text, str):
                self._refuse(BadArgument, index, f"is {type(text).__name__}, not a string")
            if len(text) > MAX_TEXT_BYTES or len(text.encode(errors="replace")) > MAX_TEXT_BYTES:
                self._refuse(ContextOverflow, index, f"has over {MAX_TEXT_BYTES >> 20} MiB; split it")
            batch[index] = prompt + text
            if (characters := characters + len(batch[index])) >= _BATCH_CHARACTERS or len(batch) == _BATCH_TEXTS:
                break
        return batch

    def _encode(self, texts: Iterable[str], add_special_tokens: bool = False) -> list[list[int]]:
        return encode_batch(
            self._tokenizer, map(str.lower, texts) if self._pooling.lowercase else texts, add_special_tokens
        )

    def _check(self, index: int, tokens: list[int], truncate: bool) -> None:
        if len(tokens) > self.longest and not truncate:
            counted = f"{len(tokens)} tokens{' with the query,' if self._pooling.reranker else ''}"
            problem = f"has {counted} and the model takes {self.longest}; split it, or ask to truncate"
            self._refuse(ContextOverflow, index, problem)
        if (largest := max(tokens, default=0)) >= self._vocabulary:
            token = self._tokenizer.decode([largest])
            self._refuse(BadArgument, index, f"has the token {token!r}, which the model has no weights for; remove it")

    def _cut(self, tokens: list[int], most: int) -> list[int]:
        return tokens[max(len(tokens) - most, 0) :] if self._pooling.truncates_left else tokens[:most]

    def _text(self, tokens: list[int], own: range) -> Text:
        pooled = {"mean": own, "cls": own[:1], "lasttoken": own[-1:]}[self._pooling.mode]
        return Text(np.array(tokens, np.uint32), pooled)

    def _refuse(self, kind: type[Error], index: int, problem: str) -> NoReturn:
        raise kind(f"{self._noun} {index} {problem}") from TextFault(index, problem)
