"""An exposed function's parameters, as the fields of a form and as validation of the JSON that a page sends."""

import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Union

from pyweb.errors import BadArgument
from pyweb.text.tools.hints import enum_value, parameter_hint, split_hint

_Kind = Literal["text", "integer", "number", "boolean", "choice", "lines", "json"]

_KINDS: dict[object, _Kind] = {str: "text", int: "integer", float: "number", bool: "boolean"}
_WANTED = {
    "text": "a string",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "lines": "a list of strings",
}


@dataclass(frozen=True)
class _Parameter:
    name: str
    kind: _Kind
    default: object
    nullable: bool
    choices: Sequence[object]  # a `Literal`'s values or an `Enum`'s members

    def describe(self) -> dict[str, object]:
        fields: dict[str, object] = {"name": self.name, "kind": self.kind, "nullable": self.nullable}
        fields["required"] = self.default is inspect.Parameter.empty
        default = enum_value(self.default)
        if isinstance(default, str | int) or (isinstance(default, float) and math.isfinite(default)):
            fields["default"] = default
        return fields | ({"choices": [enum_value(choice) for choice in self.choices]} if self.choices else {})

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
            if enum_value(choice) == value:
                return choice
        wanted = _WANTED.get(self.kind) or "one of " + ", ".join(repr(enum_value(choice)) for choice in self.choices)
        raise BadArgument(f"{self.name} must be {wanted}, not {value!r:.60}")


class Signature:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._declared = inspect.signature(function).parameters.values()
        self.parameters = {
            each.name: _parameter(function, each)
            for each in self._declared
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        }

    def bind(self, given: Mapping[str, object]) -> tuple[list[object], dict[str, object]]:
        """Converts the values that a page sends, all by name, to a call's positional and keyword arguments."""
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
        args = [values.pop(each.name, each.default) for each in self._declared if each.kind is each.POSITIONAL_ONLY]
        return args, values


def _parameter(function: Callable[..., Any], declared: inspect.Parameter) -> _Parameter:
    if declared.annotation is not declared.empty:
        hint = parameter_hint(function, declared, include_extras=False)
    else:
        hint = str if declared.default is declared.empty or declared.default is None else type(declared.default)
    origin, parts = split_hint(hint)
    options = parts if origin is Union else (hint,)
    others = [option for option in options if option is not type(None)]
    nullable = declared.default is None or len(others) < len(options)
    kind, choices = _kind(others[0] if len(others) == 1 else object)
    return _Parameter(declared.name, kind, declared.default, nullable, choices)


def _kind(hint: object) -> tuple[_Kind, Sequence[object]]:
    origin, parts = split_hint(hint)
    if origin is Literal:
        return "choice", parts
    if origin in (list, Sequence, Iterable) and parts == (str,):
        return "lines", ()
    return _KINDS.get(hint, "json"), ()
