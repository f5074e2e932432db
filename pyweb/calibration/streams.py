"""Runs a network an operation at a time over all the windows, both as published and as quantized so far."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from pyweb.graph import Graph, Tensor, Value, Workspace, ceil_div
from pyweb.ops import Matrix
from pyweb.ops.linear import product_reference
from pyweb.step import PAGE, causal_rows, step_bytes, step_type
from pyweb.weights.formats import Floats


class Pair(NamedTuple):
    """Something in the published network, and in the quantized one."""

    exact: Floats
    rounded: Floats


class Streams(Graph):
    """A graph that computes at once, rather than recording. A `Matrix` is fetched for each operation and not kept.

    Each window is one step from position 0, so it needs nothing that another left in a cache.
    """

    def __init__(
        self,
        workspace: Workspace,
        windows: Sequence[Sequence[int]],
        matrices: Sequence[Matrix],
        fetch: Callable[[Matrix, Pair | None, Pair | None], Pair],
        heartbeat: Callable[[], object],
    ) -> None:
        rows = max(map(len, windows))
        pages = np.arange(ceil_div(rows, PAGE), dtype=np.uint32)
        super().__init__(workspace, workspace.allocate(Tensor((), step_type(len(pages)))), rows, rows)
        self.step.array["pages"] = pages
        self._steps = [np.frombuffer(step_bytes(causal_rows(window, 0)), np.uint8) for window in windows]
        self._bounds = [0, *itertools.accumulate(map(len, windows))]
        self._matrices = {id(matrix.expanded.buffer): matrix for matrix in matrices}
        self._fetch, self._heartbeat = fetch, heartbeat
        self._values: WeakKeyDictionary[Value, Pair] = WeakKeyDictionary()

    def values(self, value: Value) -> Pair:
        """`[tokens, ...]`, for as long as the network holds on to the handle."""
        if value not in self._values:
            self._values[value] = Pair(*np.zeros((2, self._bounds[-1], *value.shape[1:]), value.dtype))
        return self._values[value]

    def compute(self, out: Value | None, reference: Callable[..., Any], /, *arguments: Any) -> None:
        x = residual = None
        if reference is product_reference:
            x, residual = (each and self.values(each) for each in (arguments[0], arguments[2]))
        weights = {
            each: self._fetch(self._matrices[id(each.buffer)], x, residual)
            for each in arguments
            if isinstance(each, Tensor) and id(each.buffer) in self._matrices
        }
        for step, (start, stop) in zip(self._steps, itertools.pairwise(self._bounds), strict=True):
            self.step.buffer[: len(step)] = step
            for stream in range(2):
                result = reference(*(self._operand(each, weights, stream, slice(start, stop)) for each in arguments))
                if out:
                    self.values(out)[stream][start:stop] = result
            self._heartbeat()

    def _operand(self, argument: object, weights: Mapping[Tensor, Pair], stream: int, rows: slice) -> object:
        if isinstance(argument, Value):
            return self.values(argument)[stream][rows]
        if isinstance(argument, Tensor):
            return weights[argument][stream] if argument in weights else argument.array
        return argument
