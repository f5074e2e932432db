"""Rearranges the bits of ggml's blocks into the planes of formats.py. No weight changes its value."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyweb.weights.formats import FORMATS, Planes

Bytes = NDArray[np.uint8]


@dataclass(frozen=True)
class BlockType:
    format: str
    fields: tuple[int, ...]
    """The size in bytes of each field of a block."""
    rearrange: Callable[..., dict[str, Bytes]]
    """Takes each field as `[blocks, bytes]`, and returns the planes."""


def repack(format_name: str, blocks: Bytes) -> Planes:
    """Turns `[rows, bytes per row]` of ggml's blocks into planes."""
    fields, rearrange = _BY_FORMAT[format_name].fields, _BY_FORMAT[format_name].rearrange
    planes = rearrange(*np.hsplit(blocks.reshape(-1, sum(fields)), np.cumsum(fields)[:-1]))
    return {name: np.ascontiguousarray(plane).reshape(len(blocks), -1) for name, plane in planes.items()}


def stored_bytes(kind: BlockType, weights: int) -> int:
    return weights // FORMATS[kind.format].block * sum(kind.fields)


def _spread(packed: Bytes, bits: int, run: int) -> Bytes:
    """Unpacks `bits`-wide values to a byte each. ggml fills the low bits of `run` bytes first, then the next bits."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: Bytes = packed.reshape(len(packed), -1, 1, run) >> shifts & np.uint8((1 << bits) - 1)
    return fields.reshape(len(packed), -1)


def _gather(fields: Bytes, bits: int) -> Bytes:
    """The reverse of `_spread` with runs of four, which is how every plane holds its bits."""
    quads = fields.view(np.uint32).reshape(-1, 8 // bits)
    words = quads[:, 0].copy()
    for index in range(1, 8 // bits):
        words |= quads[:, index] << np.uint32(index * bits)
    return words.view(np.uint8)


def _nibbles(packed: Bytes, run: int) -> Bytes:
    return _gather(_spread(packed, 4, run), 4)


def _pairs(packed: Bytes) -> Bytes:
    return _gather(_spread(packed, 2, 32), 2)


def _plain(values: Bytes) -> dict[str, Bytes]:
    return {"values": values}


def _q8_0(scales: Bytes, values: Bytes) -> dict[str, Bytes]:
    return {"values": values, "scales": scales}


def _q4(scales: Bytes, low: Bytes) -> dict[str, Bytes]:
    return {"nibbles": _nibbles(low, 16), "scales": scales}


def _q5(scales: Bytes, high: Bytes, low: Bytes) -> dict[str, Bytes]:
    fifths = np.unpackbits(high, axis=1, bitorder="little")
    return {"nibbles": _nibbles(low, 16), "high": _gather(fifths, 1), "scales": scales}


def _q2_k(scales: Bytes, low: Bytes, supers: Bytes) -> dict[str, Bytes]:
    return {"pairs": _pairs(low), "scales": scales, "supers": supers}


def _q3_k(high: Bytes, low: Bytes, scales: Bytes, supers: Bytes) -> dict[str, Bytes]:
    signed = _signed_six_bits(_spread(scales[:, :8], 4, 8), _spread(scales[:, 8:], 2, 4))
    return {"pairs": _pairs(low), "high": _gather(_spread(high, 1, 32), 1), "scales": signed, "supers": supers}


def _q4_k(supers: Bytes, scales: Bytes, low: Bytes) -> dict[str, Bytes]:
    return {"nibbles": _nibbles(low, 32), "scales": _six_bit_pairs(scales), "supers": supers}


def _q5_k(supers: Bytes, scales: Bytes, high: Bytes, low: Bytes) -> dict[str, Bytes]:
    fifths = _gather(_spread(high, 1, 32), 1)
    return {"nibbles": _nibbles(low, 32), "high": fifths, "scales": _six_bit_pairs(scales), "supers": supers}


def _q6_k(low: Bytes, high: Bytes, scales: Bytes, supers: Bytes) -> dict[str, Bytes]:
    return {"nibbles": _nibbles(low, 64), "high": _pairs(high), "scales": scales, "supers": supers}


def _iq4_xs(supers: Bytes, high_scales: Bytes, low_scales: Bytes, low: Bytes) -> dict[str, Bytes]:
    signed = _signed_six_bits(_spread(low_scales, 4, 1), _spread(high_scales, 2, 1))
    return {"nibbles": _nibbles(low, 16), "scales": signed, "supers": supers}


def _signed_six_bits(low: Bytes, high: Bytes) -> Bytes:
    """Joins the low four and high two bits of scales that ggml stores plus 32, into signed bytes."""
    return (low | high << 4) - np.uint8(32)


def _six_bit_pairs(packed: Bytes) -> Bytes:
    """Unpacks the K formats' eight 6-bit scales and minimums from 12 bytes. The last four of each are split in two."""
    scales, minimums, nibbles = np.hsplit(packed, 3)
    scales = np.hstack([scales & 63, (nibbles & 15) | (scales >> 6 << 4)])
    minimums = np.hstack([minimums & 63, (nibbles >> 4) | (minimums >> 6 << 4)])
    return np.stack([scales, minimums], axis=-1)


BLOCK_TYPES = {
    "F32": BlockType("f32", (4,), _plain),
    "F16": BlockType("f16", (2,), _plain),
    "BF16": BlockType("bf16", (2,), _plain),
    "Q8_0": BlockType("q8", (2, 32), _q8_0),
    "Q4_0": BlockType("q4_0", (2, 16), _q4),
    "Q4_1": BlockType("q4_1", (4, 16), _q4),
    "Q5_0": BlockType("q5_0", (2, 4, 16), _q5),
    "Q5_1": BlockType("q5_1", (4, 4, 16), _q5),
    "Q2_K": BlockType("q2_k", (16, 64, 4), _q2_k),
    "Q3_K": BlockType("q3_k", (32, 64, 12, 2), _q3_k),
    "Q4_K": BlockType("q4_k", (4, 12, 128), _q4_k),
    "Q5_K": BlockType("q5_k", (4, 12, 32, 128), _q5_k),
    "Q6_K": BlockType("q6_k", (128, 64, 16, 2), _q6_k),
    "IQ4_NL": BlockType("iq4_nl", (2, 16), _q4),
    "IQ4_XS": BlockType("iq4_xs", (2, 2, 4, 128), _iq4_xs),
}
_BY_FORMAT = {kind.format: kind for kind in BLOCK_TYPES.values()}
