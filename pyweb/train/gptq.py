"""`convert --calibrate`: GPTQ, which rounds 4-bit weights to suit the inputs that they really get.

The network runs one op at a time over all the calibration windows, both with its original weights and as quantized so
far. Each matrix is quantized when the run reaches it, so only one is in memory at a time.
"""

import asyncio
import itertools
from collections import defaultdict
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
from pyweb.nn.ops.attention import append_reference, attention_reference
from pyweb.nn.ops.linear import product_reference
from pyweb.nn.ops.matrix import Part
from pyweb.nn.step import PAGE, USUAL_ROWS, causal_rows, identity_pages, step_bytes, step_type
from pyweb.results import Progress
from pyweb.text.tokenizer import Tokenizer
from pyweb.train.corpus import calibration_windows, check_vocabulary
from pyweb.weights.convert import choose_format
from pyweb.weights.formats import F32, GROUP, Q4TP, Floats, Format, Planes
from pyweb.weights.plan import ReadRows
from pyweb.weights.quantize import Scales, encode, grouped, nearest_levels

_MAX_TOKEN_NORM = 4.0  # An input is clipped to this many median norms, since outliers are thousands of times larger.
_SCALE_SHRINKS = (0.0, -0.07, -0.14, -0.21, -0.28)  # the candidates that `Scales.search` tries
_BLOCK = 128  # Columns are updated in blocks, so that most of the work is large matrix products.
_WAY_OUT = "close other programs, or convert without --calibrate"


class _Pair(NamedTuple):
    """The same weights or activations in the original network and in the quantized one."""

    exact: Floats
    rounded: Floats


class GptqCalibrator:
    """Quantizes a decoder. The constructor checks all that it can, so that a refusal comes before the download."""

    def __init__(self, texts: Sequence[str], config: dict[str, Any], tokenizer_definition: bytes) -> None:
        network, self._blueprint = models.build(config, embeds=True)  # the output head is never run
        if not isinstance(network, models.Decoder):
            raise Unsupported(f"only decoders can be calibrated, not {self._blueprint.family}; leave --calibrate out")
        if self._blueprint.unchosen:
            raise Unsupported("a mixture of experts cannot be calibrated; leave --calibrate out")
        self._network = network
        tokenizer = Tokenizer(NativeTokenizer(MemoryBlob(memoryview(tokenizer_definition))))
        windows = calibration_windows(tokenizer, texts, min(USUAL_ROWS, self._blueprint.context))
        check_vocabulary(windows, network.vocabulary)
        # The tokens are renumbered from 0, so that only their rows of the embedding table need be read.
        self._tokens = sorted({token for window in windows for token in window})
        self._windows = [np.searchsorted(self._tokens, window).tolist() for window in windows]
        self._matrices = [handle for handle in self._blueprint.stacks if isinstance(handle, Matrix)]
        self._targets = [matrix for matrix in self._matrices if self._format(matrix) is Q4TP]
        if not self._targets:
            raise Unsupported("no matrix of this model can be q4tp, for none is a multiple of 32 wide; use --quant f16")
        with closing(CpuDevice()) as device:
            self._workspace = Workspace(device)
            self._allocate_all_but_matrices()
        self._check_memory()

    def run(self, read: ReadRows, keep: Callable[[str, Planes], None], progress: Progress) -> None:
        """Reads the original weights with `read`, and gives each q4tp tensor to `keep`."""
        done, total = 0, sum(matrix.rows * matrix.cols for matrix in self._targets)
        pieces: defaultdict[str, list[Planes]] = defaultdict(list)  # A fused tensor is quantized a half at a time.

        def heartbeat() -> None:
            progress("calibrate", done, total)  # The callback raises to cancel.

        def fetch(matrix: Matrix, x: _Pair | None, residual: _Pair | None) -> _Pair:
            nonlocal done
            specs, excerpt = self._blueprint.specs, self._blueprint.excerpts.get(matrix)
            rows = {name: excerpt or range(specs[name].shape[0]) for name in self._blueprint.stacks[matrix]}
            if x is None:  # the embedding table
                (name,) = rows
                weights = np.concatenate([read(name, token) for token in self._tokens])
            else:
                weights = np.concatenate([read(name)[own.start : own.stop] for name, own in rows.items()])
            if x is None or matrix not in self._targets:
                format = self._format(matrix)
                return _Pair(weights, format.decode(encode(format, weights)))
            drift = (x.exact - x.rounded) @ weights.T
            if residual:
                drift += residual.exact - residual.rounded
            if not np.isfinite(np.vdot(x.rounded, x.rounded) + np.vdot(drift, drift)):
                raise LoadError(f"the inputs of {next(iter(rows))} are too large; check the checkpoint")
            planes, first = quantize_matrix(weights, x.rounded, drift, heartbeat), 0
            for name, own in rows.items():
                pieces[name].append({plane: data[first : first + len(own)] for plane, data in planes.items()})
                first += len(own)
                if own.stop == specs[name].shape[0]:
                    whole = pieces.pop(name)
                    keep(name, {plane: np.concatenate([each[plane] for each in whole]) for plane in planes})
            done += weights.size
            return _Pair(weights, Q4TP.decode(planes))

        heartbeat()
        for handle, names in self._blueprint.stacks.items():
            if isinstance(handle, Tensor):
                handle.array.flat[:] = np.concatenate([read(name) for name in names], axis=None)
        try:
            with np.errstate(all="ignore"):
                self._network.forward(_PairedGraph(self._workspace, self._windows, self._matrices, fetch, heartbeat))
        except MemoryError as error:
            raise DeviceError(f"the machine ran out of memory while calibrating; {_WAY_OUT}") from error
        heartbeat()

    def _format(self, matrix: Matrix) -> Format:
        return choose_format(self._blueprint.specs[self._blueprint.stacks[matrix][0]], Q4TP.name)

    def _allocate_all_but_matrices(self) -> None:
        workspace = self._workspace
        for handle in self._blueprint.stacks:
            if isinstance(handle, Matrix):  # `_PairedGraph` recognises a matrix by this empty buffer.
                handle.parts = [Part(0, handle.rows, F32, (), workspace.allocate(Tensor((0,))))]
            else:
                workspace.allocate(handle)
        for constant, compute in self._blueprint.constants.values():
            workspace.allocate(constant, compute().tobytes())
        for cache in self._blueprint.caches:
            cache.grow(workspace, 1 if cache.pool == "state" else ceil_div(max(map(len, self._windows)), PAGE))
        asyncio.run(workspace.synchronize())

    def _check_memory(self) -> None:
        tokens, hidden = sum(map(len, self._windows)), self._network.hidden

        def floats(rows: int, cols: int) -> int:
            """Counts three copies of a matrix's input and output, the residuals, the Hessian and the weights."""
            return tokens * (3 * (rows + cols) + 4 * hidden) + cols * cols + 10 * rows * cols

        needed = self._workspace.allocated_bytes + 4 * max(floats(each.rows, each.cols) for each in self._targets)
        free = self._workspace.device.capabilities.memory_bytes
        if free is not None and needed > free:
            raise DeviceError(
                f"calibrating this model needs {needed / 1e9:.1f} GB of memory, and {free / 1e9:.1f} GB is free; "
                f"{_WAY_OUT}"
            )


