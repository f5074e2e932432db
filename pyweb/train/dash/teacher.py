"""The teacher: runs the frozen model layer by layer, and turns its attention into training targets."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyweb.models import Blueprint, Decoder
from pyweb.nn.graph import Graph, Tensor, Value, Workspace, ceil_div
from pyweb.nn.ops import Heads, Matrix
from pyweb.nn.ops.attention import attention_reference, prologue_reference
from pyweb.nn.ops.linear import product_reference
from pyweb.nn.step import PAGE, causal_rows, identity_pages, step_bytes, step_type
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import Floats

Positions = NDArray[np.intp]

_CHUNK = 256  # tokens in a forward pass
_QUERY_CHUNK = 64


@dataclass(frozen=True)
class AttentionLayer:
    """A layer of full attention. `weight` is its Q, K and V projections, stacked."""

    name: str
    heads: Heads
    weight: Floats
    rotations: Floats | None

    def affinity(self, distances: slice) -> Floats:
        """Returns `A` such that `x1 @ A @ x2` is the heads' summed score, with RoPE averaged over `distances`."""
        heads, rows = replace(self.heads, norm=None), causal_rows([0] * self.weight.shape[1], 0)
        rows["position"] = 0
        rotation = None if self.rotations is None else self.rotations[distances].mean(axis=0, keepdims=True)
        q = prologue_reference(heads, rows, self.weight.T, rotation, None)[0]
        k = prologue_reference(heads, rows, self.weight.T, None, None)[2]
        shared = q.reshape(len(rows), heads.kv, heads.group, heads.width).sum(axis=2)
        form: Floats = shared.reshape(len(rows), -1) @ k.reshape(len(rows), -1).T
        return form


@dataclass(frozen=True)
class Activations:
    """One window in one layer. `x` is the normalized input. Q, K and V are `[tokens, heads, width]`, after RoPE."""

    layer: AttentionLayer
    x: Floats
    q: Floats
    k: Floats
    v: Floats


class _EagerGraph(Graph):
    """Runs each op's NumPy reference at once, and logs the call in `seen`."""

    def __init__(self, workspace: Workspace, step: Tensor, rows: int, depth: int) -> None:
        super().__init__(workspace, step, rows, depth)
        self.seen: list[tuple[Callable[..., Any], list[Any]]] = []

    def compute(self, out: Value | None, reference: Callable[..., Any], /, *arguments: Any) -> None:
        operands = [each.array if isinstance(each, Tensor) else each for each in arguments]
        self.seen.append((reference, operands))
        result = reference(*operands)
        if out:
            out.buffer = np.ascontiguousarray(result, out.dtype)


class Teacher:
    """Runs a network with dense attention on the `cpu` device, over windows of `length` tokens."""

    def __init__(self, workspace: Workspace, network: Decoder, blueprint: Blueprint, length: int) -> None:
        self._workspace, self.network, self._length = workspace, network, length
        pages = identity_pages(ceil_div(length, PAGE))
        self._step = workspace.allocate(Tensor((), step_type(len(pages))))
        self._step.array["pages"] = pages
        for cache in blueprint.caches:
            cache.grow(workspace, 1 if cache.pool == "state" else len(pages))
        self._modules = {
            id(handle.expanded.buffer): names[0].rsplit(".", 2)[0]
            for handle, names in blueprint.stacks.items()
            if isinstance(handle, Matrix)
        }

    def embed(self, tokens: Sequence[int]) -> Floats:
        starts = range(0, self._length, _CHUNK)
        return np.concatenate([self.network.embed(self._graph(tokens, start)).array for start in starts])

    def run_block(self, block: int, tokens: Sequence[int], stream: Floats) -> Activations | None:
        """Updates a window's residual `stream` in place. Returns None unless the block has full attention."""
        layer, chunks = None, []
        for start in range(0, self._length, _CHUNK):
            graph, rows = self._graph(tokens, start), stream[start : start + _CHUNK]
            given = rows.copy()
            rows[:] = self.network.blocks[block](Value(given.shape, buffer=given, graph=graph)).array
            for reference, operands in graph.seen:
                if reference is product_reference:
                    x, weight = operands[0], operands[3]
                elif reference is attention_reference and not operands[0].window:
                    heads, _, qkv, _, rotations, norm_weight = operands[:6]
                    layer = AttentionLayer(self._modules[id(weight.base)], heads, weight, rotations)
                    places = causal_rows(tokens[start : start + _CHUNK], start)
                    q, _, k, v = prologue_reference(heads, places, qkv, rotations, norm_weight)
                    chunks.append((x, q, k, v))
        return Activations(layer, *map(np.concatenate, zip(*chunks, strict=True))) if layer else None

    def _graph(self, tokens: Sequence[int], start: int) -> _EagerGraph:
        rows = causal_rows(tokens[start : start + _CHUNK], start)
        step = np.frombuffer(step_bytes(rows), np.uint8)
        self._step.buffer[: len(step)] = step
        return _EagerGraph(self._workspace, self._step, len(rows), self._length)


