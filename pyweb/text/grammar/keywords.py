"""Reads a JSON Schema of any draft from 4 to 2020-12 into a graph of subschemas, which have one set of keywords.

A keyword that JSON Schema does not define is an annotation, and is dropped. `const` becomes `enum`, `$ref` joins
`allOf`, `if` and the dependencies become `anyOf`, and the older spellings of tuples and bounds become the newer.
"""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import unquote, urljoin

from pyweb.errors import BadArgument, Unsupported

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
DECIMAL_PLACES = "x-decimal-places"
"""pyweb's own annotation: the most digits that a number is written with after its point."""

_MAX_PARTS = 5_000


@dataclass(eq=False)
class Subschema:
    """`type` is a set, in which "number" brings "integer" along, and `enum` is a dict by `json_key`."""

    path: str
    keywords: Keywords = field(default_factory=dict)
    derived: bool = True  # whether pyweb made it, so that it says nothing of what the schema's author intends

    def branches(self) -> list["Subschema"]:
        return [*self.keywords.get("anyOf", ()), *self.keywords.get("oneOf", ())]

    def member(self, name: str | None, matches: Callable[[str], bool]) -> list["Subschema"]:
        """What the value of a property must fit. `matches` says whether its name matches a pattern."""
        found = [each for pattern, each in self.keywords.get("patternProperties", {}).items() if matches(pattern)]
        if name in self.keywords.get("properties", ()):
            return [self.keywords["properties"][name], *found]
        return found or ([self.keywords["additionalProperties"]] if "additionalProperties" in self.keywords else [])

    def item(self, index: int) -> list["Subschema"]:
        """What an array's item must fit."""
        prefix: list[Subschema] = self.keywords.get("prefixItems", [])
        return prefix[index : index + 1] or ([self.keywords["items"]] if "items" in self.keywords else [])

    def unevaluated(self, holds: Callable[["Subschema"], bool]) -> "Subschema":
        """Its `unevaluated…` keywords as `additionalProperties` and `items`, given which branches a value fits."""
        applied, keywords = [self], Keywords()
        for each in applied:  # breadth first: the list grows during the loop
            inner = [*each.keywords.get("allOf", ()), *filter(holds, each.branches())]
            applied += [part for part in inner if part not in applied]

        def is_left(keyword: str, plain: str) -> bool:
            outermost = [each for each in applied if keyword in each.keywords] == [self]
            return outermost and not values_of(applied, plain)

        if is_left("unevaluatedProperties", "additionalProperties"):
            keywords["additionalProperties"] = self.keywords["unevaluatedProperties"]
            for keyword in "properties", "patternProperties":
                keywords[keyword] = {name: ANYTHING for names in values_of(applied, keyword) for name in names}
        if is_left("unevaluatedItems", "items"):
            keywords["items"] = self.keywords["unevaluatedItems"]
            keywords["prefixItems"] = [ANYTHING] * max(map(len, values_of(applied, "prefixItems")), default=0)
        return Subschema(self.path, keywords)


ANYTHING = Subschema("#")
IMPOSSIBLE = Subschema("#", {"type": frozenset()})


def values_of(schemas: Iterable[Subschema], keyword: str) -> list[Any]:
    return [each.keywords[keyword] for each in schemas if keyword in each.keywords]


def flattened(schemas: Iterable[Subschema]) -> list[Subschema]:
    """The schemas and all that their `allOf` brings in, each once, in the order in which their properties come."""
    found: dict[Subschema, None] = {}
    stack, seen = [(each, False) for each in reversed(list(schemas))], set()
    while stack:
        schema, opened = stack.pop()
        if opened or "allOf" not in schema.keywords:
            found[schema] = None
        elif schema not in seen:
            seen.add(schema)
            order = [keyword for keyword in schema.keywords if keyword in ("allOf", "properties")]
            inner = [(each, False) for each in reversed(schema.keywords["allOf"])]
            stack += [*inner, (schema, True)] if order[0] == "properties" else [(schema, True), *inner]
    return list(found)


