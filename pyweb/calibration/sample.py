"""The tokens that a calibration runs on."""

import itertools
import logging
import random
from collections.abc import Sequence
from importlib import resources

from pyweb.text.corpus import Windows
from pyweb.text.tokenizer import Tokenizer

MOST_TOKENS = 8192
FEWEST_TOKENS = 4096
"""A few hundred tokens give worse weights than no calibration at all."""


def built_in_text() -> str:
    return (resources.files(__package__) / "text.txt").read_text("utf-8")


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
