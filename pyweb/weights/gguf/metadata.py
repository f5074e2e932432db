"""A GGUF file's settings, each checked as it is asked for."""

import math
import struct
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

from pyweb.errors import LoadError, Unsupported
from pyweb.weights.parsing import damaged

T = TypeVar("T")


@dataclass(frozen=True)
class Array:
    code: str | None
    """`struct`'s, or None for strings, each of which follows its length."""
    count: int
    data: bytes


class Metadata:
    """A setting that is missing and has no default is an error."""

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
        return Unsupported(f"{self.where} has the {self._prefix}{key} {value!r:.60}; pyweb supports {supported}.")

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
