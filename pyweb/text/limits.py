"""Limits on the size of a request, which are checked before anything copies, renders or tokenizes it."""

from collections.abc import Mapping
from typing import Any

from pyweb.errors import BadArgument, ContextOverflow

MAX_TEXT_BYTES = 4 << 20  # about a million tokens; a tokenizer may need hundreds of times as much memory
MAX_MESSAGES = 10_000
MAX_TOOLS = 1_000
MAX_STOPS = 1_000
MAX_STOP_CHARACTERS = 1_000
_MAX_LEVELS = 128


def check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise BadArgument(f"there are {count:,} {what}, and the limit is {most:,}; give fewer")


def check_text_size(size: int, what: str) -> None:
    if size > MAX_TEXT_BYTES:
        raise ContextOverflow(f"there is over {MAX_TEXT_BYTES >> 20} MiB of {what}; give less at a time")


def check_nested_size(value: object, what: str) -> None:
    if (size := nested_size(value, MAX_TEXT_BYTES, _MAX_LEVELS)) is None:
        raise BadArgument(f"the {what} are nested over {_MAX_LEVELS} levels deep, or contain themselves; flatten them")
    check_text_size(size, what)


def nested_size(value: object, max_size: int, max_levels: int) -> int | None:
    """The characters and items in `value`, counted until they pass `max_size`. None if it is nested too deeply.

    A part counts each time that it occurs, since a small list that holds another many times can be vast as JSON.
    """
    level, size = [value], 0
    for _ in range(max_levels + 1):
        inner: list[object] = []
        for each in level:
            if isinstance(each, str | Mapping | list | tuple):
                if (size := size + len(each)) > max_size:
                    return size
                if not isinstance(each, str):
                    inner += [*each, *each.values()] if isinstance(each, Mapping) else each
        if not (level := inner):
            return size
    return None


def mapping_as_dict(value: object) -> dict[Any, Any]:
    """The `default` for `json.dumps` that lets any mapping stand for an object, and refuses every other type."""
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)
