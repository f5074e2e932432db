"""Ops on images: resizing, cutting into patches, and interpolating their learnt positions.

A pixel is one word, with red in its lowest byte. Resizing has Pillow's integer arithmetic, so that a browser, which has
no Pillow, gives a model the very pixels that Transformers would.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyweb.nn import wgsl
from pyweb.nn.graph import Graph, Tensor, Value, ceil_div
from pyweb.weights.formats import Floats

Words = NDArray[np.uint32]
Reals = NDArray[np.float64]

_THREADS = 64
_WEIGHT_BITS = 22
wgsl.share(WEIGHT_BITS=_WEIGHT_BITS)

RESAMPLING = wgsl.struct(
    "Resampling",
    [
        (name, "<u4")
        for name in ("vertical", "source", "source_width", "length", "target_at", "width", "height", "taps")
    ],
)
"""One pass of a resize, along rows or else columns, which have `length` pixels before it.

The image begins at the pixel `source` of one buffer, and the result, of `width` by `height`, at `target_at` of another.
"""


def _cubic(x: Reals) -> Reals:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


FILTERS: dict[int, tuple[int, Callable[[Reals], Reals]]] = {
    1: (3, lambda x: np.sinc(x) * np.sinc(x / 3)),
    2: (1, lambda x: 1 - x),
    3: (2, _cubic),
}
"""Lanczos, bilinear and bicubic, by Pillow's numbers: how far each reaches, and its weight at a distance."""


class Normalization(NamedTuple):
    """`(byte * rescale - mean) / deviation`, for each colour."""

    rescale: float
    mean: tuple[float, ...]
    deviation: tuple[float, ...]


def filter_taps(filter: int, length: int, resized: int) -> NDArray[np.int32]:
    """For each pixel of a resized line: the first pixel that it reads, and then the weights, in fixed point."""
    (support, weight), scale = FILTERS[filter], length / resized
    widening = max(scale, 1.0)
    centres = (np.arange(resized)[:, None] + 0.5) * scale
    first = np.maximum(np.trunc(centres - support * widening + 0.5), 0)
    pixels = first + np.arange(math.ceil(support * widening) * 2 + 1)
    distances = abs(pixels - centres + 0.5) / widening
    weights = np.where((distances < support) & (pixels < length), weight(distances), 0)
    weights *= (1 << _WEIGHT_BITS) / weights.sum(axis=1, keepdims=True)
    return np.hstack([first, np.trunc(weights + np.copysign(0.5, weights))]).astype(np.int32)


def resample(graph: Graph, source: Tensor, target: Tensor, plan: Tensor, taps: Tensor, width: int, height: int) -> None:
    """`plan` holds a `RESAMPLING` of this width and height, and `taps` the result of `filter_taps`."""
    if graph.on_cpu:
        graph.compute(None, resample_reference, source, target, plan, taps)
    else:
        tensors = {"source": source, "out": target, "plan": plan, "taps": taps}
        graph.launch("resample", (ceil_div(width, _THREADS), height), tensors, "a thread a pixel", threads=_THREADS)


def resample_reference(source: Words, target: Words, plan: NDArray[np.void], taps: NDArray[np.int32]) -> None:
    vertical, first, source_width, length, target_at, width, height, _ = plan.item()
    image = source[first:][: source_width * (length if vertical else height)].reshape(-1, source_width)
    lines = np.ascontiguousarray(image if vertical else image.T).view(np.uint8)  # [length, the other side * 4]
    sums = np.full((len(taps), lines.shape[1]), 1 << (_WEIGHT_BITS - 1), np.int32)
    for tap, weights in enumerate(taps.T[1:]):
        sums += lines.take(taps[:, 0] + tap, axis=0, mode="clip") * weights[:, None]
    resized = (sums >> _WEIGHT_BITS).clip(0, 255).astype(np.uint8).view(np.uint32)
    target[target_at:][: width * height] = (resized if vertical else resized.T).ravel()


def patch_rows(origins: Value, pixels: Tensor, side: int, frames: int, normalization: Normalization) -> Value:
    """Each row is a normalized patch, `[colour, frame, y, x]`. `origins` has its first pixel, and its image's width."""
    graph = origins.graph
    out = graph.value(origins.rows, 3 * frames * side * side)
    if graph.on_cpu:
        graph.compute(out, patch_rows_reference, origins, pixels, side, frames, normalization)
    else:
        grid, tensors = (ceil_div(out.width, _THREADS), out.rows), {"origins": origins, "pixels": pixels, "out": out}
        shape = {"side": side, "cols": out.width, "normalization": normalization, "threads": _THREADS}
        graph.launch("patch_rows", grid, tensors, "a thread a number", **shape)
    return out


def patch_rows_reference(origins: Words, pixels: Words, side: int, frames: int, normalization: Normalization) -> Floats:
    (first, width), (y, x) = origins.T[:, :, None], np.indices((side, side)).reshape(2, -1)
    colours = pixels[first + y * width + x].view(np.uint8).reshape(len(origins), -1, 4)[..., :3]
    rescale, mean, deviation = (np.asarray(each, np.float32) for each in normalization)
    normalized: Floats = ((colours * rescale - mean) / deviation).swapaxes(1, 2)
    return normalized.repeat(frames, axis=1).reshape(len(origins), -1)


def mix_rows(table: Tensor, indices: Value, shares: Value) -> Value:
    """Each row is the sum of four rows of `table`, each times its share."""
    graph = indices.graph
    out = graph.value(indices.rows, table.shape[1])
    if graph.on_cpu:
        graph.compute(out, mix_rows_reference, table, indices, shares)
    else:
        tensors = {"table": table, "indices": indices, "shares": shares, "out": out}
        grid = (ceil_div(out.width, _THREADS), out.rows)
        graph.launch("mix_rows", grid, tensors, "a thread a number", cols=out.width, threads=_THREADS)
    return out


def mix_rows_reference(table: Floats, indices: Words, shares: Floats) -> Floats:
    mixed: Floats = (shares[:, None] @ table[indices])[:, 0]
    return mixed
