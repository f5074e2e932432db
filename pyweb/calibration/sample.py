"""The tokens that a calibration runs on."""

import itertools
import random
from collections.abc import Sequence
from importlib import resources

from pyweb.errors import BadArgument
from pyweb.text.corpus import Windows
from pyweb.text.tokenizer import Tokenizer

MOST_TOKENS = 8192
FEWEST_TOKENS = 256


def built_in_text() -> str:
    return (resources.files(__package__) / "text.txt").read_text("utf-8")


def choose_windows(tokenizer: Tokenizer, texts: Sequence[str], length: int) -> list[list[int]]:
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
    if (found := MOST_TOKENS - room) < FEWEST_TOKENS:
        raise BadArgument(
            f"the calibration text has {found} tokens, and needs at least {FEWEST_TOKENS} ({MOST_TOKENS:,} are best); "
            "give more text, or leave --text out for the built-in one"
        )
    return chosen
