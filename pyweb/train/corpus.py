"""Texts for calibration, training and evaluation, and the windows of tokens that they are cut into."""

import itertools
import logging
import random
import re
from array import array
from collections.abc import Iterator, Sequence
from importlib import resources
from pathlib import Path

from pyweb.errors import BadArgument, LoadError
from pyweb.host.text_io import read_text
from pyweb.text.tokenizer import Tokenizer

_MIN_CALIBRATION_TOKENS = 4096  # A few hundred tokens give worse weights than no calibration at all.
_MAX_CALIBRATION_TOKENS = 8192
_CHUNK_CHARACTERS = 1 << 18  # Text is tokenized in chunks, since a tokenizer needs hundreds of bytes a character.
_LAST_WORD = re.compile(r".*\S(?= \S)", re.DOTALL)


class Windows:
    """A text as consecutive windows of at most `length` tokens. Each begins with the model's BOS token, if any."""

    def __init__(self, tokenizer: Tokenizer, text: str, length: int, max_tokens: int | None = None) -> None:
        bare, framed = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        self._bos = next(framed[:i] for i in range(len(framed) + 1) if framed[i : i + len(bare)] == bare)
        self._stride = length - len(self._bos)
        if self._stride < 1:
            raise BadArgument(f"a context of {length} tokens has no room for text; ask for a larger one")
        self._tokens = array("I")
        for chunk in _chunks(text):
            self._tokens.extend(tokenizer.encode(chunk, add_special_tokens=False))
            if max_tokens is not None and len(self._tokens) >= max_tokens:
                del self._tokens[max_tokens:]
                break

    def __len__(self) -> int:
        return -(-len(self._tokens) // self._stride)

    def __getitem__(self, index: int) -> list[int]:
        return [*self._bos, *self._tokens[index * self._stride : (index + 1) * self._stride]]

    def __iter__(self) -> Iterator[list[int]]:
        return (self[index] for index in range(len(self)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Windows) and all(a == b for a, b in itertools.zip_longest(self, other))


def read_corpus(path: Path) -> str:
    """Reads a text file, ignoring empty lines at either end, since editors differ in how they end a file."""
    text = read_text(path)
    if not text.strip():
        raise BadArgument(f"{path} is empty; name a file with text in it")
    return text.strip("\n") + "\n"


def built_in_text() -> str:
    """The default calibration text."""
    return (resources.files(__package__) / "calibration.txt").read_text("utf-8")


def calibration_windows(tokenizer: Tokenizer, texts: Sequence[str], length: int) -> list[list[int]]:
    """Samples random windows from the texts round-robin, so that a long text does not crowd out the others."""
    shuffler = random.Random(0)
    shuffled = [
        map(windows.__getitem__, shuffler.sample(range(len(windows)), len(windows)))
        for windows in (Windows(tokenizer, text, length) for text in texts)
    ]
    chosen, count = [], 0
    for window in filter(None, itertools.chain.from_iterable(itertools.zip_longest(*shuffled))):
        chosen.append(window[: _MAX_CALIBRATION_TOKENS - count])
        count += len(chosen[-1])
        if count == _MAX_CALIBRATION_TOKENS:
            break
    if count >= _MIN_CALIBRATION_TOKENS or built_in_text() in texts:
        return chosen
    logging.getLogger("pyweb").warning(
        f"The calibration text has {count:,} tokens, so the built-in one is added. "
        f"Give {_MIN_CALIBRATION_TOKENS:,} or more."
    )
    return calibration_windows(tokenizer, [*texts, built_in_text()], length)


def check_vocabulary(windows: Sequence[Sequence[int]], vocab_size: int) -> None:
    """Refuses a token that the model has no embedding for."""
    if (largest := max(map(max, windows))) >= vocab_size:
        raise LoadError(
            f"the tokenizer gives token {largest}, but config.json has a vocab_size of {vocab_size}; "
            "check that the two belong together"
        )


def _chunks(text: str) -> Iterator[str]:
    """Cuts before a space between two words, where tokenizers split too, so that the tokens do not change."""
    start = 0
    while len(text) - start > _CHUNK_CHARACTERS:
        words = _LAST_WORD.match(text, start, start + _CHUNK_CHARACTERS)
        stop = words.end() if words else start + _CHUNK_CHARACTERS
        yield text[start:stop]
        start = stop
    yield text[start:]
