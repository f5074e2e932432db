"""Results go to standard output; progress and notices go to standard error."""

import json
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import rich.console
import rich.progress

from pyweb.results import Progress

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_STAGES = {
    "download": "Downloading",
    "convert": "Converting",
    "calibrate": "Calibrating",
    "fit": "Fitting routers",
    "measure": "Measuring",
    "weights": "Loading",
    "compile": "Compiling",
    "runtime": "Browser runtime",
    "precompile": "Precompiling",
    "wait": "Waiting",
    "copy": "Copying",
}


def printable(text: str) -> str:
    """Spells out control characters, so that a model's text cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def notice(text: str) -> None:
    print(printable(" ".join(text.splitlines())), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


@contextmanager
def progress_bars() -> Iterator[Progress]:
    """A bar for each stage on a terminal. Elsewhere, a line for each stage that only a first run has."""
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
            label = _STAGES.get(stage, stage.capitalize())
            tasks[stage] = bars.add_task(label)
            if not console.is_terminal and stage not in ("weights", "compile"):
                notice(f"{label}...")
        bars.update(tasks[stage], completed=done, total=total or None)

    with bars:
        yield report
