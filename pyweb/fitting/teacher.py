"""Where a layer's dense attention goes, block by block."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyweb.fitting.dense import Trace
from pyweb.weights.formats import Floats
from pyweb.weights.routing import DashConfig

Positions = NDArray[np.intp]

_QUERIES_AT_ONCE = 64


@dataclass(frozen=True)
class Lesson:
    """One window, as a router learns from it. The queries are its last tokens."""

    x: Floats
    mass: Floats
    """`[queries, blocks]`: the heads' mean attention on the rows that are read only if their block is chosen."""


@dataclass(frozen=True)
class Capture:
    """The share of dense attention that falls on the rows read, under three ways to choose as many rows."""

    router: float
    window: float
    """The first blocks and the latest rows."""
    oracle: float
    """The blocks that truly hold the most."""


def reach(dash: DashConfig) -> int:
    """The rows that a query reads at most. Up to this position there is nothing to choose."""
    return dash.top_k * dash.block + dash.window


def routed(dash: DashConfig, positions: Positions, rows: Positions) -> NDArray[np.bool_]:
    """`[positions, rows]`: which rows lie after the sink and before the window."""
    return (rows >= dash.sink_blocks * dash.block) & (rows <= positions[:, None] - dash.window)


def attention(trace: Trace, positions: Positions, rows: int) -> Floats:
    """`[heads, positions, rows]`, for `positions` in rising order."""
    heads, first = trace.layer.heads, positions[0]
    q = trace.q[positions].transpose(1, 0, 2).reshape(heads.kv, -1, heads.width) * np.float32(heads.scale)
    weights: Floats = (q @ trace.k[:rows].transpose(1, 2, 0)).reshape(heads.queries, len(positions), rows)
    np.copyto(weights[..., first:], -np.inf, where=np.arange(first, rows) > positions[:, None])
    weights -= weights.max(axis=-1, keepdims=True)
    np.exp(weights.clip(-50, None, out=weights), out=weights)  # subnormal numbers are slow
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def teach(dash: DashConfig, trace: Trace) -> Lesson:
    length, first = len(trace.x), reach(dash)
    mass = np.zeros((length - first, length // dash.block), np.float32)
    for start in range(first, length, _QUERIES_AT_ONCE):
        stop = min(start + _QUERIES_AT_ONCE, length)
        positions = np.arange(start, stop)
        rows = attention(trace, positions, stop).mean(axis=0) * routed(dash, positions, np.arange(stop))
        blocks = rows.reshape(len(positions), -1, dash.block).sum(axis=-1)
        mass[start - first : stop - first, : blocks.shape[1]] = blocks
    return Lesson(trace.x, mass)


def capture(dash: DashConfig, lesson: Lesson, scores: Floats) -> Capture:
    """Over the queries past twice the reach, of which a router must leave most rows out."""
    mass, scores = lesson.mass[reach(dash) :], scores[reach(dash) :]

    def share(ranks: Floats) -> float:
        missed = np.argsort(-ranks, axis=1, kind="stable")[:, dash.top_k - dash.sink_blocks :]
        return 1 - float(np.take_along_axis(mass, missed, axis=1).sum(axis=1).mean())

    recency = np.where(np.isfinite(scores), np.arange(mass.shape[1], dtype=np.float32), -np.inf)
    return Capture(share(scores), share(recency), share(mass))


def hardest_to_route(captures: Mapping[str, Capture], count: int) -> list[str]:
    """The layers whose routers trail the oracle most. Attention that is merely spread thin loses little by routing."""
    return sorted(captures, key=lambda layer: captures[layer].router - captures[layer].oracle)[:count]