class _PairedGraph(Graph):
    """Runs each op eagerly on all windows, in both networks. `fetch` gives a matrix's weights, which are not kept.

    A window is one step from position 0, so it never reads what another window left in a KV cache. For a layer that
    reads an earlier layer's cache, that layer's keys and values are stored again.
    """

    def __init__(
        self,
        workspace: Workspace,
        windows: Sequence[Sequence[int]],
        matrices: Sequence[Matrix],
        fetch: Callable[[Matrix, _Pair | None, _Pair | None], _Pair],
        heartbeat: Callable[[], object],
    ) -> None:
        rows = max(map(len, windows))
        pages = identity_pages(ceil_div(rows, PAGE))
        super().__init__(workspace, workspace.allocate(Tensor((), step_type(len(pages)))), rows, rows)
        self.step.array["pages"] = pages
        self._steps = [np.frombuffer(step_bytes(causal_rows(window, 0)), np.uint8) for window in windows]
        self._bounds = [0, *itertools.accumulate(map(len, windows))]
        self._matrices = {id(matrix.expanded.buffer): matrix for matrix in matrices}
        self._fetch, self._heartbeat = fetch, heartbeat
        self._values: WeakKeyDictionary[Value, _Pair] = WeakKeyDictionary()
        self._appended: dict[str, Sequence[Any]] = {}
        """The arguments of the last layer that appended, for full attention and for sliding windows."""

    def values(self, value: Value) -> _Pair:
        """The activations of `value` for all windows, `[tokens, ...]`. They are freed when the network drops it."""
        if value not in self._values:
            self._values[value] = _Pair(*np.zeros((2, self._bounds[-1], *value.shape[1:]), value.dtype))
        return self._values[value]

    def compute(self, out: Value | None, reference: Callable[..., Any], /, *arguments: Any) -> None:
        x = residual = None
        if reference is product_reference:
            x, residual = (each and self.values(each) for each in (arguments[0], arguments[2]))
        earlier: Sequence[Any] = ()
        if reference is attention_reference and (heads := arguments[0]).appends:
            self._appended[heads.pool] = arguments[:6]
        elif reference is attention_reference:
            earlier = self._appended[heads.pool]
        weights = {
            each: self._fetch(self._matrices[id(each.buffer)], x, residual)
            for each in arguments
            if isinstance(each, Tensor) and id(each.buffer) in self._matrices
        }
        for step, (start, stop) in zip(self._steps, itertools.pairwise(self._bounds), strict=True):
            self.step.buffer[: len(step)] = step
            for side in range(2):
                if earlier:
                    append_reference(*(self._operand(each, weights, side, slice(start, stop)) for each in earlier))
                result = reference(*(self._operand(each, weights, side, slice(start, stop)) for each in arguments))
                if out:
                    self.values(out)[side][start:stop] = result
            self._heartbeat()

    def _operand(self, argument: object, weights: Mapping[Tensor, _Pair], side: int, rows: slice) -> Any:
        if isinstance(argument, Value):
            return self.values(argument)[side][rows]
        if isinstance(argument, Tensor):
            return weights[argument][side] if argument in weights else argument.array
        return argument


