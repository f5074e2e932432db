"""Checks for the JSON of model files, which may come from anyone."""

import json
import re
from typing import Any

from pyweb.errors import LoadError

_PATH_PART = re.compile(r"[\w+-][\w.+-]*", re.ASCII)


def json_object(data: bytes, where: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise damaged(where, "it is not valid JSON") from error
    if not isinstance(value, dict):
        raise damaged(where, "it is not a JSON object")
    return value


def damaged(where: str, problem: str) -> LoadError:
    return LoadError(f"{where} is damaged: {problem}. Download or convert the model again.")


def is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 53


def is_shape(value: object) -> bool:
    return isinstance(value, list) and len(value) <= 8 and all(map(is_count, value))


def is_inner_path(name: object) -> bool:
    """Whether a name stays inside its folder, as a path on any system and as part of a URL."""
    return isinstance(name, str) and all(_PATH_PART.fullmatch(part) for part in name.split("/"))
