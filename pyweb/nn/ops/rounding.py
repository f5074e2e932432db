"""Rounds a product's input to 8-bit integers or to f16, which GPUs multiply faster than f32."""

from dataclasses import dataclass

import numpy as np

from pyweb.nn.graph import Value
from pyweb.nn.ops.norm import Normed
from pyweb.weights.formats import GROUP, Floats

_THREADS = 128


@dataclass(frozen=True)
class Rounded:
    """The results of shaders/round_rows.wgsl."""

    x: Value
    scales: Value


def rounded(given: Value | Normed, bits: int, fine: bool = False, rows_per_token: int = 1) -> Rounded:
    """With `fine`, 8-bit numbers have a scale for each half of a group, so that an outlier coarsens fewer of them.

    Between the products of experts, a token has a row for each expert that it chose.
    """
    x, norm = (given.x, given.norm) if isinstance(given, Normed) else (given, None)
    graph, groups = x.graph, x.width // GROUP
    out = Rounded(graph.value(x.rows, x.width * bits // 32), graph.value(x.rows, groups if bits == 8 else 1, 4))
    tensors = {"x": x, "norm_weight": norm.weight if norm else None, "rounded": out.x, "scales": out.scales}
    shape = {"rows": x.rows, "cols": x.width, "rows_per_token": rows_per_token, "bits": bits, "threads": _THREADS}
    constants = {"eps": norm and norm.eps, "norm_offset": norm and norm.offset, "fine": fine}
    graph.launch("round_rows", (x.rows,), tensors, "a workgroup a row", **shape, **constants)
    return out


def rounding_reference(x: Floats, bits: int, fine: bool = False) -> Floats:
    """The numbers that the rounded input stands for."""
    blocks = x.reshape(-1, GROUP // 2 if fine else GROUP) if bits == 8 else x
    scales = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), 1e-30) / (127 if bits == 8 else 16384)
    levels = np.rint(blocks / scales) if bits == 8 else (blocks / scales).astype(np.float16)
    result: Floats = (levels * scales).reshape(x.shape)
    return result