def quantize_matrix(weights: Floats, x: Floats, drift: Floats, heartbeat: Callable[[], object]) -> Planes:
    """Rounds `weights` to q4tp a column at a time, and compensates each column's error in the columns that are left.

    `x` is the matrix's input in the quantized network, `[tokens, cols]`. `drift` is the error that its output inherits
    from earlier matrices, `[tokens, rows]`. The aim is the least `|x @ (weights - rounded).T + drift|²`. With the
    Hessian factored as `x.T @ x = R @ R.T`, `R` upper triangular, that is a constant plus
    `|R.T @ (weights - rounded).T + inv(R) @ x.T @ drift|²`. Row `k` of this involves only the columns up to `k`, so
    column `k` is rounded to bring row `k` nearest to zero.
    """
    rows, cols = weights.shape
    norms = np.sqrt(np.einsum("tc,tc->t", x, x)) + np.float32(1e-20)
    clip = np.minimum(_MAX_TOKEN_NORM * np.median(norms) / norms, 1)
    diagonal = np.einsum("t,tc,tc->c", clip * clip, x, x)  # of the Hessian
    diagonal += diagonal.mean() * 0.01 + 1e-20  # Damping: an input may be zero in this text but not in others.
    order = np.argsort(-diagonal, kind="stable")  # Act-order: the last columns' errors are compensated least.
    scales = Scales.search(grouped(weights), _SCALE_SHRINKS, grouped(diagonal[None] / diagonal.max()))

    factor, carried = _factorize(x, drift, clip, diagonal, order, heartbeat)
    original, steps = weights.T[order], np.ascontiguousarray(scales.values.T)
    errors, levels = np.empty_like(original), np.empty((cols, rows), np.int8)
    for start in range(0, cols, _BLOCK):
        block = slice(start, min(start + _BLOCK, cols))
        carried[block] += factor[:start, block].T @ errors[:start]
        for k in range(block.start, block.stop):
            target = original[k] + (carried[k] + factor[start:k, k] @ errors[start:k]) / factor[k, k]
            step = steps[order[k] // GROUP]
            levels[order[k]] = level = nearest_levels(target / step)
            errors[k] = original[k] - level * step
        heartbeat()
    return scales.planes(levels.reshape(-1, GROUP, rows).transpose(1, 2, 0))


def _factorize(
    x: Floats, drift: Floats, clip: Floats, diagonal: Floats, order: NDArray[np.intp], heartbeat: Callable[[], object]
) -> tuple[Floats, Floats]:
    """Returns `R` and `inv(R) @ x.T @ drift` by a blocked Cholesky in place, since NumPy's would make f64 copies."""
    tokens, cols = x.shape
    x = np.take(x, order, axis=1)
    x *= clip[:, None]
    factor = x.T @ x
    x *= clip[:, None]
    carried = x.T @ drift
    # Correlations estimated from few tokens a column are noisy, so the damping grows with cols / tokens.
    np.fill_diagonal(factor, diagonal[order] * (1.01 + 0.5 * cols / tokens))
    for stop in range(cols, 0, -_BLOCK):
        block = slice(max(stop - _BLOCK, 0), stop)
        panel = factor[:stop, block] - factor[:stop, stop:] @ factor[block, stop:].T
        corner = np.linalg.cholesky(panel[block][::-1, ::-1].astype(np.float64))[::-1, ::-1]
        inverse = np.linalg.inv(corner).astype(np.float32)
        factor[:stop, block] = panel @ inverse.T
        carried[block] = inverse @ (carried[block] - factor[block, stop:] @ carried[stop:])
        heartbeat()
    return factor, carried
