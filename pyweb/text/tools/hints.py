"""Reads Python's type hints, for schemas, tools and a page's forms, and turns them into JSON Schema."""

import datetime
import decimal
import enum
import inspect
import types
import typing
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Final, Literal, NewType, NotRequired, Required, Union
from urllib.parse import quote

from pyweb.errors import BadArgument
from pyweb.text.grammar.keywords import TYPES
from pyweb.text.grammar.schema import Schema
from pyweb.text.tools.pydantic_types import DECIMAL_TEXT, class_schema, field_hints, involves_pydantic

TYPE_NAMES: dict[object, str] = {python_type: name for name, python_type in TYPES.items()}
_STRINGS = {
    datetime.date: {"format": "date"},
    datetime.time: {"format": "time"},
    datetime.datetime: {"format": "date-time"},
    datetime.timedelta: {"format": "duration"},
    decimal.Decimal: {"pattern": DECIMAL_TEXT},
    uuid.UUID: {"format": "uuid"},
}


def parameter_hint(function: Callable[..., Any], parameter: inspect.Parameter, *, include_extras: bool) -> Any:
    """Resolves one parameter's annotation alone, since another may name what only a type checker imports."""
    holder = types.SimpleNamespace(__annotations__={parameter.name: parameter.annotation})
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    return typing.get_type_hints(holder, scope, include_extras=include_extras)[parameter.name]


def split_hint(hint: Any) -> tuple[Any, tuple[Any, ...]]:
    """A hint's origin and arguments, with `A | B` read as a `Union` and an `Enum` as a `Literal` of its members."""
    if isinstance(hint, enum.EnumType):
        return Literal, tuple(hint)
    origin = typing.get_origin(hint)
    return Union if origin is types.UnionType else origin, typing.get_args(hint)


def enum_value(value: object) -> object:
    return value.value if isinstance(value, enum.Enum) else value


def _is_alias(hint: object) -> bool:
    """Whether it was made by `type Name = ...`, which Python 3.11 has only as a class in typing_extensions."""
    return type(hint).__name__ == "TypeAliasType"


def as_schema(value: object) -> Schema:
    """The JSON Schema that a caller gave as a mapping, a bool or a type."""
    if isinstance(value, Mapping | bool):
        return value if isinstance(value, bool) else dict(value)
    if not (isinstance(value, type | NewType) or _is_alias(value) or typing.get_origin(value)):
        raise BadArgument(f"schema must be a JSON Schema as a dict, or a type such as a dataclass, not {value!r:.60}")
    return hint_schema(value, "the schema")


def hint_schema(hint: Any, where: str, path: str = "#") -> dict[str, Any]:
    """The schema of a type, for the place `path` within a larger schema. `where` names it in errors."""
    if not (involves_pydantic(hint) or hasattr(hint, "model_json_schema")):
        return _plain_schema(hint, where, path, {})
    try:
        return class_schema(hint, path) if involves_pydantic(hint) else dict(hint.model_json_schema())
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise BadArgument(f"{hint!r:.60} has no JSON Schema ({cause:.200}); use types that JSON has") from error


