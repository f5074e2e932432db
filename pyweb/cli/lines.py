"""The input of `embed` and `rerank`: a text on each line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyweb.cli.terminal import is_piped, read_piped
from pyweb.errors import BadArgument, Error, TextFault
from pyweb.host.text_io import MAX_FILE_BYTES, read_text

_MAX_LINES = 1_000_000


def read_lines(file: Path | None) -> dict[int, str]:
    """Returns the input's lines that are not blank, by line number."""
    if file is None and not is_piped():
        raise BadArgument("there is no input; name a file, or pipe in a text on each line")
    content = read_text(file) if file else read_piped(MAX_FILE_BYTES)
    if content.count("\n", 0, -1) >= _MAX_LINES:
        raise BadArgument(f"the input has over {_MAX_LINES:,} lines; give a part of it")
    lines = {number: line for number, line in enumerate(content.split("\n"), 1) if line.strip()}
    if not lines:
        raise BadArgument("the input has only blank lines; give a text on each line")
    return lines


@contextmanager
def naming_lines(lines: dict[int, str]) -> Iterator[None]:
    """Makes an error about one text name its line in the input."""
    try:
        yield
    except Error as error:
        if isinstance(fault := error.__cause__, TextFault):
            raise type(error)(f"line {list(lines)[fault.index]} {fault.problem}") from None
        raise
