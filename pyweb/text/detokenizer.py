"""Turns tokens into text as they arrive."""

from collections.abc import Iterable

from pyweb.text.tokenizer import Tokenizer

REPLACEMENT = "\ufffd"
CONTEXT = 3  # an unfinished character has at most three bytes, so it began within this many tokens
WINDOW = 8


class Detokenizer:
    """The results of `push`, then `flush`, join to `tokenizer.decode(ids, skip_special_tokens=True)`.

    A token's text depends on those just before it: it may finish their character, or lose its space for coming first.
    So each is decoded at the end of a short window, and what the window's text gains is sent.
    The tokens in `shown` are spelt out even where the vocabulary marks them special.
    """

    def __init__(self, tokenizer: Tokenizer, shown: Iterable[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._shown = {tokenizer.token_id(token) for token in shown}
        self._fallback_bytes = _fallback_bytes(tokenizer)
        self._window: list[int] = []
        self._sent = 0  # characters of the window's text

    def push(self, token_id: int) -> str:
        """The text that no later token can change; it may be empty."""
        # Twice, because a lone space also decodes to nothing.
        if token_id not in self._shown and not self._tokenizer.decode([token_id] * 2, skip_special_tokens=True):
            return ""
        self._window.append(token_id)
        if token_id in self._fallback_bytes:
            return ""  # one bad byte turns a whole run of these into replacement characters, so wait for its end

        text = self._tokenizer.decode(self._window)
        held = int(text.endswith(REPLACEMENT))  # perhaps the start of a character
        piece = text[self._sent : len(text) - held]
        if len(self._window) >= WINDOW:
            del self._window[:-CONTEXT]
            text = self._tokenizer.decode(self._window)
        self._sent = len(text) - held
        return piece

    def flush(self) -> str:
        """Ends the text, and returns what was held back."""
        piece = self._tokenizer.decode(self._window)[self._sent :]
        self._window, self._sent = [], 0
        return piece


def _fallback_bytes(tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens with which a SentencePiece vocabulary spells out, byte by byte, the characters that it lacks."""
    if tokenizer.token_id("<0x80>") is None:
        return frozenset()
    ids = (tokenizer.token_id(f"<0x{byte:02X}>") for byte in range(256))
    return frozenset(token_id for token_id in ids if token_id is not None)
