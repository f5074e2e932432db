"""The JSON Schema of a type hint."""

import enum
import types
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pyweb.errors import BadArgument
from pyweb.text.grammar.keywords import TYPES

TYPE_NAMES: dict[object, str] = {python_type: name for name, python_type in TYPES.items()}
_WAY_OUT = "give the tool as a definition with a JSON Schema"


def hint_schema(hint: Any, where: str) -> dict[str, Any]:
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    if hint in (Any, object):
        return {}
    if origin is Annotated:
        return hint_schema(parts[0], where) | _notes(parts[1:], where)
    if origin in (typing.Union, types.UnionType):
        return _union([hint_schema(part, where) for part in parts])
    if origin is Literal or isinstance(hint, enum.EnumType):
        return _enum([each.value if isinstance(each, enum.Enum) else each for each in parts or hint], where)
    if origin in (list, Sequence) or (origin is tuple and (not parts or parts[-1] is ...)):
        return {"type": "array"} | ({"items": hint_schema(parts[0], where)} if parts else {})
    if origin is tuple:
        items = [hint_schema(part, where) for part in parts]
        return {"type": "array", "prefixItems": items, "minItems": len(items), "maxItems": len(items)}
    if origin in (dict, Mapping) and parts[:1] in ((), (str,)):
        return {"type": "object"} | ({"additionalProperties": hint_schema(parts[1], where)} if parts else {})
    if isinstance(hint, type) and hint in TYPE_NAMES:
        return {"type": TYPE_NAMES[hint]}
    raise BadArgument(f"{where} has the type {hint!r:.60}, which JSON does not; use a plain type, or {_WAY_OUT}")


def _notes(notes: Iterable[object], where: str) -> dict[str, Any]:
    """A string is a description, and a dict holds keywords. Anything else may be a bound, which must not be lost."""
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
