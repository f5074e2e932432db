"""An exposed function's parameters, as the fields of a form and as validation of the values that a page sends."""

import inspect
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union

from pyweb.errors import BadArgument
from pyweb.page.api import File
from pyweb.page.display import as_json, label, plain
from pyweb.text.tools.hints import enum_value, parameter_hint, split_hint

_Kind = Literal["text", "integer", "number", "boolean", "choice", "lines", "file", "files", "json"]

_KINDS: dict[object, _Kind] = {
    str: "text",
    int: "integer",
    float: "number",
    bool: "boolean",
    File: "file",
    bytes: "file",
}
_LIST_KINDS: dict[object, _Kind] = {str: "lines", File: "files", bytes: "files"}
_LONGEST_DEFAULT = 100_000  # characters that a field shows
_WANTED = {
    "text": "a string",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "lines": "a list of strings",
    "file": "a file",
    "files": "a list of files",
}


@dataclass(frozen=True)
class _Parameter:
    name: str
    kind: _Kind
    default: object
    nullable: bool
    typed: bool
    hint: object  # without its None, and for a list that of its items
    audio: bool  # whether it is annotated as "audio", so that its field offers the microphone

    @property
    def choices(self) -> Sequence[object]:
        """A `Literal`'s values or an `Enum`'s members."""
        return split_hint(self.hint)[1] if self.kind == "choice" else ()

    def describe(self) -> dict[str, object]:
        fields: dict[str, object] = {"name": self.name, "kind": self.kind, "nullable": self.nullable}
        fields["required"] = self.default is inspect.Parameter.empty
        if self.audio:
            fields["audio"] = True
        default = label(self.default)
        if isinstance(default, str | int) or (isinstance(default, float) and math.isfinite(default)):
            fields["default"] = default
        if (text := self._default_text()) is not None and len(text) <= _LONGEST_DEFAULT:
            fields["text"] = text
        return fields | ({"choices": [label(choice) for choice in self.choices]} if self.choices else {})

    def _default_text(self) -> str | None:
        """What the field holds at first, or None if the default cannot be written in it."""
        with suppress(BadArgument):
            match self.kind, plain(self.default):
                case "text", str(text):
                    return text
                case "lines", list(lines):
                    return "\n".join(map(str, lines))
                case "integer" | "number", int() | float() as number if abs(number) < math.inf:
                    return str(number)
                case "json", value if value is not None:
                    return as_json(value)
        return None

    def convert(self, value: object) -> object:
        match self.kind, value:
            case _, None if self.nullable:
                return None
            case _ if self.kind == "json" or self.hint is bytes:
                return _with_bytes(value)
            case _, File(data=data) if not self.typed:
                return data
            case ("text", str()) | ("boolean", bool()) | ("file", File()):
                return value
            case "integer", int() if not isinstance(value, bool):
                return value
            case "number", int() | float() if not isinstance(value, bool):
                return float(value)
            case "lines", list(items) if all(isinstance(item, str) for item in items):
                return items
            case "files", list(items) if all(isinstance(item, File) for item in items):
                return items
        for spell in enum_value, label:
            for choice in self.choices:
                if spell(choice) == value:
                    return choice
        wanted = _WANTED.get(self.kind) or "one of " + ", ".join(repr(label(choice)) for choice in self.choices)
        raise BadArgument(f"{self.name} must be {wanted}, not {value!r:.60}")


class Signature:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._declared = declared_parameters(function)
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
        values = {name: _with_bytes(given[name]) for name in unknown}
        for name, parameter in self.parameters.items():
            if name in given:
                values[name] = parameter.convert(given[name])
            elif parameter.default is inspect.Parameter.empty:
                raise BadArgument(f"{self._name} needs {name}; give it a value")
        args = [values.pop(each.name, each.default) for each in self._declared if each.kind is each.POSITIONAL_ONLY]
        return args, values


def declared_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        # The default format evaluates every annotation, and fails on a name that only a type checker imports.
        return list(inspect.signature(function, annotation_format=Format.FORWARDREF).parameters.values())
    return list(inspect.signature(function).parameters.values())


def _parameter(function: Callable[..., Any], declared: inspect.Parameter) -> _Parameter:
    typed = audio = False
    hint: Any = str if declared.default is declared.empty or declared.default is None else type(declared.default)
    if declared.annotation is not declared.empty:
        with suppress(NameError):  # A type that is imported under TYPE_CHECKING leaves the parameter untyped.
            hint, typed = parameter_hint(function, declared, include_extras=False), True
            audio = _is_audio(parameter_hint(function, declared, include_extras=True))
    origin, parts = split_hint(hint)
    options = parts if origin is Union else (hint,)
    others = [option for option in options if option is not type(None)]
    nullable = declared.default is None or len(others) < len(options)
    kind, hint = _kind(others[0] if len(others) == 1 else object)
    return _Parameter(declared.name, kind, declared.default, nullable, typed, hint, audio)


def _is_audio(hint: object) -> bool:
    origin, parts = split_hint(hint)
    return (origin is Annotated and "audio" in parts[1:]) or (origin is not Literal and any(map(_is_audio, parts)))


def _kind(hint: object) -> tuple[_Kind, object]:
    origin, parts = split_hint(hint)
    if origin is Literal:
        return "choice", hint
    if origin in (list, Sequence, Iterable) and parts and parts[0] in _LIST_KINDS:
        return _LIST_KINDS[parts[0]], parts[0]
    return _KINDS.get(hint, "json"), hint


def _with_bytes(value: object) -> object:
    """`value` with each file in it replaced by its bytes."""
    match value:
        case File(data=data):
            return data
        case list():
            return [_with_bytes(item) for item in value]
        case dict():
            return {key: _with_bytes(item) for key, item in value.items()}
    return value
