"""Compiles a JSON Schema to a grammar rule, by way of a graph of the values that each subschema allows."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar.json_rules import MAX_DEPTH, JsonValue
from pyweb.text.grammar.keywords import read_subschemas
from pyweb.text.grammar.merging import Merger, TooComplex
from pyweb.text.grammar.rules import Lazy, Rule
from pyweb.text.grammar.validation import Validator, backtracking_search, check_patterns
from pyweb.text.limits import mapping_as_dict, nested_size

Schema = dict[str, Any] | bool
Enforce = Literal["all", "supported"]

_MAX_CHARACTERS = 200_000  # of a schema as compact JSON
_MAX_LEVELS = 100  # of nesting in that JSON
_TOO_LARGE = f"the schema is over {_MAX_CHARACTERS:,} characters of JSON; make it smaller"


def json_value(schema: Schema, enforce: Enforce = "all") -> Rule:
    """The rule for JSON that is valid under `schema`, with no white space around it."""
    return compiled(schema, JsonValue.as_json, enforce)


def compiled(schema: Schema, write: Callable[[JsonValue], Rule], enforce: Enforce) -> Rule:
    """The rule that `write` makes of the schema's values. Equal schemas give the same rule, and so share masks."""
    lazy = Lazy(_compile, (_serialize(schema), write, enforce))
    _ = lazy.rule  # built now, so that a bad schema fails at once
    return lazy


def _compile(text: str, write: Callable[[JsonValue], Rule], enforce: Enforce) -> Rule:
    return write(read_schema(json.loads(text), enforce))


def fault_finder(schema: Schema) -> Callable[[Any], str | None]:
    """A function that says how a value fails the schema, or returns None if it fits."""
    root = read_subschemas(json.loads(_serialize(schema)))[0]

    def find(value: Any) -> str | None:
        try:
            fault = Validator(backtracking_search).fault(value, root)
        except RecursionError:
            return "it is nested too deeply to check"
        return fault and f"{f'the value at {fault[0]!r:.200}' if fault[0] else 'it'} {fault[1]}"

    return find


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


def read_schema(schema: Schema, enforce: Enforce) -> JsonValue:
    """The values that the schema allows. Raises an error if nothing satisfies it, or if `enforce` cannot be met."""
    subschemas, lenient = read_subschemas(schema), enforce == "supported"
    if lenient:
        check_patterns(subschemas)
    for exact in (True, False) if lenient else (True,):
        with suppress(TooComplex, RecursionError):
            merger = Merger(lenient, exact)
            value = merger.merge(subschemas[0])
            break
    else:
        raise Unsupported("the schema's unions, conditions and patterns multiply into too many cases; simplify it")
    _find_depths(merger.values[::-1])
    if value.depth > MAX_DEPTH:
        raise BadArgument(
            f"no value can satisfy the schema at {_unsatisfiable_part(value).path!r:.200} within pyweb's limits on "
            "nesting and digits; check that what it requires is allowed, loosen its bounds, or let its recursion end"
        )
    return value


def _find_depths(values: list[JsonValue]) -> None:
    """Each union must come after its cases."""
    for depth in range(MAX_DEPTH + 1):
        for value in values:
            if value.least_depth() == depth:
                value.depth = depth
        values = [value for value in values if value.depth > depth]


def _unsatisfiable_part(value: JsonValue) -> JsonValue:
    """The innermost subschema that makes `value` unsatisfiable."""
    seen = set()
    while value not in seen:
        seen.add(value)
        parts = [*value.alternatives, *(part for container in value.containers for part in container.required_parts())]
        value = next((part for part in parts if part.depth > MAX_DEPTH), value)
    return value