def json_key(value: Any) -> Hashable:
    """A key that is equal for values that are equal in JSON, where 1 is 1.0 but is not true."""
    if isinstance(value, list):
        return tuple(map(json_key, value))
    if isinstance(value, dict):
        return frozenset((name, json_key(each)) for name, each in value.items())
    return (bool, value) if isinstance(value, bool) else value


def type_of(value: Any) -> str:
    return "integer" if is_whole(value) else next(name for name, kind in TYPES.items() if type(value) is kind)


def is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def is_whole(value: Any) -> bool:
    return is_number(value) and value % 1 == 0


def _are_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _are_types(value: Any) -> bool:
    names = [value] if isinstance(value, str) else value
    return _are_names(names) and set(names) <= set(TYPES)


def _is(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kinds)


_REFERENCES = "$ref", "$dynamicRef", "$recursiveRef"
_DEPENDENCIES = "dependencies", "dependentRequired", "dependentSchemas"
_COUNTS = [f"{side}{unit}" for side in ("min", "max") for unit in ("Length", "Items", "Properties", "Contains")]
_OF_ONE = [
    *("not", "if", "then", "else", "contains", "propertyNames"),
    *("additionalItems", "additionalProperties", "unevaluatedItems", "unevaluatedProperties"),
]
_OF_LIST = ["allOf", "anyOf", "oneOf", "prefixItems"]
_OF_DICT = ["properties", "patternProperties"]
_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "type": (f"one or a list of {', '.join(TYPES)}", _are_types),
    "const": ("any value", _is(object)),
    "required": ("a list of names", _are_names),
    "items": ("a schema, or a list of them", _is(dict, bool, list)),
    "uniqueItems": ("true or false", _is(bool)),
    "multipleOf": ("a number above 0", lambda value: is_number(value) and value > 0),
    **dict.fromkeys([*_REFERENCES, "format", "pattern"], ("a string", _is(str))),
    **dict.fromkeys(_OF_ONE, ("one schema", _is(dict, bool))),
    **dict.fromkeys(["enum", *_OF_LIST], ("a list", _is(list))),
    **dict.fromkeys([*_OF_DICT, *_DEPENDENCIES], ("an object", _is(dict))),
    **dict.fromkeys([*_COUNTS, DECIMAL_PLACES], ("a whole number, 0 or more", lambda n: is_whole(n) and n >= 0)),
    **dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], ("a finite number", is_number)),
}


def read_subschemas(root: Any) -> list[Subschema]:
    """The subschemas that bear on a value, with the root first. Raises an error if one is malformed."""
    reader = _Reader(root)
    found = [reader.read(root, "#", "")]
    for schema, reference, base in reader.references:  # The list grows during the loop.
        schema.keywords["allOf"].insert(0, reader.follow(reference, schema.path, base))
    found += reader.by_identity.values()
    _check_cycles(found)
    return found


