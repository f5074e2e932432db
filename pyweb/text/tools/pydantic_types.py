"""Schemas and checks for the types that Pydantic defines. It is imported only for those, since a page may lack it."""

import dataclasses
import re
import typing
from functools import lru_cache
from typing import Any

from pyweb.errors import BadArgument
from pyweb.text.grammar.keywords import DECIMAL_PLACES
from pyweb.text.grammar.strings import DOMAIN, LOCAL_DATE_TIME, LOCAL_TIME

DECIMAL_TEXT = r"^-?\d{1,20}(\.\d{1,20})?$"
_NUMERIC_KEYS = {"int": r"^(0|-?[1-9]\d{0,19})$", "float": DECIMAL_TEXT}
_FLOAT_DIGITS = 15  # Pydantic reads a JSON number as a float, which keeps this many digits.


def field_hints(hint: Any) -> dict[str, Any] | None:
    """The types of a dataclass's or a TypedDict's fields, or None for any other type."""
    # `typing.is_typeddict` does not know those of typing_extensions, which Pydantic asks for before Python 3.12.
    if not (isinstance(hint, type) and (dataclasses.is_dataclass(hint) or hasattr(hint, "__required_keys__"))):
        return None
    try:
        return typing.get_type_hints(hint, localns={hint.__name__: hint}, include_extras=True)
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise BadArgument(
            f"the type hints of {hint.__name__} cannot be read ({error}); define them in its module"
        ) from None


def involves_pydantic(hint: Any) -> bool:
    """Whether a model, or another of Pydantic's types or constraints, occurs anywhere in the hint."""
    found = [hint]
    for each in found:  # breadth first: the list grows during the loop
        package = (each if isinstance(each, type) else type(each)).__module__.partition(".")[0]
        if package in ("pydantic", "annotated_types") or hasattr(each, "__pydantic_core_schema__"):
            return True
        aliased = [getattr(each, name) for name in ("__supertype__", "__value__") if hasattr(each, name)]
        parts = *typing.get_args(each), *aliased, *(field_hints(each) or {}).values()
        found += (part for part in parts if part not in found)
    return False


def class_schema(hint: Any, path: str) -> dict[str, Any]:
    """The hint's schema, for the place `path` within a larger one."""
    options = {"ref_template": path + "/$defs/{model}", "schema_generator": _generator()}
    # A model may override its own method.
    schema: dict[str, Any] = (getattr(hint, "model_json_schema", None) or _adapter(hint).json_schema)(**options)
    return schema


def class_fault(hint: Any, text: str) -> str | None:
    """Why Pydantic rejects this JSON, or None if it accepts it."""
    from pydantic import ValidationError

    try:
        _adapter(hint).validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        return f"Pydantic says {first['msg']!r:.200} at {'/' + '/'.join(map(str, first['loc']))!r:.200}"
    return None


def _adapter(hint: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(hint)


@lru_cache(1)
def _generator() -> type:
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        """Gives the schemas of what Pydantic accepts, where its own allow more or cannot be enforced."""

        def decimal_schema(self, schema: Any) -> dict[str, Any]:
            number = next(each for each in super().decimal_schema(schema)["anyOf"] if each["type"] == "number")
            digits, places = schema.get("max_digits"), schema.get("decimal_places")
            if digits is None and places is None:
                as_text = [{"type": "string", "pattern": DECIMAL_TEXT}] if len(number) == 1 else []
                return {"anyOf": [number, *as_text]}
            places = min(digits // 2 if places is None else places, _FLOAT_DIGITS // 2)
            whole = (digits or _FLOAT_DIGITS) - schema.get("decimal_places", places)
            limit = 10 ** min(whole, _FLOAT_DIGITS - places)
            return {"allOf": [number], "exclusiveMinimum": -limit, "exclusiveMaximum": limit, DECIMAL_PLACES: places}

        def dict_schema(self, schema: Any) -> dict[str, Any]:
            pattern = _NUMERIC_KEYS.get(schema.get("keys_schema", {}).get("type"))
            return super().dict_schema(schema) | ({"propertyNames": {"pattern": pattern}} if pattern else {})

        def set_schema(self, schema: Any) -> dict[str, Any]:
            return self._with_repeats(super().set_schema(schema))

        def frozenset_schema(self, schema: Any) -> dict[str, Any]:
            return self._with_repeats(super().frozenset_schema(schema))

        def _with_repeats(self, array: dict[str, Any]) -> dict[str, Any]:
            """Pydantic drops a set's repeated items, and only those of an enum can be kept from repeating."""
            items = array.get("items", {})
            if "$ref" in items:
                items = self.get_schema_from_definitions(items["$ref"]) or {}
            return array if "enum" in items else {key: array[key] for key in array if key != "uniqueItems"}

        def datetime_schema(self, schema: Any) -> dict[str, Any]:
            return _naive(schema, LOCAL_DATE_TIME) or super().datetime_schema(schema)

        def time_schema(self, schema: Any) -> dict[str, Any]:
            return _naive(schema, LOCAL_TIME) or super().time_schema(schema)

        def url_schema(self, schema: Any) -> dict[str, Any]:
            schemes = "|".join(map(re.escape, schema.get("allowed_schemes") or ()))
            host = {"pattern": rf"^({schemes})://({DOMAIN}|localhost)(:\d{{1,4}})?([/?#]|$)"}
            return super().url_schema(schema) | (host if "http" in schemes or "ws" in schemes else {})

    return Generator


def _naive(schema: Any, pattern: str) -> dict[str, Any] | None:
    """RFC 3339's formats always have an offset, which a naive time must lack."""
    return {"type": "string", "pattern": f"^{pattern}$"} if schema.get("tz_constraint") == "naive" else None
