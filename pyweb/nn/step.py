"""The step: a small buffer that tells a recorded program which tokens to run, and where their caches are."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from pyweb.nn import wgsl

USUAL_ROWS = 512
"""The rows of a prompt's step on a GPU. A fast one takes up to `MAX_ROWS`, where memory allows."""
MAX_ROWS = 4096
MAX_SEQUENCES = 32
"""The sequences that can run at once. Each has a seat: its part of the page table and of the sampler's buffers."""
PAGE = 64
"""Slots in a page of the KV cache. A slot holds one token's keys and values."""
wgsl.share(PAGE=PAGE)

ROW = wgsl.struct("Row", [(name, "<u4") for name in ("token", "position", "start", "visible", "seat", "lag", "cell")])
"""A token at a `position` of the sequence whose slots begin at `start`, attending to its first `visible` positions.

Slots are virtual: the page table maps them to pages. A sequence's rows are neighbours, in the order of their positions.

Multi-axis RoPE rotates by a time, which is `position - lag`, since time stands still within an image. An image's row
adds its place in the image to that, on two more axes; `cell` holds it as `row << 16 | column`.
"""
GIVEN = 2**32 - 1
"""The token of a row whose embedding is not looked up but written by the host, as an image's is."""

POOLS = ("full", "window", "state")
"""Pages come from three pools: for full attention, for sliding-window attention, and for recurrent states."""
PAGES = wgsl.struct("Pages", [(pool, "<u4") for pool in POOLS])
"""An entry of the page table, for `PAGE` slots. A sequence has one recurrent state, which its first entry names."""

_HEADER = [("count", "<u4"), ("sequences", "<u4"), ("round", "<u4"), ("firsts", "<u4", MAX_SEQUENCES + 1)]
"""`count` rows are in use. Sequence `i` has those from `firsts[i]` to `firsts[i + 1]`. One submit may run the same
step several times, with the GPU filling in the tokens, and `round` counts those runs."""
_FIELDS = [*_HEADER, ("rows", ROW, MAX_ROWS)]
PAGES_OFFSET = wgsl.struct("Step", [*_FIELDS, ("pages", PAGES, (0,))]).itemsize

Rows = NDArray[np.void]
Step = NDArray[np.void]


def step_type(pages: int) -> np.dtype[np.void]:
    """A step whose page table has that many entries."""
    return np.dtype([*_FIELDS, ("pages", PAGES, (pages,))])


def identity_pages(count: int) -> NDArray[np.void]:
    """A page table that uses each pool's pages in order, for work that shares no page."""
    return np.arange(count, dtype=np.uint32).repeat(len(POOLS)).view(PAGES)


def causal_rows(tokens: Sequence[int] | NDArray[np.uint32], first_position: int, start: int = 0, seat: int = 0) -> Rows:
    rows = np.zeros(len(tokens), ROW)
    rows["token"], rows["start"], rows["seat"] = tokens, start, seat
    rows["position"] = np.arange(first_position, first_position + len(tokens))
    rows["visible"] = rows["position"] + 1
    return rows


def step_bytes(rows: Rows, round: int = 0) -> bytes:
    """The bytes of a step up to its last row. Only an embedding step may have more sequences than `firsts` lists."""
    firsts = _firsts(rows)[:MAX_SEQUENCES]
    header = [len(rows), len(firsts), round % 2**32, *firsts, *[len(rows)] * (MAX_SEQUENCES + 1 - len(firsts))]
    return np.array(header, "<u4").tobytes() + rows.tobytes()


def live_rows(step: Step) -> Rows:
    rows: Rows = step["rows"][: int(step["count"])]
    return rows


def sequences_of(rows: Rows) -> list[slice]:
    """Where each sequence's rows are."""
    return [slice(first, stop) for first, stop in pairwise([*_firsts(rows), len(rows)])]


def _firsts(rows: Rows) -> list[int]:
    starts = rows["start"]
    return [0, *(np.flatnonzero(starts[1:] != starts[:-1]) + 1).tolist()][: len(rows)]