class _Reader:
    def __init__(self, root: Any) -> None:
        declared = re.search(r"draft-0(\d)", str(root.get("$schema"))) if isinstance(root, dict) else None
        self._draft = int(declared[1]) if declared else 2020
        if self._draft < 3:
            raise Unsupported(f"the schema is of draft {self._draft}; rewrite it in draft 4 or a later one")
        self.references: list[tuple[Subschema, str, str]] = []
        self.by_identity: dict[int, Subschema] = {}
        self._leaves: dict[str, Subschema] = {}
        self._parts = 0
        self._named: dict[str, tuple[Any, str, str]] = {"": (root, "#", "")}  # by URI: a schema, its path, its base
        self._bases: dict[int, str] = {}  # for each schema with an $id, the URI that its references start from
        self._index(root, "#", "")

    def _index(self, schema: Any, path: str, base: str) -> None:
        """Finds the subschemas that have an `$id` or an anchor."""
        if not isinstance(schema, dict):
            return
        anchors = [schema.get("$anchor"), schema.get("$dynamicAnchor")]
        if isinstance(own := schema.get("id" if self._draft <= 4 else "$id"), str) and not self._is_bare(schema):
            uri, _, anchor = _joined(base, own).partition("#")
            anchors.append(anchor)
            if uri != base:
                base = self._bases[id(schema)] = uri
                self._named.setdefault(base, (schema, path, base))
        for anchor in filter(None, anchors):
            self._named.setdefault(f"{base}#{anchor}", (schema, path, base))
        for step, child in _children(schema):
            self._index(child, f"{path}/{step}", base)

    def _is_bare(self, schema: Keywords) -> bool:
        """Up to draft 7, whatever is beside a `$ref` is ignored."""
        return self._draft <= 7 and "$ref" in schema

    def follow(self, reference: str, path: str, base: str) -> Subschema:
        where = f"the schema's $ref {reference!r:.200} at {path!r:.200}"
        uri, _, fragment = _joined(base, reference).partition("#")
        anchor, *steps = unquote(fragment).split("/")
        if uri not in self._named:
            raise Unsupported(f"{where} is not a path within it; put its target in $defs, and use '#/$defs/name'")
        try:
            target, path, base = self._named[f"{uri}#{anchor}" if anchor else uri]
            for step in steps:
                members = dict(enumerate(target)) if isinstance(target, list) else target
                target = members[int(step) if members is not target else step.replace("~1", "/").replace("~0", "~")]
                path, base = f"{path}/{step}", self._bases.get(id(target), base)
        except (KeyError, TypeError, ValueError):
            raise BadArgument(f"{where} points at nothing; define it, or correct the path") from None
        return self.read(target, path, base)

    def read(self, schema: Any, path: str, base: str) -> Subschema:
        if id(schema) in self.by_identity:
            return self.by_identity[id(schema)]
        self._parts += 1
        if self._parts > _MAX_PARTS:
            raise Unsupported(f"the schema has over {_MAX_PARTS:,} parts; make it smaller")
        if isinstance(schema, bool):
            return ANYTHING if schema else IMPOSSIBLE
        if not isinstance(schema, dict):
            raise BadArgument(f"the schema at {path!r:.200} must be an object, true or false, not {schema!r:.60}")
        if self._draft == 3 and (old := sorted(schema.keys() & {"extends", "disallow", "divisibleBy"})):
            raise Unsupported(f"the schema at {path!r:.200} has draft 3's {old[0]!r}; rewrite it in a later draft")
        given = _checked({"$ref": schema["$ref"]} if self._is_bare(schema) else schema, path)
        read = Subschema(path, derived=False)
        if all(isinstance(value, str | int | float) for value in given.values()) and given.keys().isdisjoint(
            _REFERENCES
        ):
            read = self._leaves.setdefault(repr(given), read)  # Equal leaves are compiled once.
        if not read.keywords:
            self._fill(read, given, self._bases.get(id(schema), base))
            if isinstance(discriminator := schema.get("discriminator"), dict) and read.branches():
                read.keywords["discriminator"] = discriminator.get("propertyName")
        self.by_identity[id(schema)] = read
        return read

    def _fill(self, schema: Subschema, given: Keywords, base: str) -> None:
        def child(value: Any, *steps: object) -> Subschema:
            return self.read(value, "/".join(map(str, (schema.path, *steps))), base)

        def derived(keywords: Keywords) -> Subschema:
            return Subschema(schema.path, keywords)

        def require(*others: Subschema) -> None:
            keywords.setdefault("allOf", []).extend(others)

        keywords, is_tuple = schema.keywords, isinstance(given.get("items"), list)
        for keyword, value in given.items():
            if keyword == "type":
                names = {value} if isinstance(value, str) else set(value)
                keywords["type"] = frozenset(names | {"integer"} if "number" in names else names)
            elif keyword in ("enum", "const"):
                listed = {json_key(each): each for each in (value if keyword == "enum" else [value])}
                keywords["enum"] = {key: listed[key] for key in listed if key in keywords.get("enum", listed)}
            elif keyword in _REFERENCES:
                if keyword != "$ref" and len(self._bases) > 1:
                    raise Unsupported(f"the schema's {keyword} at {schema.path!r:.200} crosses an $id; use $ref")
                require()
                self.references.append((schema, value, base))
            elif keyword in _OF_LIST or (keyword == "items" and is_tuple):
                children = (child(each, keyword, index) for index, each in enumerate(value))
                keywords.setdefault("prefixItems" if keyword == "items" else keyword, []).extend(children)
            elif keyword in _OF_DICT:
                keywords[keyword] = {name: child(each, keyword, name) for name, each in value.items()}
            elif keyword in _DEPENDENCIES:
                for name, each in value.items():
                    needs = derived({"required": each}) if _are_names(each) else child(each, keyword, name)
                    present = derived({"type": frozenset({"object"}), "required": [name], "allOf": [needs]})
                    require(derived({"anyOf": [derived({"properties": {name: IMPOSSIBLE}}), present]}))
            elif keyword == "if" and given.keys() & {"then", "else"}:
                test, then, otherwise = (child(given.get(each, True), each) for each in ("if", "then", "else"))
                branches = derived({"allOf": [test, then]}), derived({"not": test, "allOf": [otherwise]})
                require(derived({"anyOf": branches}))
            elif keyword == "additionalItems" and is_tuple:
                keywords["items"] = child(value, keyword)
            elif keyword not in ("if", "then", "else", "additionalItems"):
                is_schema = keyword in _OF_ONE or keyword == "items"
                keywords[keyword] = child(value, keyword) if is_schema else int(value) if is_whole(value) else value


