"""Reads a GGUF file's header (metadata and tensor list), and checks every size in it.

The `gguf` library's reader makes two NumPy arrays for each token, which takes seconds, and needs the whole file.
"""

import math
import struct
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

from pyweb.errors import LoadError, Unsupported
from pyweb.host.text_io import is_web_page
from pyweb.weights.formats import FORMATS
from pyweb.weights.gguf.blocks import BLOCK_TYPES, BlockType, stored_bytes
from pyweb.weights.parsing import check_not_pointer, damaged
from pyweb.weights.repository import GGUF_MAGIC

T = TypeVar("T")

_VERSIONS = (2, 3)
_QUANTIZATION_VERSION = 2
_USUAL_ALIGNMENT = 32
# Each limit is several times what the largest real models need.
MAX_BYTES = 64 << 20
_MAX_ENTRIES = 1 << 15
MAX_ITEMS = 1 << 21
_MAX_AXES = 4
_LENGTH = struct.Struct("<Q")
_NUMBERS: Mapping[int, str] = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
"""`struct`'s code for each type of setting that is a number."""
_STRING, _ARRAY = 8, 9
_TYPE_NAMES = {0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1", 10: "Q2_K"}
_TYPE_NAMES |= {11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K", 16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS"}
_TYPE_NAMES |= {19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 30: "BF16"}
_TYPE_NAMES |= {34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0"}


@dataclass(frozen=True)
class Array:
    code: str | None
    """The items' `struct` code, or None for strings, each of which is preceded by its length."""
    count: int
    data: bytes


class Metadata:
    """A GGUF file's key-value pairs. Each getter checks the type, and raises for a missing key with no default."""

    def __init__(self, values: Mapping[str, object], where: str, prefix: str = "") -> None:
        self._values, self.where, self._prefix = values, where, prefix

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._values

    def under(self, name: str) -> "Metadata":
        return Metadata(self._values, self.where, f"{self._prefix}{name}.")

    def is_list(self, key: str) -> bool:
        return isinstance(self._values.get(self._prefix + key), Array)

    def whole(self, key: str, default: int | None = None) -> int:
        return self._get(key, int, default, "a whole number")

    def size(self, key: str, default: int | None = None, most: int = 1 << 24) -> int:
        if not 0 < (value := self.whole(key, default)) <= most:
            raise self.wrong(key, f"from 1 to {most:,}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        if not 0 <= (value := self._get(key, float, default, "a floating-point number")) < math.inf:
            raise self.wrong(key, "finite and at least zero")
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self._get(key, bool, default, "true or false")

    def text(self, key: str, default: str | None = None) -> str:
        return self._decode(key, self._get(key, bytes, None if default is None else default.encode(), "text"))

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        if (value := self.text(key, default)) not in supported:
            raise self.unsupported(key, value, ", ".join(supported))
        return value

    def texts(self, key: str) -> list[str]:
        array = self._get(key, Array, None, "a list")
        if array.code is not None:
            raise self.wrong(key, "a list of strings")
        texts, end = [], 0
        for _ in range(array.count):
            start = end + 8
            end = start + int.from_bytes(array.data[end:start], "little")
            texts.append(self._decode(key, array.data[start:end]))
        return texts

    def numbers(self, key: str, count: int) -> tuple[float, ...]:
        array = self._get(key, Array, None, "a list")
        if array.code is None or array.count != count:
            raise self.wrong(key, f"a list of {count:,} numbers")
        return struct.unpack(f"<{count}{array.code}", array.data)

    def length(self, key: str) -> int:
        return self._get(key, Array, None, "a list").count

    def wrong(self, key: str, wanted: str) -> LoadError:
        return damaged(self.where, f"its {self._prefix}{key} is not {wanted}")

    def unsupported(self, key: str, value: object, supported: object) -> Unsupported:
        return Unsupported(f"{self.where} has the {self._prefix}{key} {value!r:.60}; pyweb supports {supported}")

    def _get(self, key: str, kind: type[T], default: T | None, wanted: str) -> T:
        value = self._values.get(self._prefix + key, default)
        if value is None:
            raise damaged(self.where, f"it has no {self._prefix}{key}")
        if type(value) is not kind:
            raise self.wrong(key, wanted)
        return value

    def _decode(self, key: str, data: bytes) -> str:
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise self.wrong(key, "valid UTF-8") from None


@dataclass(frozen=True)
class TensorInfo:
    shape: tuple[int, ...]
    """The shape in NumPy's order, which is the reverse of the file's."""
    kind: BlockType
    start: int

    @property
    def size(self) -> int:
        return stored_bytes(self.kind, math.prod(self.shape))


@dataclass(frozen=True)
class Header:
    metadata: Metadata
    tensors: dict[str, TensorInfo]


def read_header(chunks: Iterator[bytes], size: int, where: str) -> Header:
    """Parses the header of a file of `size` bytes, and takes no more of its `chunks` than that needs."""
    reader = _Reader(chunks, size, where)
    beginning = reader.peek(min(size, 32))
    check_not_pointer(beginning, where)
    if not beginning.startswith(GGUF_MAGIC):
        what = "a web page, not a GGUF file" if is_web_page(beginning) else "not a GGUF file"
        raise LoadError(f"{where} is {what}; download the model again")
    reader.take(len(GGUF_MAGIC))
    if (version := reader.number("I")) not in _VERSIONS:
        found = f"has GGUF version {version}" if version & 0xFFFF else "is big-endian"
        raise Unsupported(f"{where} {found}; pyweb reads little-endian files of versions 2 and 3")
    tensor_count, key_count = reader.count(_MAX_ENTRIES, "tensors"), reader.count(_MAX_ENTRIES, "settings")
    values = {reader.name(): reader.value() for _ in range(key_count)}
    infos = {reader.name(): reader.tensor_info() for _ in range(tensor_count)}
    if (len(values), len(infos)) != (key_count, tensor_count):
        raise damaged(where, "two of its settings or tensors have the same name")

    metadata = Metadata(values, where)
    alignment = metadata.size("general.alignment", _USUAL_ALIGNMENT)
    if alignment % 8:
        raise metadata.wrong("general.alignment", "a multiple of 8")
    if (layout := metadata.whole("general.quantization_version", _QUANTIZATION_VERSION)) != _QUANTIZATION_VERSION:
        raise metadata.unsupported("general.quantization_version", layout, f"only {_QUANTIZATION_VERSION}")
    weights_start = reader.position + -reader.position % alignment
    tensors = {}
    for name, (shape, code, offset) in infos.items():
        if (type_name := _TYPE_NAMES.get(code, f"type {code}")) not in BLOCK_TYPES:
            cause = f"{where} stores {name!r:.60} as {type_name}"
            raise Unsupported(f"{cause}; pyweb reads {', '.join(BLOCK_TYPES)}, so use a file such as Q4_K_M")
        kind = BLOCK_TYPES[type_name]
        if not shape or not all(shape) or shape[-1] % FORMATS[kind.format].block or offset % alignment:
            raise damaged(where, f"tensor {name!r:.60} has an impossible shape or offset")
        tensors[name] = TensorInfo(shape, kind, weights_start + offset)
    # Tensors that shared their bytes would let a small file fill the disk.
    spans = sorted((entry.start, entry.start + entry.size) for entry in tensors.values())
    if spans and (end := max(stop for _, stop in spans)) > size:
        raise damaged(where, f"it has {size:,} bytes, and its tensors need {end:,}")
    if any(stop > start for (_, stop), (start, _) in pairwise(spans)):
        raise damaged(where, "two of its tensors overlap")
    return Header(metadata, tensors)


class _Reader:
    def __init__(self, chunks: Iterator[bytes], size: int, where: str) -> None:
        self._chunks, self._size, self._where = chunks, size, where
        self._data = bytearray()
        self._items_left = MAX_ITEMS
        self.position = 0

    def peek(self, count: int) -> bytes:
        self._reach(self.position + count)
        return bytes(self._data[self.position : self.position + count])

    def take(self, count: int) -> bytes:
        data = self.peek(count)
        self.position += count
        return data

    def number(self, code: str) -> int:
        number: int = struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]
        return number

    def count(self, most: int, what: str) -> int:
        if (count := self.number("Q")) > most:
            raise damaged(self._where, f"it claims to have {count:,} {what}")
        return count

    def name(self) -> str:
        return self.take(self.count(0xFFFF, "bytes in one name")).decode(errors="replace")

    def tensor_info(self) -> tuple[tuple[int, ...], int, int]:
        """A tensor's shape, type and offset."""
        if (axes := self.number("I")) > _MAX_AXES:
            raise damaged(self._where, f"it claims to have a tensor with {axes:,} axes")
        return tuple(reversed([self.number("Q") for _ in range(axes)])), self.number("I"), self.number("Q")

    def value(self) -> object:
        """Reads one metadata value. Strings and arrays stay undecoded until `Metadata` is asked for them."""
        kind = self.number("I")
        if kind == _STRING:
            return self.take(self.number("Q"))
        if kind != _ARRAY:
            return self.number(self._code(kind))
        kind, count = self.number("I"), self.count(self._items_left, "items in one list")
        self._items_left -= count
        if kind == _ARRAY:
            raise Unsupported(f"{self._where} has a list of lists; like llama.cpp, pyweb reads only flat ones")
        if kind == _STRING:
            return Array(None, count, self._strings(count))
        return Array(self._code(kind), count, self.take(count * struct.calcsize(self._code(kind))))

    def _strings(self, count: int) -> bytes:
        data, end = self._data, self.position
        for _ in range(count):
            if end + _LENGTH.size > len(data):
                self._reach(end + _LENGTH.size)
            end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        return self.take(end - self.position)

    def _code(self, kind: int) -> str:
        if kind not in _NUMBERS:
            raise damaged(self._where, f"one of its settings has the type {kind}, which is not valid there")
        return _NUMBERS[kind]

    def _reach(self, end: int) -> None:
        if end > self._size:
            raise damaged(self._where, f"its header runs past its end, at {self._size:,} bytes")
        if end > MAX_BYTES:
            raise damaged(self._where, f"its header is over {MAX_BYTES >> 20} MiB")
        while len(self._data) < end:
            if not (chunk := next(self._chunks, b"")):
                raise damaged(self._where, "it ends inside its header")
            self._data += chunk