@dataclass(frozen=True)
class Example:
    """A router's input `x` for one window, and its target `mass`, which is `[queries, blocks]`.

    `mass` is the attention on each block's routable rows, averaged over the heads. The queries are the window's tokens
    from position `rows_read` on: before that DASH reads every row, so a router has nothing to choose.
    """

    x: Floats
    mass: Floats


@dataclass(frozen=True)
class Recall:
    """The share of dense attention that falls on the rows read, for three ways to choose the same number of rows."""

    router: float
    window: float  # the sink blocks and a sliding window
    oracle: float  # the blocks that really get the most attention


def routable(dash: DashConfig, positions: Positions, rows: Positions) -> NDArray[np.bool_]:
    """`[positions, rows]`: true between the sink blocks and the local window, where the router chooses."""
    return (rows >= dash.sink_blocks * dash.block) & (rows <= positions[:, None] - dash.window)


def attention(activations: Activations, positions: Positions, rows: int) -> Floats:
    """Dense attention weights, `[heads, positions, rows]`. `positions` must be sorted."""
    heads, first = activations.layer.heads, positions[0]
    q = activations.q[positions].transpose(1, 0, 2).reshape(heads.kv, -1, heads.width) * np.float32(heads.scale)
    weights: Floats = (q @ activations.k[:rows].transpose(1, 2, 0)).reshape(heads.queries, len(positions), rows)
    np.copyto(weights[..., first:], -np.inf, where=np.arange(first, rows) > positions[:, None])
    weights -= weights.max(axis=-1, keepdims=True)
    np.exp(weights.clip(-50, None, out=weights), out=weights)  # subnormal numbers are slow
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def make_example(dash: DashConfig, activations: Activations) -> Example:
    length, first = len(activations.x), dash.rows_read
    mass = np.zeros((length - first, length // dash.block), np.float32)
    for start in range(first, length, _QUERY_CHUNK):
        stop = min(start + _QUERY_CHUNK, length)
        positions = np.arange(start, stop)
        rows = attention(activations, positions, stop).mean(axis=0) * routable(dash, positions, np.arange(stop))
        blocks = rows.reshape(len(positions), -1, dash.block).sum(axis=-1)
        mass[start - first : stop - first, : blocks.shape[1]] = blocks
    return Example(activations.x, mass)


def attention_recall(dash: DashConfig, example: Example, scores: Floats) -> Recall:
    """Averages over the queries past `2 * rows_read`, for which a router must leave most rows out."""
    mass, scores = example.mass[dash.rows_read :], scores[dash.rows_read :]

    def share(ranks: Floats) -> float:
        missed = np.argsort(-ranks, axis=1, kind="stable")[:, dash.top_k - dash.sink_blocks :]
        return 1 - float(np.take_along_axis(mass, missed, axis=1).sum(axis=1).mean())

    recency = np.where(np.isfinite(scores), np.arange(mass.shape[1], dtype=np.float32), -np.inf)
    return Recall(share(scores), share(recency), share(mass))
