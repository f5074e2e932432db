"""The grammar matcher, which gives the mask of allowed tokens at each step of a reply, and its per-model cache."""

import codecs
from collections import deque
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property

from pyweb.errors import BadArgument
from pyweb.text.grammar.derivatives import derivative, forced_bytes
from pyweb.text.grammar.masks import MaskCache, TokenBytes
from pyweb.text.grammar.rules import EMPTY, NOTHING, Rule
from pyweb.text.tokenizer import Tokenizer, token_bytes

MAX_CACHE_BYTES = 64 << 20
_MAX_RULES = 64
"""The mask cache is cleared past either limit. `_MAX_RULES` bounds the schemas that it keeps alive."""

_CONTEXT_TOKENS = 4  # forced text is tokenized together with this many of the tokens before it
_MAX_FORCED_BYTES = 512  # longer forced text is tokenized in pieces


class GrammarCompiler:
    """Makes a model's matchers, and holds what they share: the vocabulary as bytes, and the mask cache.

    Special tokens in `shown` match as their text. No others are allowed, except `end_tokens` once the text is complete.
    """

    def __init__(
        self, tokenizer: Tokenizer, end_tokens: frozenset[int], vocabulary: int, shown: Collection[str]
    ) -> None:
        self.end_tokens = end_tokens
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._shown = shown
        self._rules: set[Rule] = set()

    def matcher(self, rule: Rule, prompt_tokens: Sequence[int]) -> "GrammarMatcher":
        if rule is NOTHING:
            raise BadArgument("no reply can meet these constraints; loosen them")
        if rule not in self._rules and len(self._rules) >= _MAX_RULES:
            self._rules.clear()
            self.masks.clear()
        self._rules.add(rule)
        return GrammarMatcher(self, rule, prompt_tokens)

    @cached_property
    def token_bytes(self) -> TokenBytes:
        tokens = token_bytes(self._tokenizer, self._shown)[: self._vocabulary]
        return TokenBytes([b"" if token in self.end_tokens else text for token, text in enumerate(tokens)])

    @cached_property
    def masks(self) -> MaskCache:
        return MaskCache(self.token_bytes, self.end_tokens, self._vocabulary)

    def tokenize(self, text: bytes, context: Sequence[int]) -> list[int]:
        """The canonical tokens of `text` after `context`, or none if the tokenizer would merge across their border."""
        before = b""
        for token in context:
            before = before + self.token_bytes[token] if self.token_bytes[token] else b""
        # The context may begin inside a character, and the text may end inside one.
        decoder = codecs.getincrementaldecoder("utf-8")("ignore")
        whole = decoder.decode(before + text)
        text = text[: max(len(text) - len(decoder.getstate()[0]), 0)]
        found: list[int] = []
        for token in reversed(self._tokenizer.encode(whole, add_special_tokens=False)):
            if not ((piece := self.token_bytes[token]) and text.endswith(piece)):
                break
            text = text.removesuffix(piece)
            found.append(token)
        return [] if text else found[::-1]


class GrammarMatcher:
    """The state of one reply under a grammar: `mask` says which tokens may come next, and `push` accepts one."""

    def __init__(self, compiler: GrammarCompiler, rule: Rule, prompt_tokens: Sequence[int]) -> None:
        self._compiler = compiler
        self._token_bytes = compiler.token_bytes
        self._rest = rule
        self._context = deque(prompt_tokens[-_CONTEXT_TOKENS:], _CONTEXT_TOKENS)
        self._forced = self._find_forced()

    @property
    def complete(self) -> bool:
        """Whether the text may end here."""
        return self._rest.nullable

    @property
    def finished(self) -> bool:
        """Whether the text must end here."""
        return self.complete and not self._rest.first_bytes

    @property
    def state(self) -> Hashable:
        """Two matchers in the same state allow the same texts from here on."""
        return self._rest

    @property
    def forced_count(self) -> int:
        """How many of the next tokens are known to be forced."""
        return len(self._forced)

    def mask(self) -> bytes:
        """Little-endian u32 words, in which bit t says that token t may come next. Equal masks are one object."""
        masks = self._compiler.masks
        if masks.held_bytes > MAX_CACHE_BYTES:
            masks.clear()
        return masks.get(self._rest)

    def forced(self) -> int | None:
        """The next token if the grammar leaves no choice of text (jump-forward decoding), or else None."""
        return self._forced[0] if self._forced else None

    def push(self, token: int) -> None:
        if text := self._token_bytes[token]:
            rest = derivative(self._rest, text)
        else:
            rest = EMPTY if self.complete and token in self._compiler.end_tokens else NOTHING
        if rest is NOTHING:
            raise BadArgument(f"token {token} may not come next; choose one that the mask allows")
        self._rest = rest
        self._context.append(token)
        if not (self._forced and self._forced.popleft() == token and self._forced):
            self._forced = self._find_forced()

    def _find_forced(self) -> deque[int]:
        text = forced_bytes(self._rest, _MAX_FORCED_BYTES)
        # The last token is left to the model, since it may merge with what follows.
        return deque(self._compiler.tokenize(text, self._context)[:-1] if len(text) > 1 else [])
