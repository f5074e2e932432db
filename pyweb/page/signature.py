"""A function's parameters: as fields for a form, and as a check on the JSON that a page sends."""

import enum
import inspect
import math
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pyweb.errors import BadArgument

Kind = Literal["text", "integer", "number", "boolean", "choice", "lines", "json"]

_KINDS: dict[object, Kind] = {str: "text", int: "integer", float: "number", bool: "boolean"}
_WANTED = {
    "text": "a string",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "lines": "a list of strings",
}


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    default: object
    nullable: bool
    choices: Sequence[object] = field(default=())
    """A `Literal`'s values or an `Enum`'s members."""

    def describe(self) -> dict[str, object]:
        fields: dict[str, object] = {"name": self.name, "kind": self.kind, "nullable": self.nullable}
        fields["required"] = self.default is inspect.Parameter.empty
        default = _plain(self.default)
        if isinstance(default, str | int) or (isinstance(default, float) and math.isfinite(default)):
            fields["default"] = default
        return fields | ({"choices": [_plain(choice) for choice in self.choices]} if self.choices else {})

    def convert(self, value: object) -> object:
        match self.kind, value:
            case _, None if self.nullable:
                return None
            case ("json", _) | ("text", str()) | ("boolean", bool()):
                return value
            case "integer", int() if not isinstance(value, bool):
                return value
            case "number", int() | float() if not isinstance(value, bool):
                return float(value)
            case "lines", list(items) if all(isinstance(item, str) for item in items):
                return items
        for choice in self.choices:
            if _plain(choice) == value:
                return choice
        wanted = _WANTED.get(self.kind) or "one of " + ", ".join(repr(_plain(choice)) for choice in self.choices)
        raise BadArgument(f"{self.name} must be {wanted}, not {value!r:.60}")


class Signature:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._declared = inspect.signature(function).parameters.values()
        scope = inspect.unwrap(function).__globals__
        self.parameters = {
            each.name: _parameter(each, scope)
            for each in self._declared
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }

    def bind(self, given: Mapping[str, object]) -> tuple[list[object], dict[str, object]]:
        """The positional and keyword arguments of a call. A page names them all."""
        unknown = [name for name in given if name not in self.parameters]
        if unknown and not any(each.kind is each.VAR_KEYWORD for each in self._declared):
            takes = ", ".join(self.parameters) or "none"
            raise BadArgument(f"{self._name} has no parameter {unknown[0]!r:.60}; it takes {takes}")
        values = dict(given)
        for name, parameter in self.parameters.items():
            if name in given:
                values[name] = parameter.convert(given[name])
            elif parameter.default is inspect.Parameter.empty:
                raise BadArgument(f"{self._name} needs {name}; give it a value")
        return [
            values.pop(each.name, each.default) for each in self._declared if each.kind is each.POSITIONAL_ONLY
        ], values


def _parameter(declared: inspect.Parameter, scope: dict[str, Any]) -> Parameter:
    hint = _hint(declared, scope)
    options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
    others = [option for option in options if option is not types.NoneType]
    nullable = declared.default is None or len(others) < len(options)
    kind, choices = _kind(others[0] if len(others) == 1 else object)
    return Parameter(declared.name, kind, declared.default, nullable, choices)


def _hint(declared: inspect.Parameter, scope: dict[str, Any]) -> object:
    if declared.annotation is declared.empty:
        return str if declared.default is declared.empty or declared.default is None else type(declared.default)
    # One at a time, since the return annotation may name what only a type checker imports.
    holder = types.SimpleNamespace(__annotations__={declared.name: declared.annotation})
    return typing.get_type_hints(holder, scope)[declared.name]


def _kind(hint: object) -> tuple[Kind, Sequence[object]]:
    if typing.get_origin(hint) is Literal:
        return "choice", typing.get_args(hint)
    if isinstance(hint, enum.EnumType):
        return "choice", list(hint)
    if typing.get_origin(hint) in (list, Sequence, Iterable) and typing.get_args(hint) == (str,):
        return "lines", ()
    return _KINDS.get(hint, "json"), ()


def _plain(value: object) -> object:
    return value.value if isinstance(value, enum.Enum) else value
