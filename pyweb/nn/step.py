"""The step: a small buffer that tells a recorded program which tokens to run, and where they go in the KV cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyweb.nn import wgsl

MAX_ROWS = 512
PAGE = 64
"""Slots in a page of the KV cache. A slot holds one token's keys and values."""
wgsl.share(PAGE=PAGE)

ROW = wgsl.struct("Row", [("token", "<u4"), ("position", "<u4"), ("start", "<u4"), ("visible", "<u4")])
"""A token at a `position` of the sequence that begins at slot `start`, attending to its first `visible` positions.

A step's rows are in the order of their slots, `start + position`.
"""

_FIELDS = [("count", "<u4"), ("taken", "<u4"), ("rows", ROW, MAX_ROWS)]
"""`count` rows are in use, and `taken` is the first of them that the output head reads."""
TAKEN_OFFSET = 4
PAGES_OFFSET = wgsl.struct("Step", [*_FIELDS, ("pages", "<u4", (0,))]).itemsize

Rows = NDArray[np.void]
Step = NDArray[np.void]


def step_type(pages: int) -> np.dtype[np.void]:
    """A step that ends with a page table, which maps each run of `PAGE` slots to a page of the KV cache."""
    return np.dtype([*_FIELDS, ("pages", "<u4", (pages,))])


def causal_rows(tokens: Sequence[int] | NDArray[np.uint32], first_position: int, start: int = 0) -> Rows:
    rows = np.zeros(len(tokens), ROW)
    rows["token"] = tokens
    rows["position"] = np.arange(first_position, first_position + len(tokens))
    rows["start"] = start
    rows["visible"] = rows["position"] + 1
    return rows


def step_bytes(rows: Rows) -> bytes:
    """The bytes of a step up to its last row. The output head will read that row."""
    return np.array([len(rows), len(rows) - 1], "<u4").tobytes() + rows.tobytes()


def live_rows(step: Step) -> Rows:
    rows: Rows = step["rows"][: int(step["count"])]
    return rows
