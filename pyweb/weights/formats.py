"""The weight formats, and their reference decoders in NumPy. docs/packs.md specifies the bytes.

A format stores a matrix as a few planes: separate byte arrays, such as the 4-bit values and their scales.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from numpy.typing import NDArray

GROUP = 32
"""Quantized weights share a scale in groups of this many along a row."""
_SUPER_BLOCK = 256
"""GGUF's K formats quantize the groups' scales too, with a second scale for each this many weights."""
IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
"""What each nibble of GGUF's IQ4 formats stands for. The levels are closer together near zero, as weights are."""

Floats = NDArray[np.float32]
Planes = Mapping[str, NDArray[np.uint8]]
"""A matrix's planes by name, each as `[rows, bytes per row]`."""


@dataclass(frozen=True)
class TensorSpec:
    """A tensor that a model needs from its checkpoint."""

    shape: tuple[int, ...]
    role: Literal["matrix", "table", "vector"]
    """A `table` is the token table or output head, which 4 bits hurt most. A `vector` stays f32, as a single row."""
    on_demand: bool = False
    """Whether only some requests need it, as only those with images need a vision tower."""


@dataclass(frozen=True)
class Format:
    """A weight format. Its GPU decoder is `shaders/lib/formats/<name>.wgsl`, and `decode` is the reference."""

    name: str
    row_bytes: Callable[[int], dict[str, int]]
    """Each plane's bytes per row, given the number of columns."""
    decode: Callable[[Planes], Floats]
    block: int = GROUP
    """The number of columns is a multiple of this."""

    @property
    def quantized(self) -> bool:
        return self.block > 1

    def empty(self, rows: int, cols: int) -> Planes:
        return {name: np.empty((rows, width), np.uint8) for name, width in self.row_bytes(cols).items()}


def _decode_q8(planes: Planes) -> Floats:
    return _scaled(planes["values"].view(np.int8), _halves(planes["scales"]))


def _decode_q4tp(planes: Planes) -> Floats:
    values = _split_nibbles(planes["nibbles"]).view(np.int8) - np.int8(8)
    rows, groups = len(values), values.shape[1] // GROUP
    bits = np.unpackbits(planes["codes"], axis=1, count=groups * 5, bitorder="little")
    codes = np.packbits(bits.reshape(rows, groups, 5), axis=2, bitorder="little")[..., 0]
    ladder = _halves(planes["ladder"])
    return _scaled(values, np.exp2(ladder[:, :1] + codes * ladder[:, 1:]))


def _decode_bf16(planes: Planes) -> Floats:
    return np.left_shift(planes["values"].view(np.uint16), 16, dtype=np.uint32).view(np.float32)


def _decode_centred(bits: int, planes: Planes) -> Floats:
    return _scaled(_levels(planes, bits) - np.int8(1 << bits - 1), _halves(planes["scales"]))


def _decode_offset(bits: int, planes: Planes) -> Floats:
    scales = _halves(planes["scales"])
    return _scaled(_levels(planes, bits), scales[:, 0::2], scales[:, 1::2])


def _decode_k(bits: int, planes: Planes) -> Floats:
    scales, supers = planes["scales"], _halves(planes["supers"])
    if bits == 2:
        scales = _split_nibbles(scales)
    steps, lows = _scaled(scales[:, 0::2], supers[:, 0::2]), _scaled(scales[:, 1::2], -supers[:, 1::2])
    return _scaled(_levels(planes, bits), steps, lows)


def _decode_centred_k(bits: int, planes: Planes) -> Floats:
    return _scaled(_levels(planes, bits) - np.int8(1 << bits - 1), _signed_scales(planes))


def _decode_iq4(planes: Planes) -> Floats:
    scales = _signed_scales(planes) if "supers" in planes else _halves(planes["scales"])
    return _scaled(np.array(IQ4_LEVELS, np.int8)[_levels(planes, 4)], scales)


def _signed_scales(planes: Planes) -> Floats:
    return _scaled(planes["scales"].view(np.int8), _halves(planes["supers"]))


