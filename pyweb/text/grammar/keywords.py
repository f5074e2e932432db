"""Validates the keywords of a JSON Schema. Each is either enforced, ignored as an annotation, or refused."""

import math
from collections.abc import Callable
from typing import Any

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar.json_rules import STRING_FORMATS

Keywords = dict[str, Any]

TYPES = {
    "null": type(None),
    "boolean": bool,
    "integer": int,
    "number": float,
    "string": str,
    "array": list,
    "object": dict,
}
_IGNORED = {
    *("title", "description", "default", "examples", "example", "deprecated", "readOnly", "writeOnly"),
    *("$schema", "$comment", "$defs", "definitions", "discriminator"),
}


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def is_whole(value: Any) -> bool:
    return is_number(value) and value % 1 == 0


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _are_types(value: Any) -> bool:
    names = [value] if isinstance(value, str) else value
    return _are_names(names) and set(names) <= set(TYPES)


_COUNT = ("a whole number, 0 or more", lambda value: is_whole(value) and value >= 0)
_NUMBER = ("a finite number", is_number)
_LIST = ("a list", lambda value: isinstance(value, list))
_SCHEMA = ("one schema", lambda value: isinstance(value, dict | bool))
_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "type": (f"one or a list of {', '.join(TYPES)}", _are_types),
    **dict.fromkeys(["$ref", "format"], ("a string", lambda value: isinstance(value, str))),
    "const": ("any value", lambda _: True),
    "properties": ("an object of schemas", lambda value: isinstance(value, dict)),
    "required": ("a list of names", _are_names),
    **dict.fromkeys(["enum", "anyOf", "oneOf", "allOf", "prefixItems"], _LIST),
    **dict.fromkeys(["items", "additionalProperties"], _SCHEMA),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], _COUNT),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], _NUMBER),
}
KEYWORDS_OF = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"},
    "string": {"minLength", "maxLength", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
UNIONS = ("anyOf", "oneOf", "allOf")
_SIBLINGS = {
    **dict.fromkeys(["$ref", *UNIONS], ()),
    "enum": ("type", "const"),
    "const": ("type", "enum"),
    "format": ("type",),
}
"""The only keywords that may appear in the same schema as each of these."""


def enforced_keywords(schema: Any, path: str) -> Keywords:
    """The keywords of one subschema that constrain a value. Raises an error for any that cannot be enforced."""
    if not isinstance(schema, dict):
        raise BadArgument(f"the schema at {path!r:.200} must be an object, true or false, not {schema!r:.60}")
    kept = {}
    for keyword, value in schema.items():
        if keyword in _IGNORED or (keyword, path) == ("$id", "#") or (keyword == "uniqueItems" and value is False):
            continue
        where = f"the schema's keyword {keyword!r:.60} at {path!r:.200}"
        if keyword not in _EXPECTED:
            raise Unsupported(f"{where} is not enforced; remove it, and check the reply afterwards")
        if not _EXPECTED[keyword][1](value):
            raise BadArgument(f"{where} must be {_EXPECTED[keyword][0]}, not {value!r:.60}")
        if keyword == "allOf" and len(value) != 1:
            raise Unsupported(f"{where} is enforced only with one schema; merge them")
        if keyword == "format" and value not in STRING_FORMATS:
            raise Unsupported(f"{where} is enforced only as {', '.join(STRING_FORMATS)}; remove {value!r:.60}")
        kept[keyword] = value
    for keyword, siblings in _SIBLINGS.items():
        for other in kept if keyword in kept else ():
            if other != keyword and other not in siblings:
                raise Unsupported(
                    f"the schema's keyword {other!r} at {path!r:.200} is not enforced beside {keyword!r}; "
                    "remove it, or move it inside"
                )
    return kept
