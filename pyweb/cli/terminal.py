"""The commands' input and output. Results go to standard output; progress and notices go to standard error."""

import codecs
import io
import json
import os
import re
import select
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import rich.console
import rich.progress

from pyweb.errors import BadArgument
from pyweb.host.text_io import read_stream
from pyweb.results import Progress, stage_label
from pyweb.text.limits import MAX_TEXT_BYTES

_PIPE_SECONDS = 3  # How long a silent pipe is awaited, if there is a prompt argument too.
_PASTE_SECONDS = 0.02  # Lines that arrive this close together were pasted.
_POLL_SECONDS = 0.005
END_OF_INPUT = "Ctrl-Z and Enter" if os.name == "nt" else "Ctrl-D"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_CONTROLS_IN_JSON = re.compile(r"[\x7f-\x9f]")
_BEYOND_ASCII = re.compile(r"[^\x00-\x7e]")


@contextmanager
def standard_streams() -> Iterator[None]:
    """Lets the streams carry any text, and flushes the output so that a failed write raises here, not at exit."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed, as by `2>&-`. `print(file=None)` would write to standard output.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: PTH123, SIM115
    output = sys.stdout
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")
    for stream in output, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # Windows would write a file in its old code page.
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace")
    try:
        yield
    finally:
        try:
            output.flush()
        except OSError:
            _discard(output)
            raise


def _discard(stream: TextIO) -> None:
    """Points a broken stream at the null device, so that Python's own flush at exit does not fail again."""
    with open(os.devnull, "w") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())


def printable(text: str) -> str:
    """Escapes control characters, so that a model's text cannot send commands to the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def printable_json(piece: str) -> str:
    """Like `printable`, but with JSON's escapes. If the output is not UTF-8, all but ASCII is escaped too."""
    is_utf_8 = codecs.lookup(sys.stdout.encoding).name == "utf-8"
    return (_CONTROLS_IN_JSON if is_utf_8 else _BEYOND_ASCII).sub(lambda match: json.dumps(match[0])[1:-1], piece)


def write_stderr(text: str) -> None:
    """Ignores a failed write, since a command should finish even if nobody reads its notices."""
    try:
        print(printable(text), end="", file=sys.stderr, flush=True)
    except OSError:
        _discard(sys.stderr)


def notice(text: str) -> None:
    write_stderr(" ".join(text.splitlines()) + "\n")


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """Yields a callback that draws a bar for each stage. Without a terminal, it prints one line for a slow stage."""
    console = rich.console.Console(stderr=True)
    bars = rich.progress.Progress(
        rich.progress.TextColumn("{task.description:<16}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    tasks: dict[str, rich.progress.TaskID] = {}

    def report(stage: str, done: int, total: int, /) -> None:
        if stage not in tasks:
            label = stage_label(stage)
            tasks[stage] = bars.add_task(label)
            if not console.is_terminal and stage not in ("weights", "compile", "embed", "rerank"):
                notice(f"{label}...")
        bars.update(tasks[stage], completed=done, total=total or None)

    with bars:
        yield report


def as_typed(text: str, what: str) -> str:
    """Decodes as UTF-8 the bytes that the locale could not decode, which Python keeps as surrogates."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise BadArgument(f"{what} is neither UTF-8 nor in the locale's encoding; set LANG to match it") from None


def is_piped() -> bool:
    return sys.stdin is not None and not sys.stdin.isatty()


def read_piped(max_bytes: int) -> str:
    return read_stream(sys.stdin.buffer, "the piped input", max_bytes)


def gather_prompt(argument: str | None) -> str | None:
    """Joins the argument and the piped input. Returns None if there is neither, which starts a chat."""
    if argument is None and sys.stdin and sys.stdin.isatty():
        return None
    typed = as_typed(argument or "", "the prompt")
    piped = read_piped(MAX_TEXT_BYTES) if is_piped() and (argument is None or _pipe_has_input()) else ""
    text = "\n\n".join(part for part in (typed, piped.strip("\n")) if part)
    if not text.strip():
        raise BadArgument('the prompt is empty; give one, as in: pyweb run "Why is the sky blue?"')
    return text


def read_message() -> str:
    """Reads a chat message: one line, or all the lines of a paste. A command such as /clear is always one line."""
    lines = [input("> ")]
    while not lines[0].startswith("/") and _arrives_within(_PASTE_SECONDS):
        lines.append(input())
    return as_typed("\n".join(lines), "the message")


def _pipe_has_input() -> bool:
    """A parent process may leave stdin open and never write to it, so the wait for input has a limit."""
    if _arrives_within(_PIPE_SECONDS):
        return True
    notice(f"Nothing was piped in within {_PIPE_SECONDS} seconds, so only the argument is the prompt.")
    return False


def _arrives_within(seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not (ready := _has_input()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return ready


def _has_input() -> bool:
    """Whether a read would return at once. Windows' `select` takes only sockets."""
    if sys.platform == "win32":
        import _winapi
        import msvcrt

        if sys.stdin.isatty():
            return msvcrt.kbhit()
        try:
            return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(sys.stdin.fileno()))[0])
        except OSError:  # The input is a file, or a pipe that has ended.
            return True
    return bool(select.select([sys.stdin], [], [], 0)[0])
