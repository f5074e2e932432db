"""Quantizes a network's matrices in the order that it uses them, holding one product's weights at a time.

Rounds a matrix to q4tp a column at a time, and makes up for each column's error in those still to come (GPTQ).

With `x` the inputs that the quantized network gives the matrix, and `drift` what its outputs already lack because of
earlier roundings, the aim is the least `|x @ (weights - rounded).T + drift|²`. Given `x.T @ x = R @ R.T` with `R` upper
triangular, that is `|R.T @ (weights - rounded).T + inv(R) @ x.T @ drift|²` and a constant. Row `k` of this involves
only the columns up to `k`, so each column in turn is rounded to bring its own row nearest to zero.

Runs a network an operation at a time over all the windows, both as published and as quantized so far.
"""

import asyncio
import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from pyweb import models
from pyweb.errors import DeviceError, LoadError, Unsupported
from pyweb.host.native.cpu import CpuDevice
from pyweb.host.native.tokenizer import NativeTokenizer
from pyweb.host.protocols import MemoryBlob
from pyweb.nn.graph import Graph, Tensor, Value, Workspace, ceil_div
from pyweb.nn.ops import Matrix
from pyweb.nn.ops.linear import product_reference
from pyweb.nn.ops.matrix import Part
from pyweb.nn.step import MAX_ROWS, PAGE, causal_rows, step_bytes, step_type
from pyweb.results import Progress
from pyweb.text.tokenizer import Tokenizer
from pyweb.train.corpus import choose_windows
from pyweb.weights.convert import ReadRows, choose_format
from pyweb.weights.formats import F32, GROUP, Q4TP, Floats, Format, Planes
from pyweb.weights.quantize import Scales, encode, grouped, nearest_levels

LOUDEST_TOKEN = 4.0
"""In median norms. A few tokens have inputs thousands of times the usual, and would be all that counted."""
SHRINKS = (0.0, -0.07, -0.14, -0.21, -0.28)
BLOCK = 128
"""Columns that are dealt with between two large products."""


