"""Puts neighbouring rows side by side (im2col), which makes a convolution, or a merging of patches, a product."""

import numpy as np

from pyweb.nn.graph import Value, ceil_div
from pyweb.nn.step import Step, live_rows
from pyweb.weights.formats import Floats

_THREADS = 64


def unfold(x: Value, taps: int, stride: int = 1, padding: int = 0, channels_first: bool = False) -> Value:
    """Row `i` of the result is `taps` rows of `x` from `i * stride - padding` on, with zeros outside their sequence.

    It is `[tap, channel]`, or with `channels_first` `[channel, tap]`, as a convolution's weights are.
    """
    graph = x.graph
    assert not graph.chunked or (taps, padding) == (stride, 0), "a window would reach into another step"
    out = graph.value(x.rows // stride, taps * x.width)
    if graph.on_cpu:
        graph.compute(out, unfold_reference, graph.step, x, taps, stride, padding, channels_first)
    else:
        window = {"taps": taps, "stride": stride, "padding": padding, "channels_first": channels_first}
        grid, tensors = (ceil_div(out.width, _THREADS), out.rows), {"x": x, "out": out}
        graph.launch("unfold", grid, tensors, "a thread a number", cols=x.width, threads=_THREADS, **window)
    if stride > 1:
        graph.stride(stride)
    return out


def unfold_reference(step: Step, x: Floats, taps: int, stride: int, padding: int, channels_first: bool) -> Floats:
    rows, offsets = live_rows(step)[::stride], np.arange(taps) - padding
    positions = rows["position"].astype(np.int64)[:, None] + offsets
    inside = (positions >= 0) & (positions < rows["visible"][:, None])
    taken = x.take(np.arange(0, len(x), stride)[:, None] + offsets, axis=0, mode="clip")
    windows: Floats = np.where(inside[..., None], taken, np.float32(0))  # [rows, taps, channels]
    return (windows.swapaxes(1, 2) if channels_first else windows).reshape(len(rows), -1)