def _split_nibbles(plane: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.stack([plane & 15, plane >> 4], axis=-1).reshape(len(plane), -1)


def _low_bits(bits: int) -> tuple[str, int]:
    """The plane that holds the low bits of a `bits`-wide integer, and how many. Any others are in `high`."""
    return ("nibbles", 4) if bits >= 4 else ("pairs", 2)


def _levels(planes: Planes, bits: int) -> NDArray[np.int8]:
    """Unpacks the quantized integers. A shift and a mask of a 32-bit word give a quad: four neighbours, a byte each."""
    low, low_bits = _low_bits(bits)

    def quads(plane: str, width: int) -> NDArray[np.uint32]:
        words = planes[plane].view(np.uint32)[..., None]
        mask = np.uint32(0x01010101 * ((1 << width) - 1))
        return (words >> np.arange(0, 8, width, dtype=np.uint32) & mask).reshape(len(words), -1)

    levels = quads(low, low_bits)
    if bits > low_bits:
        levels |= quads("high", bits - low_bits) << low_bits
    return levels.view(np.int8)


def _halves(plane: NDArray[np.uint8]) -> Floats:
    return plane.view(np.float16).astype(np.float32)


def _scaled(values: NDArray[np.int8] | NDArray[np.uint8], scales: Floats, offsets: Floats | None = None) -> Floats:
    weights: Floats = values.reshape(*scales.shape, -1) * scales[..., None]
    if offsets is not None:
        weights += offsets[..., None]
    return weights.reshape(values.shape)


def _ggml(name: str, bits: int, decode: Callable[[Planes], Floats], scales: int, supers: int = 0) -> Format:
    """A format that holds a GGUF type's values. `scales` is in bytes per group, and `supers` per super-block."""
    low, low_bits = _low_bits(bits)

    def row_bytes(cols: int) -> dict[str, int]:
        sizes = {
            low: cols * low_bits // 8,
            "high": cols * (bits - low_bits) // 8,
            "scales": cols // GROUP * scales,
            "supers": cols // _SUPER_BLOCK * supers,
        }
        return {plane: size for plane, size in sizes.items() if size}

    return Format(name, row_bytes, decode, _SUPER_BLOCK if supers else GROUP)


F32 = Format("f32", lambda cols: {"values": cols * 4}, lambda planes: planes["values"].view(np.float32), block=1)
F16 = Format("f16", lambda cols: {"values": cols * 2}, lambda planes: _halves(planes["values"]), block=1)
BF16 = Format("bf16", lambda cols: {"values": cols * 2}, _decode_bf16, block=1)
Q8 = Format("q8", lambda cols: {"values": cols, "scales": cols // GROUP * 2}, _decode_q8)
Q4TP = Format(
    "q4tp", lambda cols: {"nibbles": cols // 2, "ladder": 4, "codes": (cols // GROUP * 5 + 7) // 8}, _decode_q4tp
)
GGML = (
    _ggml("q4_0", 4, partial(_decode_centred, 4), scales=2),
    _ggml("q4_1", 4, partial(_decode_offset, 4), scales=4),
    _ggml("q5_0", 5, partial(_decode_centred, 5), scales=2),
    _ggml("q5_1", 5, partial(_decode_offset, 5), scales=4),
    _ggml("q2_k", 2, partial(_decode_k, 2), scales=2, supers=4),
    _ggml("q3_k", 3, partial(_decode_centred_k, 3), scales=2, supers=2),
    _ggml("q4_k", 4, partial(_decode_k, 4), scales=2, supers=4),
    _ggml("q5_k", 5, partial(_decode_k, 5), scales=2, supers=4),
    _ggml("q6_k", 6, partial(_decode_centred_k, 6), scales=2, supers=2),
    _ggml("iq4_nl", 4, _decode_iq4, scales=2),
    _ggml("iq4_xs", 4, _decode_iq4, scales=1, supers=2),
)

FORMATS = {format.name: format for format in (F32, F16, BF16, Q8, Q4TP, *GGML)}
