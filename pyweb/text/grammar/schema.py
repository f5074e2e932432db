"""Compiles a JSON Schema to a grammar rule, by way of a graph of the values that each subschema allows."""

import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar import json_rules
from pyweb.text.grammar.json_rules import MAX_DEPTH, STRING_FORMATS, Array, Bound, JsonValue, Object, String, to_json
from pyweb.text.grammar.keywords import KEYWORDS_OF, TYPES, UNIONS, Keywords, enforced_keywords, is_number, is_whole
from pyweb.text.grammar.rules import Lazy, Rule, choice, literals
from pyweb.text.limits import mapping_as_dict, nested_size

Schema = dict[str, Any] | bool

_MAX_CHARACTERS = 200_000  # of a schema as compact JSON
_MAX_LEVELS = 100  # of nesting in that JSON
_MAX_PARTS = 5_000  # subschemas, including those that an array or object implies
_TOO_LARGE = f"the schema is over {_MAX_CHARACTERS:,} characters of JSON; make it smaller"


def as_schema(value: object) -> Schema:
    """The JSON Schema that a caller gave as a mapping, a bool, or a class such as a Pydantic model."""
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
    """The rule for JSON that is valid under `schema`, with no white space around it."""
    return compiled(schema, JsonValue.as_json)


def compiled(schema: Schema, write: Callable[[JsonValue], Rule]) -> Rule:
    """The rule that `write` makes of the schema's values. Equal schemas give the same rule, and so share masks."""
    lazy = Lazy(_compile, (_serialize(schema), write))
    _ = lazy.rule  # built now, so that a bad schema fails at once
    return lazy


def _compile(text: str, write: Callable[[JsonValue], Rule]) -> Rule:
    return write(read_schema(json.loads(text)))


def _serialize(schema: Schema) -> str:
    if (size := nested_size(schema, _MAX_CHARACTERS, _MAX_LEVELS)) is None:
        raise Unsupported(f"the schema is nested over {_MAX_LEVELS} levels deep; write recursion with $ref")
    if size > _MAX_CHARACTERS:
        raise Unsupported(_TOO_LARGE)
    try:
        text = json.dumps(schema, ensure_ascii=False, separators=(",", ":"), default=mapping_as_dict)
        text.encode()
    except (TypeError, ValueError) as error:
        raise BadArgument(f"the schema is not JSON ({error}); use only JSON's types, and valid Unicode") from None
    if len(text) > _MAX_CHARACTERS:
        raise Unsupported(_TOO_LARGE)
    return text


def read_schema(schema: Schema) -> JsonValue:
    """The values that the schema allows. Raises an error if it cannot be enforced, or if nothing satisfies it."""
    reader = _SchemaReader(schema)
    value = reader.read()
    ordered = _alternatives_first(reader.values)
    for union in (each for each in ordered if each in reader.one_ofs):
        objects = _tagged_objects(union)
        reader.count(sum(len(each.properties) for each in objects))  # the objects are copies, so they count again
        union.alternatives = [JsonValue(union.path, containers=[each]) for each in objects]
        reader.values += union.alternatives
    _find_depths(_alternatives_first(reader.values))
    if value.depth > MAX_DEPTH:
        raise BadArgument(
            f"no value can satisfy the schema at {_unsatisfiable_part(value).path!r:.200} within pyweb's limits on "
            "nesting and digits; loosen its bounds, or give its recursion a way to end"
        )
    return value


class _SchemaReader:
    def __init__(self, root: Any) -> None:
        self.values: list[JsonValue] = []
        self.one_ofs: set[JsonValue] = set()
        self._root = root
        self._room = _MAX_PARTS
        self._unread: list[tuple[JsonValue, Any]] = []
        self._targets: dict[str, JsonValue] = {}
        self._anything = self._value({}, "#")

    def read(self) -> JsonValue:
        whole = self._value(self._root, "#")
        for value, each in self._unread:  # breadth first: the list grows during the loop
            if each is not False:
                self._fill(value, enforced_keywords(each, value.path))
        return whole

    def count(self, parts: int) -> None:
        self._room -= parts
        if self._room < 0:
            raise Unsupported(f"the schema has over {_MAX_PARTS:,} parts; make it smaller")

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
        # With no `type`, any type would be valid, but the author surely means the one that the keywords apply to.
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
                value.scalars = literals(to_json(each).encode() for each in value.constants)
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
        # Unlike in JSON Schema, listing `properties` rules out others by default, or the model would invent some.
        additional = schema.get("additionalProperties", "properties" not in schema)
        others = self._value(additional, f"{path}/additionalProperties")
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


def _tagged_objects(union: JsonValue) -> list[Object]:
    """The objects of a `oneOf`, if a tag property proves that no value fits two branches. It then means `anyOf`.

    The tag becomes required, since an object without it could fit several branches.
    """
    branches = [branch.objects() for branch in union.alternatives]
    if branches and all(branches):
        for tag in branches[0][0].by_name:
            if _is_discriminator(tag, branches):
                return [replace(each, required=each.required | {tag}) for objects in branches for each in objects]
    raise Unsupported(
        f"the schema's keyword 'oneOf' at {union.path!r:.200} is enforced only between objects that have "
        "different constants in one property; use anyOf"
    )


def _is_discriminator(tag: str, branches: list[list[Object]]) -> bool:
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


def _counts(schema: Keywords, unit: str) -> tuple[int, int | None]:
    return int(schema.get(f"min{unit}", 0)), int(schema[f"max{unit}"]) if f"max{unit}" in schema else None


def _scalar(name: str, schema: Keywords) -> Rule:
    if name in ("integer", "number"):
        lower, upper = (
            [Bound(sign * schema[keyword], keyword != plain) for keyword in (plain, exclusive) if keyword in schema]
            for sign, plain, exclusive in ((1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum"))
        )
        return json_rules.integer(lower, upper) if name == "integer" else json_rules.number(lower, upper)
    return literals({"null": [b"null"], "boolean": [b"true", b"false"]}.get(name, []))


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
    """Equality as in JSON, where true is not 1."""
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_equal(one[name], other[name]) for name in one)
    return bool(one == other) and isinstance(one, bool) == isinstance(other, bool)


def _alternatives_first(values: list[JsonValue]) -> list[JsonValue]:
    """The values in topological order, with each union or reference after what it stands for."""
    try:
        return list(TopologicalSorter({value: value.alternatives for value in values}).static_order())
    except CycleError as error:
        where = f"the schema at {error.args[1][0].path!r:.200}"
        raise BadArgument(f"{where} is a $ref to itself; recursion must pass through an array or an object") from None


def _find_depths(ordered: list[JsonValue]) -> None:
    for depth in range(MAX_DEPTH + 1):
        for value in ordered:
            if value.least_depth() == depth:
                value.depth = depth
        ordered = [value for value in ordered if value.depth > depth]


def _unsatisfiable_part(value: JsonValue) -> JsonValue:
    """The innermost subschema that makes `value` unsatisfiable."""
    seen = set()
    while value not in seen:
        seen.add(value)
        parts = [*value.alternatives, *(part for container in value.containers for part in container.required_parts())]
        value = next((part for part in parts if part.depth > MAX_DEPTH), value)
    return value
