"""Where a layer's dense attention goes, block by block.

Runs the frozen network a block at a time, and notes what goes into its attention.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyweb.models import Blueprint, Decoder
from pyweb.nn.graph import Graph, Tensor, Value, Workspace, ceil_div
from pyweb.nn.ops import Heads, Matrix
from pyweb.nn.ops.attention import attention_reference, prologue_reference
from pyweb.nn.ops.linear import product_reference
from pyweb.nn.step import PAGE, causal_rows, step_bytes, step_type
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import Floats

_CHUNK = 256


@dataclass(frozen=True)
class Layer:
    """An attention layer that sees the whole context."""

    name: str
    heads: Heads
    weight: Floats
    """The Q, K and V projections, one under another."""
    rotations: Floats

    def affinity(self, distances: slice) -> Floats:
        """`[hidden, hidden]`: all heads' scores as one bilinear form, with the rotation averaged over `distances`."""
        heads, rows = replace(self.heads, norm=None), causal_rows([0] * self.weight.shape[1], 0)
        rows["position"] = 0
        q = prologue_reference(heads, rows, self.weight.T, self.rotations[distances].mean(axis=0, keepdims=True), None)[
            0
        ]
        k = prologue_reference(heads, rows, self.weight.T, None, None)[2]
        shared = q.reshape(len(rows), heads.kv, heads.group, heads.width).sum(axis=2)
        form: Floats = shared.reshape(len(rows), -1) @ k.reshape(len(rows), -1).T
        return form


@dataclass(frozen=True)
class Trace:
    """One window in one layer. `x` is the normalized input; the rest are `[tokens, heads, width]`, rotated."""

    layer: Layer
    x: Floats
    q: Floats
    k: Floats
    v: Floats


class _Eager(Graph):
    """Computes at once, rather than recording, and remembers each twin's arguments."""

    def __init__(self, workspace: Workspace, step: Tensor, rows: int, depth: int) -> None:
        super().__init__(workspace, step, rows, depth)
        self.seen: list[tuple[Callable[..., Any], list[Any]]] = []

    def compute(self, out: Value | None, reference: Callable[..., Any], /, *arguments: Any) -> None:
        operands = [each.array if isinstance(each, Tensor) else each for each in arguments]
        self.seen.append((reference, operands))
        result = reference(*operands)
        if out:
            out.buffer = np.ascontiguousarray(result, out.dtype)


class Dense:
    """A network whose weights are on the `cpu` device, for windows of `length` tokens."""

    def __init__(self, workspace: Workspace, network: Decoder, blueprint: Blueprint, length: int) -> None:
        self._workspace, self._network, self._length = workspace, network, length
        pages = np.arange(ceil_div(length, PAGE), dtype=np.uint32)
        self._step = workspace.allocate(Tensor((), step_type(len(pages))))
        self._step.array["pages"] = pages
        for cache in blueprint.caches:
            cache.grow(workspace, length)
        self._modules = {
            id(handle.expanded.buffer): names[0].removesuffix(".q_proj.weight")
            for handle, names in blueprint.stacks.items()
            if isinstance(handle, Matrix)
        }

    def embed(self, tokens: Sequence[int]) -> Floats:
        starts = range(0, self._length, _CHUNK)
        return np.concatenate([self._network.embed(self._graph(tokens, start)).array for start in starts])

    def advance(self, block: int, tokens: Sequence[int], stream: Floats) -> Trace | None:
        """Takes a window's residual `stream` through one block, in place. No trace unless its attention is full."""
        layer, chunks = None, []
        for start in range(0, self._length, _CHUNK):
            graph, rows = self._graph(tokens, start), stream[start : start + _CHUNK]
            given = rows.copy()
            rows[:] = self._network.blocks[block](Value(given.shape, buffer=given, graph=graph)).array
            for reference, operands in graph.seen:
                if reference is product_reference:
                    x, weight = operands[0], operands[3]
                elif reference is attention_reference and not operands[0].window:
                    heads, _, qkv, _, rotations, norm_weight = operands[:6]
                    layer = Layer(self._modules[id(weight.base)], heads, weight, rotations)
                    places = causal_rows(tokens[start : start + _CHUNK], start)
                    q, _, k, v = prologue_reference(heads, places, qkv, rotations, norm_weight)
                    chunks.append((x, q, k, v))
        return Trace(layer, *map(np.concatenate, zip(*chunks, strict=True))) if layer else None

    def _graph(self, tokens: Sequence[int], start: int) -> _Eager:
        rows = causal_rows(tokens[start : start + _CHUNK], start)
        step = np.frombuffer(step_bytes(rows), np.uint8)
        self._step.buffer[: len(step)] = step
        return _Eager(self._workspace, self._step, len(rows), self._length)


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
