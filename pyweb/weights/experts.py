"""Finds experts' weights in a checkpoint.

A pack has three matrices for a layer's experts, `experts.gate_proj.weight` and its like for `up` and `down`, in which
the experts lie one under another. A checkpoint has a matrix for each expert, or 3-D tensors with gate and up fused.
"""

import re
from collections.abc import Collection
from itertools import count, takewhile

from pyweb.weights.safetensors import HeaderEntry

_STACKED = re.compile(r"(.+)\.experts\.(gate|up|down)_proj\.weight")
_FUSED = ("experts.gate_up_proj", "input_linear.weight")
_WHOLE = {"gate": _FUSED, "up": _FUSED, "down": ("experts.down_proj", "output_linear.weight")}


def expert_tensors(name: str, stored: Collection[str]) -> list[str]:
    """The checkpoint's tensors that make up the experts' matrix `name`. For any other name there are none."""
    if not (match := _STACKED.fullmatch(name)):
        return []
    module, side = match.groups()
    whole = [f"{module}.{each}" for each in _WHOLE[side] if f"{module}.{each}" in stored]
    separate = (f"{module}.experts.{expert}.{side}_proj.weight" for expert in count())
    return whole[:1] or list(takewhile(stored.__contains__, separate))


def expert_matrices(name: str, entry: HeaderEntry) -> list[HeaderEntry]:
    """The parts of a checkpoint's tensor that belong in the matrix `name`: of a 3-D one, a part for each expert."""
    match = _STACKED.fullmatch(name)
    if not match or len(entry.shape) != 3 or entry.start == entry.stop:
        return [entry]
    (experts, rows, cols), sides = entry.shape, 1 if match[2] == "down" else 2
    if rows % sides:
        return [entry]
    size = (entry.stop - entry.start) // experts // sides
    starts = range(entry.start + size * (match[2] == "up"), entry.stop, size * sides)
    return [HeaderEntry(entry.dtype, (rows // sides, cols), start, start + size) for start in starts]
