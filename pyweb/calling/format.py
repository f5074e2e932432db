"""What pyweb must know of the way that a family of models writes its calls."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from pyweb.calling.tools import Tool
from pyweb.grammar import Rule

Call = tuple[str, dict[str, Any]]
"""A tool's name and its arguments."""


class CallFormat(ABC):
    """`guided` says that a text was held to `rule`, so that its spelling needs no allowances."""

    tags: tuple[str, ...]
    """Its marks, which a vocabulary may have as special tokens. The first opens a call."""
    bare_start: bytes = b""
    """The first byte of a call without that tag, if a whole answer may be one."""
    parallel: bool = True
    """Whether the template takes a message with several calls."""
    last_character: str = ">"
    """Of every call."""
    example: str
    """A call of `probe` with `{"key": "value"}`, without white space."""

    @abstractmethod
    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        """How a call may begin, without white space. Only those that begin with a tag may follow text."""

    @abstractmethod
    def length(self, text: str, constrained: bool) -> int | None:
        """Of the call that `text` opens with, well formed or not. None if it has not closed."""

    @abstractmethod
    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> Call | None:
        """None if it is malformed."""

    @abstractmethod
    def rule(self, tool: Tool) -> Rule:
        """One call, whose arguments fit the tool's schema."""


def squeezed(text: str) -> str:
    return "".join(text.split())


def read_json(text: str) -> Any:
    """Raises ValueError. A line break in a string is let through, as it can mean only itself."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"JSON has no {value}")
        return value

    try:
        value = json.loads(text, strict=False, parse_float=finite, parse_constant=finite)
        json.dumps(value, ensure_ascii=False).encode()  # half of a surrogate pair could not go into the next prompt
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value
