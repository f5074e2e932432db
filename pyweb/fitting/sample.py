"""The tokens that routers are fitted on, and those that are held out."""

import ast
import logging
import random
import sysconfig
from collections.abc import Sequence
from pathlib import Path

from pyweb.calibration.sample import built_in_text
from pyweb.errors import BadArgument, LoadError
from pyweb.text.corpus import Windows
from pyweb.text.tokenizer import Tokenizer

FEW_WINDOWS = 8
_MODULES = 60
_CODE_MODULES, _CODE_CHARACTERS = 10, 16_000


def default_texts() -> list[str]:
    """Prose and code that every machine has: the largest modules of Python's library, and their docstrings."""
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=lambda path: (-path.stat().st_size, path))
    if not paths:
        raise LoadError("this Python has no source of its library to fit on; name a long text with --text")
    sources = [path.read_text("utf-8", "replace") for path in paths[:_MODULES]]
    code = [source[len(source) // 2 :][:_CODE_CHARACTERS] for source in sources[:_CODE_MODULES]]
    return [built_in_text(), *code, *map(_docstrings, sources)]


def choose_windows(tokenizer: Tokenizer, texts: Sequence[str], length: int, most: int) -> list[list[int]]:
    """Whole windows from anywhere in the texts: at most `most` to fit on, and then one to hold out."""
    windows = Windows(tokenizer, "\n\n".join(texts), length)
    whole = len(windows) - (len(windows) > 0 and len(windows[len(windows) - 1]) < length)
    if whole < 2:
        raise BadArgument(
            f"the text has {sum(map(len, windows)):,} tokens, and fitting takes at least {2 * length:,}; "
            "give more, or leave --text out"
        )
    if whole <= min(FEW_WINDOWS, most):
        logging.getLogger("pyweb").warning(
            f"The text is short, so the routers may choose badly on other text. Give {(most + 1) * length:,} tokens."
        )
    return [windows[index] for index in random.Random(0).sample(range(whole), min(whole, most + 1))]


def _docstrings(source: str) -> str:
    nodes = (
        node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef)
    )
    return "\n\n".join(filter(None, map(ast.get_docstring, nodes)))
