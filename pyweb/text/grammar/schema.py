"""A JSON Schema as a rule.

`oneOf`, where a tag proves that no value fits two branches. It then means the same as `anyOf`.

Reads a schema into the values that it allows.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar.json_rules import (
    DEEPEST,
    INDENTS,
    STRING_FORMATS,
    Array,
    Bound,
    JsonValue,
    Layout,
    Object,
    String,
    integer,
    number,
    spell,
)
from pyweb.text.grammar.keywords import KEYWORDS_OF, TYPES, UNIONS, Keywords, checked, is_number, is_whole
from pyweb.text.grammar.rules import Deferred, Rule, choice, words


def tagged_objects(union: JsonValue) -> list[Object]:
    """Those of all its branches, with the tag required: an object without it could fit several."""
    branches = [branch.objects() for branch in union.alternatives]
    if branches and all(branches):
        for tag in branches[0][0].by_name:
            if _tells_apart(tag, branches):
                return [replace(each, required=each.required | {tag}) for objects in branches for each in objects]
    raise Unsupported(
        f"the schema's keyword 'oneOf' at {union.path!r:.200} is enforced only between objects that have "
        "different constants in one property; use anyOf"
    )


def _tells_apart(tag: str, branches: list[list[Object]]) -> bool:
    taken: set[object] = set()
    for objects in branches:
        if not all(tag in each.by_name for each in objects):
            return False
        leaves = [leaf for each in objects for leaf in each.by_name[tag].leaves()]
        constants = [constant for leaf in leaves for constant in leaf.constants]
        if not all(leaf.constants for leaf in leaves) or any(isinstance(each, list | dict) for each in constants):
            return False
        if not taken.isdisjoint(constants):
            return False
        taken.update(constants)
    return True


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


Schema = dict[str, Any] | bool

MOST_CHARACTERS = 200_000
MOST_LEVELS = 100
"""Of the schema, written as JSON."""


def as_schema(value: object) -> Schema:
    """From a mapping, a bool, or a class such as a Pydantic model."""
    if isinstance(value, type) and callable(describe := getattr(value, "model_json_schema", None)):
        try:
            value = describe()
        except Exception as error:
            cause = str(error).partition("\n")[0]
            raise BadArgument(f"{value!r:.60} has no JSON Schema ({cause:.200}); use types that JSON has") from error
    if not isinstance(value, Mapping | bool):
        raise BadArgument(f"schema must be a JSON Schema as a dict, or a Pydantic model's class, not {value!r:.60}")
    return value if isinstance(value, bool) else dict(value)


def json_value(schema: Schema) -> Rule:
    """JSON that is valid under `schema`, with no white space around it."""
    return compiled(schema, as_json)


def as_json(value: JsonValue) -> Rule:
    return choice(*(value.rule(Layout(0, indent)) for indent in INDENTS))


def compiled(schema: Schema, write: Callable[[JsonValue], Rule]) -> Rule:
    """Its values as `write` has them. An equal schema gives the same rule, and so finds its masks ready."""
    deferred = Deferred(_compile, (_as_text(schema), write))
    _ = deferred.rule  # for its errors
    return deferred


def _compile(text: str, write: Callable[[JsonValue], Rule]) -> Rule:
    return write(read_schema(json.loads(text)))


def _as_text(schema: Schema) -> str:
    too_large = Unsupported(f"the schema is over {MOST_CHARACTERS:,} characters of JSON; make it smaller")
    # Measured before it is written, since a small dict that holds another many times can be vast.
    level: list[Any] = [schema]
    size = 0
    for _ in range(MOST_LEVELS + 1):
        inner: list[Any] = []
        for value in level:
            size += len(value) if isinstance(value, str | Mapping | list | tuple) else 0
            if size > MOST_CHARACTERS:
                raise too_large
            inner += value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else ()
        if not (level := inner):
            break
    else:
        raise Unsupported(f"the schema is nested over {MOST_LEVELS} levels deep; write recursion with $ref")
    try:
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"), default=_as_dict)
        text.encode()
    except (TypeError, ValueError) as error:
        raise BadArgument(f"the schema is not JSON ({error}); use only JSON's types, and valid Unicode") from None
    if len(text) > MOST_CHARACTERS:
        raise too_large
    return text


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds {value!r:.60}")
    return dict(value)


def read_schema(schema: Schema) -> JsonValue:
    reader = SchemaReader(schema)
    value = reader.read()
    ordered = _alternatives_first(reader.values)
    for union in (each for each in ordered if each in reader.one_ofs):
        objects = tagged_objects(union)
        reader.count(sum(len(each.properties) for each in objects))  # they are copies
        union.alternatives = [JsonValue(union.path, containers=[each]) for each in objects]
        reader.values += union.alternatives
    _find_depths(_alternatives_first(reader.values))
    if value.depth > DEEPEST:
        raise BadArgument(
            f"no value can satisfy the schema at {_culprit(value).path!r:.200} within pyweb's limits on nesting and "
            "digits; loosen its bounds, or give its recursion a way to end"
        )
    return value


def _alternatives_first(values: list[JsonValue]) -> list[JsonValue]:
    try:
        return list(TopologicalSorter({value: value.alternatives for value in values}).static_order())
    except CycleError as error:
        path = error.args[1][0].path
        raise BadArgument(
            f"the schema at {path!r:.200} is a $ref to itself; recursion must pass through an array or an object"
        ) from None


def _find_depths(ordered: list[JsonValue]) -> None:
    for depth in range(DEEPEST + 1):
        for value in ordered:
            if value.least_depth() == depth:
                value.depth = depth
        ordered = [value for value in ordered if value.depth > depth]


def _culprit(value: JsonValue) -> JsonValue:
    """The innermost part of an impossible value that is to blame."""
    seen = set()
    while value not in seen:
        seen.add(value)
        parts = [*value.alternatives, *(part for container in value.containers for part in container.needed())]
        value = next((part for part in parts if part.depth > DEEPEST), value)
    return value