def _checked(schema: Keywords, path: str) -> Keywords:
    """The keywords that JSON Schema defines, once each has been found to have a value of the right kind."""
    kept = {keyword: value for keyword, value in schema.items() if keyword in _EXPECTED}
    for plain, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if isinstance(kept.get(exclusive), bool) and kept.pop(exclusive):  # Draft 4's is a flag on the plain bound.
            kept[exclusive] = kept.pop(plain, True)
    for keyword, value in kept.items():
        expected, check = _EXPECTED[keyword]
        if not check(value):
            raise BadArgument(
                f"the schema's keyword {keyword!r} at {path!r:.200} must be {expected}, not {value!r:.60}"
            )
    return kept


def _children(schema: Keywords) -> Iterator[tuple[str, Any]]:
    """Whatever stands where a subschema may, with the steps that lead to it."""
    for keyword, value in schema.items():
        if isinstance(value, list) and keyword in ("items", *_OF_LIST):
            yield from ((f"{keyword}/{index}", each) for index, each in enumerate(value))
        elif isinstance(value, dict) and keyword in ("$defs", "definitions", *_OF_DICT, *_DEPENDENCIES):
            yield from ((f"{keyword}/{name}", each) for name, each in value.items())
        elif keyword == "items" or keyword in _OF_ONE:
            yield keyword, value


def _joined(base: str, reference: str) -> str:
    try:
        # `urljoin` would drop a base such as a URN, which has no path.
        return base + reference if reference.startswith("#") else urljoin(base, reference)
    except ValueError as error:
        raise BadArgument(f"the schema's URI {reference!r:.200} is malformed ({error}); correct it") from None


def _check_cycles(schemas: list[Subschema]) -> None:
    graph: dict[Subschema, list[Subschema]] = {}
    for schema in (queue := list(schemas)):  # The list grows during the loop, by the derived schemas.
        inner = [*schema.keywords.get("allOf", ()), *schema.branches(), *values_of([schema], "not")]
        if inner and schema not in graph:
            graph[schema] = inner
            queue += inner
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        where = f"the schema at {error.args[1][0].path!r:.200}"
        raise BadArgument(f"{where} is a $ref to itself; recursion must pass through an array or an object") from None
