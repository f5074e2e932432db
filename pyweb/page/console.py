"""Runs the script of the page's Python tab."""

import ast
import inspect
import io
import linecache
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

FILENAME = "<script>"
MOST_CHARACTERS = 200_000
"""A loop that prints for ever would otherwise bury the page in messages."""


async def run_script(source: str, names: dict[str, Any], write: Callable[[str], object]) -> None:
    """A script with no top-level `await` has its `async def main()` awaited for it."""
    linecache.cache[FILENAME] = (len(source), None, source.splitlines(keepends=True), FILENAME)
    code = compile(source, FILENAME, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    # Not "__main__": under that name, a file starts itself natively.
    namespace = {"__name__": "__page__", **names}
    output = _Output(write)
    with redirect_stdout(output), redirect_stderr(output):
        if awaiting := eval(code, namespace):
            await awaiting
        elif inspect.iscoroutinefunction(main := namespace.get("main")):
            await main()


def script_traceback(error: BaseException) -> str:
    """From the script's first frame on, since those above it are ours."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != FILENAME:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


class _Output(io.StringIO):
    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self._write, self._room = write, MOST_CHARACTERS

    def write(self, text: str) -> int:
        if text and self._room >= 0:
            self._write(text[: self._room])
            self._room -= len(text)
            if self._room < 0:
                self._write(f"\n[Only the first {MOST_CHARACTERS:,} characters are shown.]\n")
        return len(text)
