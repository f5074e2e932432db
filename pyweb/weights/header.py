"""Reads a safetensors header. The library itself neither runs in Pyodide nor gives NumPy bf16 or byte ranges."""

import math
from dataclasses import dataclass

from pyweb.host.protocols import Blob
from pyweb.weights.parsing import damaged, is_count, is_shape, json_object

LARGEST_HEADER = 16 << 20
ITEM_BYTES = {"U8": 1, "F16": 2, "BF16": 2, "F32": 4}
"""The types that pyweb reads. A file may hold others, as long as nobody asks for them."""


@dataclass(frozen=True)
class Entry:
    dtype: str
    shape: tuple[int, ...]
    start: int
    """From the beginning of the file, like `stop`."""
    stop: int


def read_header(file: Blob, where: str) -> dict[str, Entry]:
    """A file's tensors, checked to cover its data exactly."""
    length = int.from_bytes(file.slice(0, min(8, file.size)).read(), "little")
    if length > min(LARGEST_HEADER, file.size - 8):
        raise damaged(where, "it does not begin with a safetensors header")
    position = 8 + length
    header = json_object(file.slice(8, position).read(), where)
    header.pop("__metadata__", None)
    entries = {name: _entry(name, fields, position, where) for name, fields in header.items()}
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].stop)):
        if entry.start != position:
            raise damaged(where, f"tensor {name!r} does not begin where the one before it ends")
        position = entry.stop
    if position != file.size:
        raise damaged(where, f"it has {file.size:,} bytes, but its header describes {position:,}")
    return entries


def _entry(name: str, fields: object, data_start: int, where: str) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, stop]} if (
            is_shape(shape) and is_count(start) and is_count(stop) and start <= stop
        ):
            if dtype in ITEM_BYTES and stop - start != math.prod(shape) * ITEM_BYTES[dtype]:
                raise damaged(where, f"the size of tensor {name!r} does not fit its shape")
            return Entry(dtype, tuple(shape), data_start + start, data_start + stop)
    raise damaged(where, f"tensor {name!r} lacks a valid type, shape or offsets")
