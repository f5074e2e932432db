"""The tokens that a calibration runs on.

Long texts, cut into windows of tokens that a model reads one at a time.
"""

import itertools
import logging
import random
import re
from array import array
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from pyweb.errors import BadArgument
from pyweb.host.text_io import read_text
from pyweb.text.tokenizer import Tokenizer

PIECE_CHARACTERS = 1 << 18
"""Tokenized at a time, since a tokenizer works in hundreds of bytes a character."""
_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


def read_corpus(path: Path) -> str:
    text = read_text(path)
    if not text or text.isspace():
        raise BadArgument(f"{path} is empty; name a file with text in it")
    return text.strip("\n") + "\n"  # editors differ in how they end a file


class Windows:
    """Runs of at most `length` tokens, each after whatever the model expects at the start of a text."""

    def __init__(self, tokenizer: Tokenizer, text: str, length: int, max_tokens: int | None = None) -> None:
        self._opening = _opening(tokenizer)
        self._room = length - len(self._opening)
        if self._room < 1:
            raise BadArgument(f"a context of {length} tokens has no room for text; ask for a larger one")
        self._tokens = array("I")
        for piece in _pieces(text):
            self._tokens.extend(tokenizer.encode(piece, add_special_tokens=False))
            if max_tokens is not None and len(self._tokens) >= max_tokens:
                del self._tokens[max_tokens:]
                break

    def __len__(self) -> int:
        return -(-len(self._tokens) // self._room)

    def __getitem__(self, index: int) -> list[int]:
        return [*self._opening, *self._tokens[index * self._room : (index + 1) * self._room]]

    def __iter__(self) -> Iterator[list[int]]:
        return (self[index] for index in range(len(self)))


def _opening(tokenizer: Tokenizer) -> list[int]:
    bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
    return next(framed[:i] for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)


def _pieces(text: str) -> Iterator[str]:
    """Cut before a space between two words, where tokenizers cut too."""
    start = 0
    while len(text) - start > PIECE_CHARACTERS:
        words = _LAST_WORD.match(text, start, start + PIECE_CHARACTERS)
        stop = words.end() if words else start + PIECE_CHARACTERS
        yield text[start:stop]
        start = stop
    yield text[start:]


MOST_TOKENS = 8192
FEWEST_TOKENS = 4096
"""A few hundred tokens give worse weights than no calibration at all."""


def built_in_text() -> str:
    return (resources.files(__package__) / "calibration.txt").read_text("utf-8")


def choose_windows(tokenizer: Tokenizer, texts: Sequence[str], length: int) -> list[list[int]]:
    chosen = _sample(tokenizer, texts, length)
    if (found := sum(map(len, chosen))) >= FEWEST_TOKENS or built_in_text() in texts:
        return chosen
    logging.getLogger("pyweb").warning(
        f"The calibration text has {found:,} tokens, so the built-in one is added. Give {FEWEST_TOKENS:,} or more."
    )
    return _sample(tokenizer, [*texts, built_in_text()], length)


def _sample(tokenizer: Tokenizer, texts: Sequence[str], length: int) -> list[list[int]]:
    """Texts take turns to give a window, each from anywhere in it, so that a long one does not crowd out the others."""
    shuffler = random.Random(0)
    offers = [
        map(windows.__getitem__, shuffler.sample(range(len(windows)), len(windows)))
        for windows in (Windows(tokenizer, text, length) for text in texts)
    ]
    chosen, room = [], MOST_TOKENS
    for window in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*offers))):
        chosen.append(window[:room])
        room -= len(chosen[-1])
        if not room:
            break
    return chosen
