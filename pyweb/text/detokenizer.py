"""Incremental detokenization: turns tokens into text as they arrive."""

from collections.abc import Iterable

from pyweb.text.tokenizer import Tokenizer

_REPLACEMENT = "\ufffd"
_CONTEXT = 3  # an unfinished character has at most three bytes, so it began within this many tokens
_WINDOW = 8


class Detokenizer:
    """Streams text whose pieces, from `push` and then `flush`, join to `decode(ids, skip_special_tokens=True)`.

    A token's text depends on the tokens before it: it may complete their character, or lose its space by coming first.
    So each token is decoded at the end of a short window, and the text that the window gains is returned.
    The tokens in `shown` are written out even if the vocabulary marks them special.
    """

    def __init__(self, tokenizer: Tokenizer, shown: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._shown = {tokenizer.token_id(token) for token in shown}
        self._fallback_bytes = _fallback_bytes(tokenizer)
        self._window: list[int] = []
        self._sent = 0  # characters of the window's text that have been returned

    def push(self, token_id: int) -> str:
        """The text that no later token can change; it may be empty."""
        # Skips special tokens. The token is doubled because a lone leading space also decodes to nothing.
        if token_id not in self._shown and not self._tokenizer.decode([token_id] * 2, skip_special_tokens=True):
            return ""
        self._window.append(token_id)
        if token_id in self._fallback_bytes:
            return ""  # one invalid byte turns a whole run of byte tokens into U+FFFD, so wait for the run's end

        text = self._tokenizer.decode(self._window)
        held = int(text.endswith(_REPLACEMENT))  # perhaps the start of a character
        piece = text[self._sent : len(text) - held]
        if len(self._window) >= _WINDOW:
            del self._window[:-_CONTEXT]
            text = self._tokenizer.decode(self._window)
        self._sent = len(text) - held
        return piece

    def flush(self) -> str:
        """Ends the text, and returns what was held back."""
        piece = self._tokenizer.decode(self._window)[self._sent :]
        self._window, self._sent = [], 0
        return piece


def _fallback_bytes(tokenizer: Tokenizer) -> frozenset[int]:
    """SentencePiece's byte-fallback tokens, which encode the characters that its vocabulary lacks."""
    if tokenizer.token_id("<0x80>") is None:
        return frozenset()
    return frozenset(found for byte in range(256) if (found := tokenizer.token_id(f"<0x{byte:02X}>")) is not None)
