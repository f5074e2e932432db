"""Reads Python's type hints, for tools and for a page's forms, and turns them into JSON Schema."""

import enum
import inspect
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Union

from pyweb.errors import BadArgument
from pyweb.text.grammar.keywords import TYPES

TYPE_NAMES: dict[object, str] = {python_type: name for name, python_type in TYPES.items()}
_WAY_OUT = "use a plain type, or give the tool as a definition with a JSON Schema"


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


def hint_schema(hint: Any, where: str) -> dict[str, Any]:
    origin, parts = split_hint(hint)
    origin = origin or hint
    if hint in (Any, object):
        return {}
    if origin is Annotated:
        return hint_schema(parts[0], where) | _metadata_keywords(parts[1:], where)
    if origin is Union:
        return _union([hint_schema(part, where) for part in parts])
    if origin is Literal:
        return _enum(list(map(enum_value, parts)), where)
    if origin in (list, Sequence) or (origin is tuple and (not parts or parts[-1] is ...)):
        return {"type": "array"} | ({"items": hint_schema(parts[0], where)} if parts else {})
    if origin is tuple:
        items = [hint_schema(part, where) for part in parts]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    if origin in (dict, Mapping) and parts[:1] in ((), (str,)):
        return {"type": "object"} | ({"additionalProperties": hint_schema(parts[1], where)} if parts else {})
    if isinstance(hint, type) and hint in TYPE_NAMES:
        return {"type": TYPE_NAMES[hint]}
    raise BadArgument(f"{where} has the type {hint!r:.60}, which JSON does not; {_WAY_OUT}")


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