def _plain_schema(hint: Any, where: str, path: str, enclosing: dict[type, str]) -> dict[str, Any]:
    """`enclosing` has the paths of the classes and aliases around this hint, to which a recursive one refers."""

    def inner(part: Any, steps: str = "") -> dict[str, Any]:
        return _plain_schema(part, where, path + steps, enclosing)

    hint = type(None) if hint is None else hint
    origin, parts = split_hint(hint)
    origin = origin or hint
    if hint in (Any, object):
        return {}
    if origin is Annotated:
        return inner(parts[0]) | _metadata_keywords(parts[1:], where)
    if origin in (Required, NotRequired, Final) and parts:
        return inner(parts[0])
    if isinstance(hint, NewType):
        return inner(hint.__supertype__)
    if _is_alias(hint):
        if hint in enclosing:
            return {"$ref": enclosing[hint]}
        return _plain_schema(hint.__value__, where, path, enclosing | {hint: path})
    if origin is Union:
        return _union([inner(part, f"/anyOf/{index}") for index, part in enumerate(parts)])
    if origin is Literal:
        return _enum(list(map(enum_value, parts)), where)
    if origin in (list, Sequence) or (origin is tuple and (not parts or parts[-1] is ...)):
        return {"type": "array"} | ({"items": inner(parts[0], "/items")} if parts else {})
    if origin in (set, frozenset):
        return {"type": "array", "uniqueItems": True} | ({"items": inner(parts[0], "/items")} if parts else {})
    if origin is tuple:
        items = [inner(part, f"/prefixItems/{index}") for index, part in enumerate(parts)]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    if origin in (dict, Mapping) and not parts:
        return {"type": "object"}
    if origin in (dict, Mapping) and (keys := inner(parts[0], "/propertyNames")).get("type") == "string":
        values = {"type": "object", "additionalProperties": inner(parts[1], "/additionalProperties")}
        return values | ({"propertyNames": keys} if len(keys) > 1 else {})
    if isinstance(hint, type) and hint in TYPE_NAMES:
        return {"type": TYPE_NAMES[hint]}
    if isinstance(hint, type) and hint in _STRINGS:
        return {"type": "string"} | _STRINGS[hint]
    if (fields := field_hints(hint)) is not None:
        return {"$ref": enclosing[hint]} if hint in enclosing else _record(hint, fields, path, enclosing | {hint: path})
    raise BadArgument(f"{where} has the type {hint!r:.60}, which JSON does not; use a plain type, or a JSON Schema")


def _record(hint: Any, fields: dict[str, Any], path: str, enclosing: dict[type, str]) -> dict[str, Any]:
    """The schema of a dataclass, whose properties are its constructor's arguments, or of a TypedDict."""
    if not issubclass(hint, dict):
        arguments = inspect.signature(hint).parameters
        needed = {name: each.default is each.empty for name, each in arguments.items() if name in fields}
    else:
        # `__required_keys__` misses these marks where annotations are strings.
        marks = {Required: True, NotRequired: False}
        needed = {
            name: marks.get(typing.get_origin(each), name in hint.__required_keys__) for name, each in fields.items()
        }
    properties = {}
    for name in needed:
        where, step = f"the field {name} of {hint.__name__}", quote(name.replace("~", "~0").replace("/", "~1"))
        properties[name] = _plain_schema(fields[name], where, f"{path}/properties/{step}", enclosing)
    return {"type": "object", "properties": properties, "required": [name for name in needed if needed[name]]}


def _metadata_keywords(notes: Iterable[object], where: str) -> dict[str, Any]:
    """The keywords in `Annotated` metadata. An unknown object is refused, as it may be a bound that would be lost."""
    keywords: dict[str, Any] = {}
    for note in notes:
        if not isinstance(note, str | Mapping):
            raise BadArgument(
                f"{where} is annotated with {type(note).__name__}; use a description or a dict of JSON Schema keywords"
            )
        keywords |= {"description": note} if isinstance(note, str) else note
    return keywords


def _union(options: list[dict[str, Any]]) -> dict[str, Any]:
    if all(option.keys() == {"type"} and isinstance(option["type"], str) for option in options):
        return _typed(option["type"] for option in options)
    return {"anyOf": options}


def _enum(values: list[Any], where: str) -> dict[str, Any]:
    if not values or any(type(value) not in TYPE_NAMES for value in values):
        raise BadArgument(f"{where} must have at least one choice, and only JSON values, not {values!r:.60}")
    return _typed(TYPE_NAMES[type(value)] for value in values) | {"enum": values}


def _typed(names: Iterable[str]) -> dict[str, Any]:
    distinct = list(dict.fromkeys(names))
    return {"type": distinct if len(distinct) > 1 else distinct[0]}
