"""A reply's log-probabilities, in the two forms that OpenAI has: one for chats, and an older one for completions."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import Sequence

from pyweb.results import TokenLogprob
from pyweb.server.openai.protocol import Json
from pyweb.server.openai.runner import ServedModel
from pyweb.stream import Stream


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


class CompletionLogprobs(LogprobWriter):
    def __init__(self, served: ServedModel, stream: Stream, prompt: str) -> None:
        super().__init__(served, stream)
        self._offset, self._decoder = len(prompt), codecs.getincrementaldecoder("utf-8")("replace")

    def _write(self, tokens: Sequence[TokenLogprob]) -> Json:
        return {
            "tokens": [self._name(token) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [self._alternatives(token) for token in tokens],
            "text_offset": [self._advance(token) for token in tokens],
        }

    def _alternatives(self, token: TokenLogprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two with the same name, the likelier stays."""
        named: dict[str, float] = {}
        for each in (*token.top, token):
            named.setdefault(self._name(each), each.logprob)
        return named

    def _advance(self, token: TokenLogprob) -> int:
        """Moves past a token, and returns where it began, in characters from the start of the prompt."""
        start, data = self._offset, self._bytes(token)
        self._offset += len(token.text if data is None else self._decoder.decode(data))
        return start
