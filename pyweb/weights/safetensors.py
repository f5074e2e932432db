"""Reads a safetensors header. The library itself neither runs in Pyodide nor gives NumPy bf16 or byte ranges."""

import math
from dataclasses import dataclass
from functools import partial

from pyweb.host.protocols import Blob
from pyweb.weights.parsing import check_not_pointer, check_size, damaged, is_count, is_shape, json_object

ITEM_BYTES = {"U8": 1, "F16": 2, "BF16": 2, "F32": 4}
"""The size of each type that pyweb reads. A file may hold tensors of other types, if the model needs none of them."""


@dataclass(frozen=True)
class HeaderEntry:
    dtype: str
    shape: tuple[int, ...]
    start: int
    """`start` and `stop` count from the beginning of the file, not from the end of the header."""
    stop: int


def read_header(file: Blob, where: str, size: int | None = None) -> dict[str, HeaderEntry]:
    """Lists a file's tensors, and checks that they cover its data with no gap or overlap.

    Given the whole file's `size`, `file` may be only its beginning.
    """
    size = file.size if size is None else size
    position = 8 + int.from_bytes(file.slice(0, min(8, file.size)).read(), "little")
    if position > size:
        check_not_pointer(file.slice(0, min(32, file.size)).read(), where)
        raise damaged(where, "it does not begin with a safetensors header")
    part = f"the header of {where}"
    check_size(position - 8, part)
    try:
        text = file.slice(8, position).read().decode()
    except UnicodeDecodeError:
        raise damaged(part, "it is not UTF-8") from None
    header = json_object(text, part, object_pairs_hook=partial(_unique, part))
    header.pop("__metadata__", None)
    entries = {name: _entry(name, fields, position, where) for name, fields in header.items()}
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].stop)):
        if entry.start != position:
            raise damaged(where, f"tensor {name!r} does not begin where the one before it ends")
        position = entry.stop
    if position != size:
        raise damaged(where, f"it has {size:,} bytes, but its header describes {position:,}")
    return entries


def _unique(where: str, pairs: list[tuple[str, object]]) -> dict[str, object]:
    if len(fields := dict(pairs)) < len(pairs):
        raise damaged(where, "it has one name twice")
    return fields


def _entry(name: str, fields: object, data_start: int, where: str) -> HeaderEntry:
    match fields:
        case {"dtype": str(dtype), "shape": shape, "data_offsets": [start, stop]} if (
            is_shape(shape) and is_count(start) and is_count(stop) and start <= stop
        ):
            if dtype in ITEM_BYTES and stop - start != math.prod(shape) * ITEM_BYTES[dtype]:
                raise damaged(where, f"the size of tensor {name!r} does not fit its shape")
            return HeaderEntry(dtype, tuple(shape), data_start + start, data_start + stop)
    raise damaged(where, f"tensor {name!r} lacks a valid type, shape or offsets")
