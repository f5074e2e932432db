"""Sums runs of rows, so that only one vector a text is read back."""

import numpy as np
from numpy.typing import NDArray

from pyweb.graph import Tensor, Value, ceil_div
from pyweb.weights.formats import Floats

_THREADS = 64


def sum_rows(x: Value, spans: Tensor) -> Value:
    """Row `i` of the result is the sum of `x[first:stop]`, with `first, stop = spans[i]`."""
    graph = x.graph
    out = graph.value(*x.shape)
    if graph.on_cpu:
        graph.compute(out, sum_rows_reference, x, spans)
    else:
        grid, tensors = (ceil_div(x.width, _THREADS), x.rows), {"x": x, "spans": spans, "out": out}
        graph.launch("sum_rows", grid, tensors, "a thread a column", cols=x.width, threads=_THREADS)
    return out


def sum_rows_reference(x: Floats, spans: NDArray[np.uint32]) -> Floats:
    return np.stack([x[first:stop].sum(axis=0) for first, stop in spans[: len(x)]])
