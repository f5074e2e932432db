"""Progress bars in a notebook. They are plain HTML, which Jupyter and JupyterLite show with no widget package."""

import functools
import html
import sys
import time
from typing import Any

from pyweb.results import Progress, no_progress, stage_label

_REDRAW_SECONDS = 0.1
_COUNTED = ("generate", "embed", "rerank")
_ROW = (
    '<label style="display: flex; align-items: center; gap: 0.75em"><span style="width: 7em">{label}</span>'
    '<progress value="{done}" max="{total}" style="flex: 0 1 20em; min-width: 0"{hidden}></progress>'
    "<span>{amount}</span></label>"
)


def default_progress() -> Progress:
    """The bars of the notebook cell that is running. Anywhere else, as in IPython's terminal, it does nothing."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return _bars_of_cell(shell.execution_count) if shell and hasattr(shell, "kernel") else no_progress


@functools.lru_cache(maxsize=1)
def _bars_of_cell(execution_count: int) -> Progress:
    """A cell's calls share their bars, so that a loop does not fill the page with them."""
    return _Bars()


class _Bars:
    """One output of a cell, with a bar for each stage."""

    def __init__(self) -> None:
        self._stages: dict[str, tuple[int, int]] = {}
        self._output: Any = None
        self._drawn_at = 0.0

    def __call__(self, stage: str, done: int, total: int, /) -> None:
        if stage == "embed" and total <= 1:  # A search's query needs no bar.
            return
        is_new = stage not in self._stages
        self._stages.pop("wait", None)  # Any report means that the wait for another process is over.
        self._stages[stage] = done, total
        # Without a total, any report may be the last.
        if is_new or done >= total or time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        rows = [_row(stage, done, total) for stage, (done, total) in self._stages.items()]
        output = {"text/plain": "\n".join(text for text, _ in rows), "text/html": "".join(bar for _, bar in rows)}
        if self._output is None:
            self._output = display(output, raw=True, display_id=True)
        else:
            self._output.update(output, raw=True)
        self._drawn_at = time.monotonic()


def _row(stage: str, done: int, total: int) -> tuple[str, str]:
    """A stage's progress as text and as HTML."""
    amount = f"{done:,}"
    if total:
        amount = f"{amount} of {total:,}" if stage in _COUNTED else f"{100 * done // total}%"
    label = stage_label(stage)
    bar = _ROW.format(
        label=html.escape(label), done=done, total=total, hidden="" if total else " hidden", amount=amount
    )
    return f"{label}: {amount}", bar
