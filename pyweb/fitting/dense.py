"""Runs the frozen network a block at a time, and notes what goes into its attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyweb.graph import Graph, Tensor, Value, Workspace, ceil_div
from pyweb.models import Blueprint, Decoder
from pyweb.ops import Heads, Matrix
from pyweb.ops.attention import attention_reference
from pyweb.ops.heads import prologue_reference
from pyweb.ops.linear import product_reference
from pyweb.step import PAGE, causal_rows, step_bytes, step_type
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
