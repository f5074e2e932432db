"""Runs the script of the page's Python tab."""

import ast
import inspect
import io
import linecache
import traceback
from collections.abc import Callable
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

_FILENAME = "<script>"
MAX_CHARACTERS = 200_000  # of output; an endless loop of prints would otherwise flood the page


async def run_script(source: str, names: dict[str, Any], write: Callable[[str], object]) -> None:
    """Runs `source` with the globals `names`. Without a top-level `await`, an unused `async def main()` is run."""
    linecache.cache[_FILENAME] = (len(source), None, source.splitlines(keepends=True), _FILENAME)
    code = compile(source, _FILENAME, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    # The name is not "__main__", so that a script's block for running natively is skipped.
    namespace = {"__name__": "__page__", **names}
    output = _Output(write)
    with redirect_stdout(output), redirect_stderr(output):
        if awaiting := eval(code, namespace):
            await awaiting
        elif inspect.iscoroutinefunction(main := namespace.get("main")) and not _uses_main(ast.parse(source)):
            await main()


def _uses_main(node: ast.AST) -> bool:
    """Whether the script runs `main` itself, as by `asyncio.run(main())`, outside its block for native runs."""
    match node:
        case ast.Name(id="main", ctx=ast.Load()):
            return True
        case ast.AsyncFunctionDef(name="main"):
            return False
        case ast.If(test=test, orelse=otherwise) if "'__main__'" in ast.unparse(test):
            return any(map(_uses_main, otherwise))
    return any(map(_uses_main, ast.iter_child_nodes(node)))


def script_traceback(error: BaseException) -> str:
    """The traceback from the script's first frame on, without pyweb's frames above it."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename != _FILENAME:
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames))


class _Output(io.StringIO):
    def __init__(self, write: Callable[[str], object]) -> None:
        super().__init__()
        self._write, self._room = write, MAX_CHARACTERS

    def write(self, text: str) -> int:
        if text and self._room >= 0:
            self._write(text[: self._room])
            self._room -= len(text)
            if self._room < 0:
                self._write(f"\n[Only the first {MAX_CHARACTERS:,} characters are shown.]\n")
        return len(text)
