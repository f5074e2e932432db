"""A JSON Schema as a rule."""

import json
from collections.abc import Callable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pyweb.errors import BadArgument, Unsupported
from pyweb.grammar.rules import Deferred, Rule, choice
from pyweb.grammar.schema_reader import SchemaReader
from pyweb.grammar.shapes import DEEPEST, INDENTS, JsonValue, Layout
from pyweb.grammar.unions import tagged_objects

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