def round_with_feedback(weights: Floats, x: Floats, drift: Floats, heartbeat: Callable[[], object]) -> Planes:
    """`weights` is `[rows, cols]`, `x` is `[tokens, cols]` and `drift` is `[tokens, rows]`."""
    rows, cols = weights.shape
    norms = np.sqrt(np.einsum("tc,tc->t", x, x)) + np.float32(1e-20)
    say = np.minimum(LOUDEST_TOKEN * np.median(norms) / norms, 1)
    energy = np.einsum("t,tc,tc->c", say * say, x, x)
    energy += energy.mean() * 0.01 + 1e-20  # a column may be silent in this text only
    order = np.argsort(-energy, kind="stable")  # the last columns have none left to make up for them
    scales = Scales.search(grouped(weights), SHRINKS, grouped(energy[None] / energy.max()))

    factor, pull = _factorize(x, drift, say, energy, order, heartbeat)
    original, steps = weights.T[order], np.ascontiguousarray(scales.values.T)
    errors, levels = np.empty_like(original), np.empty((cols, rows), np.int8)
    for start in range(0, cols, BLOCK):
        block = slice(start, min(start + BLOCK, cols))
        pull[block] += factor[:start, block].T @ errors[:start]
        for k in range(block.start, block.stop):
            wanted = original[k] + (pull[k] + factor[start:k, k] @ errors[start:k]) / factor[k, k]
            step = steps[order[k] // GROUP]
            levels[order[k]] = level = nearest_levels(wanted / step)
            errors[k] = original[k] - level * step
        heartbeat()
    return scales.planes(levels.reshape(-1, GROUP, rows).transpose(1, 2, 0))


def _factorize(
    x: Floats, drift: Floats, say: Floats, energy: Floats, order: NDArray[np.intp], heartbeat: Callable[[], object]
) -> tuple[Floats, Floats]:
    """`R` and `inv(R) @ x.T @ drift`, for the columns in `order`. In place, where NumPy would make f64 copies."""
    tokens, cols = x.shape
    x = np.take(x, order, axis=1)
    x *= say[:, None]
    factor = x.T @ x
    x *= say[:, None]
    pull = x.T @ drift
    # The fewer tokens there are to a column, the less their correlations are to be trusted.
    np.fill_diagonal(factor, energy[order] * (1.01 + 0.5 * cols / tokens))
    for stop in range(cols, 0, -BLOCK):
        block = slice(max(stop - BLOCK, 0), stop)
        panel = factor[:stop, block] - factor[:stop, stop:] @ factor[block, stop:].T
        corner = np.linalg.cholesky(panel[block][::-1, ::-1].astype(np.float64))[::-1, ::-1]
        inverse = np.linalg.inv(corner).astype(np.float32)
        factor[:stop, block] = panel @ inverse.T
        pull[block] = inverse @ (pull[block] - factor[block, stop:] @ pull[stop:])
        heartbeat()
    return factor, pull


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


_WAY_OUT = "close other programs, or convert without --calibrate"


class Calibrator:
    """Making one checks all that can be checked without the weights."""

    def __init__(self, texts: Sequence[str], config: dict[str, Any], tokenizer_definition: bytes) -> None:
        network, self._blueprint = models.build(config, embeds=True)  # the output head is never run
        if not isinstance(network, models.Decoder):
            raise Unsupported(f"only decoders can be calibrated, not {self._blueprint.family}; leave --calibrate out")
        self._network = network
        tokenizer = Tokenizer(NativeTokenizer(MemoryBlob(memoryview(tokenizer_definition))))
        windows = choose_windows(tokenizer, texts, min(MAX_ROWS, self._blueprint.context))
        # The tokens are numbered afresh, so that only their rows of the token table need be read.
        self._tokens = sorted({token for window in windows for token in window})
        self._windows = [np.searchsorted(self._tokens, window).tolist() for window in windows]
        if self._tokens[-1] >= network.vocabulary:
            raise LoadError(
                f"the tokenizer gives token {self._tokens[-1]}, but config.json has a vocab_size of "
                f"{network.vocabulary}; check that the two belong together"
            )
        self._matrices = [handle for handle in self._blueprint.stacks if isinstance(handle, Matrix)]
        self._targets = [matrix for matrix in self._matrices if self._format(matrix) is Q4TP]
        if not self._targets:
            raise Unsupported("no matrix of this model can be q4tp, for none is a multiple of 32 wide; use --quant f16")
        with closing(CpuDevice()) as device:
            self._workspace = Workspace(device)
            self._allocate_all_but_matrices()
        self._check_memory()

    def run(self, read: ReadRows, keep: Callable[[str, Planes], None], progress: Progress) -> None:
        done, total = 0, sum(matrix.rows * matrix.cols for matrix in self._targets)

        def heartbeat() -> None:
            progress("calibrate", done, total)  # which is also where a cancel is heard

        def fetch(matrix: Matrix, x: Pair | None, residual: Pair | None) -> Pair:
            nonlocal done
            heights = {name: self._blueprint.specs[name].shape[0] for name in self._blueprint.stacks[matrix]}
            if x is None:  # not a product, so a lookup
                (name,) = heights
                weights = np.concatenate([read(name, token) for token in self._tokens])
            else:
                weights = np.concatenate([read(name) for name in heights])
            if x is None or matrix not in self._targets:
                format = self._format(matrix)
                return Pair(weights, format.decode(encode(format, weights)))
            drift = _drift(weights, x, residual)
            if not np.isfinite(np.vdot(x.rounded, x.rounded) + np.vdot(drift, drift)):
                raise LoadError(f"the inputs of {next(iter(heights))} are too large; check the checkpoint")
            planes, first = round_with_feedback(weights, x.rounded, drift, heartbeat), 0
            for name, height in heights.items():
                keep(name, {plane: data[first : first + height] for plane, data in planes.items()})
                first += height
            done += weights.size
            return Pair(weights, Q4TP.decode(planes))

        heartbeat()
        for handle, names in self._blueprint.stacks.items():
            if isinstance(handle, Tensor):
                handle.array.flat[:] = np.concatenate([read(name) for name in names], axis=None)
        try:
            with np.errstate(all="ignore"):
                self._network.forward(Streams(self._workspace, self._windows, self._matrices, fetch, heartbeat))
        except MemoryError as error:
            raise DeviceError(f"the machine ran out of memory while calibrating; {_WAY_OUT}") from error
        heartbeat()

    def _format(self, matrix: Matrix) -> Format:
        return choose_format(self._blueprint.specs[self._blueprint.stacks[matrix][0]], Q4TP.name)

    def _allocate_all_but_matrices(self) -> None:
        workspace = self._workspace
        for handle in self._blueprint.stacks:
            if isinstance(handle, Matrix):  # an empty buffer, by which `Streams` knows it
                handle.parts = [Part(0, handle.rows, F32, (), workspace.allocate(Tensor((0,))))]
            else:
                workspace.allocate(handle)
        for constant, compute in self._blueprint.constants.values():
            workspace.allocate(constant, compute().tobytes())
        for cache in self._blueprint.caches:
            cache.grow(workspace, max(map(len, self._windows)))
        asyncio.run(workspace.settle())

    def _check_memory(self) -> None:
        tokens, hidden = sum(map(len, self._windows)), self._network.hidden

        def numbers(rows: int, cols: int) -> int:
            """Both streams and the solver's copy of each side, the residuals, the factor, and copies of the weights."""
            return tokens * (3 * (rows + cols) + 4 * hidden) + cols * cols + 10 * rows * cols

        needed = self._workspace.allocated_bytes + 4 * max(numbers(each.rows, each.cols) for each in self._targets)
        free = self._workspace.device.capabilities.memory_bytes
        if free is not None and needed > free:
            raise DeviceError(
                f"calibrating this model needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free; "
                f"{_WAY_OUT}"
            )


def _drift(weights: Floats, x: Pair, residual: Pair | None) -> Floats:
    """What the product's result would lack even if its own weights were exact."""
    drift: Floats = (x.exact - x.rounded) @ weights.T
    if residual:
        drift += residual.exact - residual.rounded
    return drift
