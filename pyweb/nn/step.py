"""The small buffer that tells a recorded program what to work on. shaders/lib/step.wgsl is its other half."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MAX_ROWS = 512
PAGE = 64
"""Slots in a page of the KV cache."""

ROW = np.dtype([("token", "<u4"), ("position", "<u4"), ("start", "<u4"), ("visible", "<u4")])
"""A token at a `position` of the sequence that begins at slot `start`, attending to its first `visible` positions.

A step's rows are in the order of their slots, `start + position`.
"""

Rows = NDArray[np.void]
Step = NDArray[np.void]

_HEADER = [("count", "<u4"), ("taken", "<u4"), ("padding", "<u4", 2)]
TAKEN_OFFSET = 4
PAGES_OFFSET = np.dtype(_HEADER).itemsize + MAX_ROWS * ROW.itemsize


def step_type(pages: int) -> np.dtype[np.void]:
    """`taken` is the first row that the output head reads; `pages` maps each page of slots to one of the cache."""
    return np.dtype([*_HEADER, ("rows", ROW, MAX_ROWS), ("pages", "<u4", (pages,))])


def causal_rows(tokens: Sequence[int] | NDArray[np.uint32], first_position: int, start: int = 0) -> Rows:
    rows = np.zeros(len(tokens), ROW)
    rows["token"] = tokens
    rows["position"] = np.arange(first_position, first_position + len(tokens))
    rows["start"] = start
    rows["visible"] = rows["position"] + 1
    return rows


def step_bytes(rows: Rows) -> bytes:
    """The start of a step that holds `rows`, with the head on the last of them."""
    return np.array([len(rows), len(rows) - 1, 0, 0], "<u4").tobytes() + rows.tobytes()


def live_rows(step: Step) -> Rows:
    rows: Rows = step["rows"][: int(step["count"])]
    return rows
