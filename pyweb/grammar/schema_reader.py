"""Reads a schema into the values that it allows."""

from typing import Any
from urllib.parse import unquote

from pyweb.errors import BadArgument, Unsupported
from pyweb.grammar.keywords import KEYWORDS_OF, TYPES, UNIONS, Keywords, checked, is_number, is_whole
from pyweb.grammar.numbers import Bound, integer, number
from pyweb.grammar.rules import Rule, choice, words
from pyweb.grammar.shapes import Array, JsonValue, Object, String, spell
from pyweb.grammar.string_formats import STRING_FORMATS

MOST_PARTS = 5_000
"""Schemas within a schema, those that an array or object implies included."""


class SchemaReader:
    def __init__(self, root: Any) -> None:
        self.values: list[JsonValue] = []
        self.one_ofs: set[JsonValue] = set()
        self._root = root
        self._room = MOST_PARTS
        self._unread: list[tuple[JsonValue, Any]] = []
        self._targets: dict[str, JsonValue] = {}
        self._anything = self._value({}, "#")

    def read(self) -> JsonValue:
        whole = self._value(self._root, "#")
        for value, each in self._unread:  # it grows meanwhile
            if each is not False:
                self._fill(value, checked(each, value.path))
        return whole

    def count(self, parts: int) -> None:
        self._room -= parts
        if self._room < 0:
            raise Unsupported(f"the schema has over {MOST_PARTS:,} parts; make it smaller")

    def _value(self, schema: Any, path: str) -> JsonValue:
        self.count(1)
        if schema is True:
            return self._anything
        self.values.append(value := JsonValue(path))
        self._unread.append((value, schema))
        return value

    def _list(self, schema: Keywords, keyword: str, path: str) -> list[JsonValue]:
        return [self._value(each, f"{path}/{keyword}/{index}") for index, each in enumerate(schema.get(keyword, []))]

    def _fill(self, value: JsonValue, schema: Keywords) -> None:
        # Without a type any would be valid, but the one that the keywords speak of is surely meant.
        types = schema.get("type", [name for name, own in KEYWORDS_OF.items() if own & set(schema)] or list(TYPES))
        types = {types} if isinstance(types, str) else set(types)
        if "$ref" in schema:
            value.alternatives = [self._target(schema["$ref"], value.path)]
        elif union := next((keyword for keyword in UNIONS if keyword in schema), None):
            value.alternatives = self._list(schema, union, value.path)
            if union == "oneOf":
                self.one_ofs.add(value)
        elif "enum" in schema or "const" in schema:
            value.constants = _constants(schema, types)
            try:
                value.scalars = words(spell(each).encode() for each in value.constants)
            except ValueError:
                problem = f"the schema at {value.path!r:.200} lists a number that is not finite; remove it"
                raise BadArgument(problem) from None
        else:
            value.scalars = choice(*(_scalar(name, schema) for name in types - {"string"}))
            if "string" in types:
                value.string = String(*_counts(schema, "Length"), STRING_FORMATS.get(schema.get("format", "")))
                value.scalars = choice(value.scalars, value.string.rule())
            if "array" in types:
                value.containers += self._array(schema, value.path)
            if "object" in types:
                value.containers.append(self._object(schema, value.path))

    def _array(self, schema: Keywords, path: str) -> list[Array]:
        least, most = _counts(schema, "Items")
        prefix, items = self._list(schema, "prefixItems", path), self._value(schema.get("items", True), f"{path}/items")
        return [Array(prefix, items, least, most)] if most is None or least <= most else []

    def _object(self, schema: Keywords, path: str) -> Object:
        properties = {
            name: self._value(each, f"{path}/properties/{name}") for name, each in schema.get("properties", {}).items()
        }
        # The model may not invent properties beside those listed, unless the schema invites it to.
        invited = schema.get("additionalProperties", "properties" not in schema)
        others = self._value(invited, f"{path}/additionalProperties")
        for name in schema.get("required", []):
            properties.setdefault(name, others if "additionalProperties" in schema else self._anything)
        return Object(list(properties.items()), frozenset(schema.get("required", [])), others)

    def _target(self, reference: str, path: str) -> JsonValue:
        if reference not in self._targets:
            where = f"the schema's $ref {reference!r:.200} at {path!r:.200}"
            start, *steps = unquote(reference).split("/")
            if start != "#":
                raise Unsupported(f"{where} is not a path within it; put its target in $defs, and use '#/$defs/name'")
            target = self._root
            for step in steps:
                if target is not self._root and isinstance(target, dict) and isinstance(target.get("$id"), str):
                    raise Unsupported(f"{where} passes through an inner $id, which is not supported; remove that")
                try:
                    members = dict(enumerate(target)) if isinstance(target, list) else target
                    target = members[int(step) if members is not target else step.replace("~1", "/").replace("~0", "~")]
                except (KeyError, TypeError, ValueError):
                    raise BadArgument(f"{where} points at nothing; define it, or correct the path") from None
            self._targets[reference] = self._value(target, reference)
        return self._targets[reference]


def _counts(schema: Keywords, unit: str) -> tuple[int, int | None]:
    return int(schema.get(f"min{unit}", 0)), int(schema[f"max{unit}"]) if f"max{unit}" in schema else None


def _scalar(name: str, schema: Keywords) -> Rule:
    if name in ("integer", "number"):
        lower, upper = (
            [Bound(sign * schema[keyword], keyword != plain) for keyword in (plain, exclusive) if keyword in schema]
            for sign, plain, exclusive in ((1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum"))
        )
        return integer(lower, upper) if name == "integer" else number(lower, upper)
    return words({"null": [b"null"], "boolean": [b"true", b"false"]}.get(name, []))


def _constants(schema: Keywords, types: set[str]) -> list[Any]:
    def has_type(value: Any) -> bool:
        if is_number(value):
            return "number" in types or ("integer" in types and is_whole(value))
        return any(type(value) is TYPES[name] for name in types)

    values = [schema["const"]] if "const" in schema else schema["enum"]
    if "enum" in schema and "const" in schema:
        values = [each for each in values if any(_equal(each, member) for member in schema["enum"])]
    return list(filter(has_type, values))


def _equal(one: Any, other: Any) -> bool:
    """As in JSON, where true is not 1."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_equal(one[name], other[name]) for name in one)
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)
