"""A reply's log-probabilities, in the forms that OpenAI has for chats, for responses and for completions."""

import asyncio
import codecs
import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from pyweb.results import TokenLogprob
from pyweb.server.openai.catalog import ServedModel
from pyweb.server.openai.parameters import Json
from pyweb.stream import Stream
from pyweb.weights.formats import Floats

_LOGIT_ROWS = 128
"""How many of a prompt's rows of logits are read at once. A row may take a megabyte."""


class LogprobWriter(ABC):
    """Writes one stream's log-probabilities, each token's once."""

    def __init__(self, served: ServedModel, stream: Stream) -> None:
        self._served, self._stream, self._written = served, stream, 0

    def take(self) -> Json | None:
        """Those of the tokens that were read since the last call, or None if the request asked for none."""
        if (tokens := self._stream._logprobs(self._written)) is None:
            return None
        self._written += len(tokens)
        return self._write(tokens)

    @abstractmethod
    def _write(self, tokens: Sequence[TokenLogprob]) -> Json: ...

    def _bytes(self, token: TokenLogprob) -> bytes | None:
        """What the token adds to the text, which for a special token is nothing."""
        table = self._served.token_bytes
        return None if table is None else table[token.token_id]

    def _name(self, token: TokenLogprob) -> str:
        if not (data := self._bytes(token)):
            return token.text
        try:
            return data.decode()
        except UnicodeDecodeError:  # This is how OpenAI spells a part of a character.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class ChatLogprobs(LogprobWriter):
    def _write(self, tokens: Sequence[TokenLogprob]) -> Json:
        content = [self._entry(token) | {"top_logprobs": list(map(self._entry, token.top))} for token in tokens]
        return {"content": content, "refusal": None}

    def _entry(self, token: TokenLogprob) -> Json:
        data = self._bytes(token)
        return {"token": self._name(token), "logprob": token.logprob, "bytes": list(data) if data else None}


class ResponseLogprobs(ChatLogprobs):
    def _entry(self, token: TokenLogprob) -> Json:
        return super()._entry(token) | {"bytes": list(self._bytes(token) or ())}


class CompletionLogprobs(LogprobWriter):
    def __init__(self, served: ServedModel, stream: Stream, prompt: str) -> None:
        super().__init__(served, stream)
        self._prompt, self._offset = prompt, len(prompt)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._echoed: Json = {}

    async def score_prompt(self, alternatives: int) -> None:
        """Has the next `take` begin with the prompt's own tokens."""
        model, sequence = self._served.model, self._stream._sequence
        ids = sequence.tokens[: sequence.prompt_length]
        text = functools.cache(lambda token: model.tokenizer.decode([token]))

        def scored(logits: Floats, token: int) -> TokenLogprob:
            shifted = logits - logits.max()
            # As in the sampler, spare rows of the token table count in the sum, but are never alternatives.
            logprobs = (shifted - np.log(np.exp(shifted).sum(dtype=np.float64)))[: model.tokenizer.size]
            best = np.argpartition(-logprobs, alternatives)[:alternatives]
            top = [TokenLogprob(each, text(each), float(logprobs[each])) for each in best.tolist()]
            return TokenLogprob(token, text(token), float(logprobs[token]), sorted(top, key=lambda each: -each.logprob))

        tokens = [TokenLogprob(ids[0], text(ids[0]), 0.0)]
        for start in range(0, len(ids) - 1, _LOGIT_ROWS):
            targets = ids[start + 1 : start + 1 + _LOGIT_ROWS]
            logits = await model.logits(ids[: start + len(targets)], last=len(targets))
            for row, target in zip(logits, targets, strict=True):
                tokens.append(scored(row, target))
                await asyncio.sleep(0)  # Other clients' replies go on meanwhile.
        self._offset = 0
        self._echoed = self._write(tokens)
        self._echoed["token_logprobs"][0] = self._echoed["top_logprobs"][0] = None  # Nothing predicts the first token.
        self._offset = len(self._prompt)

    def _write(self, tokens: Sequence[TokenLogprob]) -> Json:
        written: Json = {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": [self._advance(token) for token in tokens],
        }
        return {name: self._echoed.pop(name, []) + values for name, values in written.items()}

    def _alternatives(self, token: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with the same name, the likelier stays."""
        named: dict[str, float] = {}
        for each in (*token.top, token):
            named.setdefault(self._name(each), each.logprob)
        return named

    def _advance(self, token: TokenLogprob) -> int:
        """Moves past a token, and returns where it began, in characters from the start of the prompt."""
        start, data = self._offset, self._bytes(token)
        text = token.text if data is None else self._decoder.decode(data)
        if data == b"" and self._prompt.startswith(token.text, start):  # a special token that the prompt spells out
            text = token.text
        elif start == 0 and not self._prompt.startswith(text):  # SentencePiece puts a space before the first word.
            text = text.removeprefix(" ")
        self._offset += len(text)
        return start
