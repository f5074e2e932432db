"""Quantizes a matrix. Rows are independent, so any slice of them can be encoded alone.

q4tp has 4-bit weights. Each row has a ladder of 32 scales, `2 ** (lo + code * step)`, and each group picks a code.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import BadArgument
from pyweb.weights.formats import F32, GROUP, Floats, Format, Planes

_F16_MAX = 65_504.0
TOP_CODE = 31
LADDER_OCTAVES = 6.0
"""The widest range of a ladder. Without a limit, one group of near zeros would coarsen the whole row's scales."""
SHRINKS = (0.0, -0.07, -0.14)
"""The scales to try for a group, as log2 offsets from the one that clips nothing. Clipping can lower the error."""

_Arrays = Mapping[str, NDArray[Any]]


def encode(format: Format, weights: Floats) -> Planes:
    """Encodes `[rows, cols]` weights as f32, f16, q8 or q4tp."""
    check_weights(format, weights)
    return _as_planes(_ENCODERS[format.name](weights), len(weights))


def check_weights(format: Format, weights: Floats) -> None:
    largest = np.abs(weights).max()
    if not np.isfinite(largest):
        raise BadArgument("some weights are not finite")
    if largest > _F16_MAX and format is not F32:
        raise BadArgument(f"a weight of magnitude {largest:g} is beyond half precision's {_F16_MAX:g}")


def _as_planes(arrays: _Arrays, rows: int) -> Planes:
    return {name: np.ascontiguousarray(plane).reshape(rows, -1).view(np.uint8) for name, plane in arrays.items()}


def grouped(weights: Floats) -> Floats:
    """Reshapes to `[GROUP, rows, groups]`, since NumPy reduces much faster over a leading axis than a short last."""
    rows, cols = weights.shape
    if cols % GROUP:
        raise BadArgument(f"a width of {cols} is no multiple of {GROUP}; store it as f16 or f32")
    return np.ascontiguousarray(weights.reshape(rows, -1, GROUP).transpose(2, 0, 1))


def _encode_q8(weights: Floats) -> _Arrays:
    groups = grouped(weights)
    scales = np.abs(groups).max(axis=0) / np.float32(127)
    # To match GGUF's Q8_0 exactly, multiply by the reciprocal of the unrounded scale and round halves away from zero.
    groups = groups * np.reciprocal(scales, out=np.zeros_like(scales), where=scales >= np.finfo(np.float32).tiny)
    values = (groups + np.copysign(np.nextafter(np.float32(0.5), np.float32(0)), groups)).astype(np.int8)
    return {"values": values.transpose(1, 2, 0), "scales": scales.astype(np.float16)}


@dataclass(frozen=True)
class Scales:
    """The q4tp scales of some rows: one ladder per row, and one code per group."""

    ladder: NDArray[np.float16]
    codes: Floats

    @classmethod
    def search(cls, groups: Floats, shrinks: Sequence[float], importance: Floats | None = None) -> "Scales":
        """Finds the scales with the least squared error for `grouped` weights. `importance` weights each column."""
        unclipped = np.maximum(groups.max(axis=0) / 7, groups.min(axis=0) / -8)
        octaves = np.log2(np.maximum(unclipped, np.float32(2.0**-100)))  # [rows, groups]
        ladder = _ladder(octaves, min(shrinks))
        # The search uses the ladder as rounded to f16, since that is what the decoder will see.
        low, step = np.hsplit(ladder.astype(np.float32), 2)

        def squared_error(codes: Floats) -> Floats:
            steps = groups / np.exp2(low + codes * step)
            steps -= nearest_levels(steps)
            weighted = steps if importance is None else steps * importance
            error: Floats = np.einsum("krg,krg->rg", steps, weighted) * np.exp2(2 * codes * step)
            return error

        candidates = np.stack([np.rint((octaves + shrink - low) / step).clip(0, TOP_CODE) for shrink in shrinks])
        return cls(ladder, np.choose(np.argmin([squared_error(codes) for codes in candidates], axis=0), candidates))

    @property
    def values(self) -> Floats:
        """Each group's scale, as `[rows, groups]`."""
        low, step = np.hsplit(self.ladder.astype(np.float32), 2)
        values: Floats = np.exp2(low + self.codes * step)
        return values

    def planes(self, levels: NDArray[Any]) -> Planes:
        """Packs these scales and the quantized `levels` (-8 to 7, in `grouped` order) into q4tp's planes."""
        nibbles, rows = (levels + 8).astype(np.uint8), len(self.codes)
        bits = np.unpackbits(self.codes.astype(np.uint8)[..., None], axis=2, count=5, bitorder="little")
        arrays = {
            "nibbles": (nibbles[0::2] | nibbles[1::2] << 4).transpose(1, 2, 0),
            "ladder": self.ladder,
            "codes": np.packbits(bits.reshape(rows, -1), axis=1, bitorder="little"),
        }
        return _as_planes(arrays, rows)


def _encode_q4tp(weights: Floats) -> Planes:
    groups = grouped(weights)
    scales = Scales.search(groups, SHRINKS)
    return scales.planes(nearest_levels(groups / scales.values))


def _ladder(octaves: Floats, shrink: float) -> NDArray[np.float16]:
    """Each row's `lo` and `step`, to cover the scales that its groups will try."""
    high = octaves.max(axis=1)
    low = np.maximum(octaves.min(axis=1) + shrink, high - LADDER_OCTAVES).astype(np.float16)
    return np.stack([low, (high - low) / TOP_CODE], axis=1).astype(np.float16)


def nearest_levels(steps: NDArray[Any]) -> Floats:
    levels: Floats = np.rint(steps)
    return levels.clip(-8, 7, out=levels)


_ENCODERS: dict[str, Callable[[Floats], _Arrays]] = {
    "f32": lambda weights: {"values": weights.astype(np.float32)},
    "f16": lambda weights: {"values": weights.astype(np.float16)},
    "q8": _encode_q8,
    "q4tp": _encode_q4tp,
}
