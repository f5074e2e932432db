"""Checks for the text and JSON of model files, which may come from anyone. docs/packs.md states the limits.

Throughout this package, a `where` argument names the file in error messages.
"""

import json
import re
from typing import Any

from pyweb.errors import BadArgument, LoadError
from pyweb.host.protocols import Blob
from pyweb.host.text_io import decode_text

MAX_BYTES = 16 << 20
_BYTES_PER_VALUE = 16
"""Dividing a JSON file's size limit by this gives its limit on values, each of which takes 100 bytes once parsed."""
_PATH_PART = re.compile(r"[\w+-][\w.+-]*", re.ASCII)


def read_limited(file: Blob, where: str, max_bytes: int = MAX_BYTES) -> bytes:
    check_size(file.size, where, max_bytes)
    return file.read()


def check_size(size: int, where: str, max_bytes: int = MAX_BYTES) -> None:
    if size > max_bytes:
        raise damaged(where, f"it has {size:,} bytes, and pyweb reads at most {max_bytes >> 20} MiB of it")


def plain_text(data: bytes, where: str) -> str:
    """Decodes a model's text file as `decode_text` does, but fails with a `LoadError`."""
    try:
        return decode_text(data, where)
    except BadArgument as error:
        raise LoadError(str(error)) from None


def json_value(data: bytes | str, where: str, max_bytes: int = MAX_BYTES, **options: Any) -> Any:
    """Parses JSON within the limits. `options` go to `json.loads`."""
    text = data if isinstance(data, str) else plain_text(data, where)
    if sum(map(text.count, ",[{")) > (max_items := max_bytes // _BYTES_PER_VALUE):
        raise damaged(where, f"it has over {max_items:,} values")
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        check_not_pointer(text[:32].encode(), where)
        raise damaged(where, f"it is not valid JSON at line {error.lineno}, column {error.colno}") from error
    except (ValueError, RecursionError) as error:
        raise damaged(where, "its JSON is nested too deeply, or has too long a number") from error


def json_object(data: bytes | str, where: str, max_bytes: int = MAX_BYTES, **options: Any) -> dict[str, Any]:
    if not isinstance(value := json_value(data, where, max_bytes, **options), dict):
        raise damaged(where, "it is not a JSON object")
    return value


def check_not_pointer(beginning: bytes, where: str) -> None:
    """A clone that was made without Git LFS has a few lines of text in place of each large file."""
    if beginning.startswith(b"version https://git-lfs"):
        raise LoadError(f"{where} is only a pointer to the real file; fetch that with `git lfs pull`")


def damaged(where: str, problem: str) -> LoadError:
    return LoadError(f"{where} is damaged: {problem}; download or convert the model again")


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 53


def is_positive(value: Any) -> bool:
    """Whether a JSON value is a positive number within the range of an f32."""
    return type(value) in (int, float) and 1e-37 < value < 1e38


def is_shape(value: object) -> bool:
    return isinstance(value, list) and len(value) <= 8 and all(map(is_count, value))


def is_inner_path(name: object) -> bool:
    """Whether a name stays inside its folder, as a path on any system and as part of a URL."""
    return isinstance(name, str) and all(_PATH_PART.fullmatch(part) for part in name.split("/"))
