"""How a matrix's numbers are stored: a few planes of bytes, each with a whole number of bytes a row."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

GROUP = 32
"""Quantized weights share a scale in groups of this many along a row."""

Floats = NDArray[np.float32]
Planes = Mapping[str, NDArray[np.uint8]]
"""Each plane as `[rows, bytes a row]`."""


@dataclass(frozen=True)
class Format:
    """`shaders/lib/formats/<name>.wgsl` reads on the GPU what `decode` reads here."""

    name: str
    row_bytes: Callable[[int], dict[str, int]]
    """Each plane's bytes a row, given the number of columns."""
    decode: Callable[[Planes], Floats]


def _decode_q8(planes: Planes) -> Floats:
    values = planes["values"].view(np.int8)
    scales = planes["scales"].view(np.float16).astype(np.float32)
    return _scaled(values, scales)


def _decode_q4tp(planes: Planes) -> Floats:
    nibbles = planes["nibbles"]
    rows, groups = len(nibbles), nibbles.shape[1] // 16
    values = np.stack([nibbles & 15, nibbles >> 4], axis=-1).reshape(rows, -1).view(np.int8) - np.int8(8)
    bits = np.unpackbits(planes["codes"], axis=1, count=groups * 5, bitorder="little")
    codes = np.packbits(bits.reshape(rows, groups, 5), axis=2, bitorder="little")[..., 0]
    ladder = planes["ladder"].view(np.float16).astype(np.float32)
    return _scaled(values, np.exp2(ladder[:, :1] + codes * ladder[:, 1:]))


def _scaled(values: NDArray[np.int8], scales: Floats) -> Floats:
    weights: Floats = values.reshape(*scales.shape, -1) * scales[..., None]
    return weights.reshape(values.shape)


F32 = Format("f32", lambda cols: {"values": cols * 4}, lambda planes: planes["values"].view(np.float32))
F16 = Format(
    "f16", lambda cols: {"values": cols * 2}, lambda planes: planes["values"].view(np.float16).astype(np.float32)
)
Q8 = Format("q8", lambda cols: {"values": cols, "scales": cols // GROUP * 2}, _decode_q8)
Q4TP = Format(
    "q4tp", lambda cols: {"nibbles": cols // 2, "ladder": 4, "codes": (cols // GROUP * 5 + 7) // 8}, _decode_q4tp
)

FORMATS = {format.name: format for format in (F32, F16, Q8, Q4TP)}
