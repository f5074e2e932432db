"""Incremental detokenization: turns tokens into text as they arrive."""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from pyweb.text.tokenizer import Tokenizer, decodes_token_by_token

_REPLACEMENT = "\ufffd"
_CONTEXT = 3  # an unfinished character has at most three bytes, so it began within this many tokens
_WINDOW = 8


class _TokenText(NamedTuple):
    special: bool
    piece: str | None
    """What the token adds after a whole character. None if that depends on its neighbours."""
    length_alone: int


class _TokenCache:
    """What a tokenizer's detokenizers have learned about its tokens. In a browser, each decode is a slow call."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.fallback_bytes = _fallback_bytes(tokenizer)
        self.texts: dict[int, _TokenText] = {}
        self._token_by_token = decodes_token_by_token(tokenizer)

    def learn(self, tokenizer: Tokenizer, token_id: int) -> _TokenText:
        # The token is doubled because the first one may lose its leading space.
        visible = tokenizer.decode([token_id] * 2, skip_special_tokens=True)
        alone, twice = tokenizer.decode([token_id]), visible or tokenizer.decode([token_id] * 2)
        whole = self._token_by_token and token_id not in self.fallback_bytes and _REPLACEMENT not in twice
        self.texts[token_id] = _TokenText(not visible, twice[len(alone) :] if whole else None, len(alone))
        return self.texts[token_id]


_caches: WeakKeyDictionary[Tokenizer, _TokenCache] = WeakKeyDictionary()


class Detokenizer:
    """Streams text whose pieces, from `push` and then `flush`, join to `decode(ids, skip_special_tokens=True)`.

    A token's text depends on the tokens before it: it may complete their character, or lose its space by coming first.
    So such a token is decoded at the end of a short window, and the text that the window gains is returned. The usual
    token is whole characters after whole characters, and its text comes from a cache.
    The tokens in `shown` are written out even if the vocabulary marks them special. With `mid_text`, the tokens
    continue a text that ends on a whole character, so the first of them keeps its space.
    """

    def __init__(self, tokenizer: Tokenizer, shown: Iterable[str] = (), mid_text: bool = False) -> None:
        self._tokenizer = tokenizer
        self._shown = {tokenizer.token_id(token) for token in shown}
        self._cache = _caches.get(tokenizer) or _caches.setdefault(tokenizer, _TokenCache(tokenizer))
        self._window: list[int] = []
        self._sent = 0  # characters of the window's text that have been returned
        self._settled = False  # whether the text has begun, and none of it is held back
        if mid_text:  # any word can stand in for the text so far
            self._window = tokenizer.encode("a", add_special_tokens=False)
            self._sent, self._settled = len(tokenizer.decode(self._window)), True

    def push(self, token_id: int) -> str:
        """The text that no later token can change; it may be empty."""
        special, piece, length = self._cache.texts.get(token_id) or self._cache.learn(self._tokenizer, token_id)
        if special and token_id not in self._shown:
            return ""
        if self._settled and piece is not None:
            self._window, self._sent = [token_id], length
            return piece

        self._window.append(token_id)
        if token_id in self._cache.fallback_bytes:
            self._settled = False
            return ""  # one invalid byte turns a whole run of byte tokens into U+FFFD, so wait for the run's end

        text = self._tokenizer.decode(self._window)
        held = int(text.endswith(_REPLACEMENT))  # perhaps the start of a character
        piece = text[self._sent : len(text) - held]
        if len(self._window) >= _WINDOW:
            del self._window[:-_CONTEXT]
            text = self._tokenizer.decode(self._window)
        self._sent, self._settled = len(text) - held, not held
        return piece

    def flush(self) -> str:
        """Ends the text, and returns what was held back."""
        piece = "" if self._settled else self._tokenizer.decode(self._window)[self._sent :]
        self._window, self._sent, self._settled = [], 0, False
        return piece


def _fallback_bytes(tokenizer: Tokenizer) -> frozenset[int]:
    """SentencePiece's byte-fallback tokens, which encode the characters that its vocabulary lacks."""
    if tokenizer.token_id("<0x80>") is None:
        return frozenset()
    return frozenset(found for byte in range(256) if (found := tokenizer.token_id(f"<0x{byte:02X}>")) is not None)
