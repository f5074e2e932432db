"""Validates a value against a schema: the constants that a schema lists, and a reply under `enforce="supported"`.

The `jsonschema` package needs a compiled extension, which every page would have to download.
"""

import operator
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from fractions import Fraction
from functools import cache, partial
from typing import Any

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar.automata import Pattern, automaton
from pyweb.text.grammar.keywords import IMPOSSIBLE, Subschema, flattened, json_key, type_of
from pyweb.text.grammar.strings import FORMATS

Search = Callable[[str, str], bool]
"""Whether a text (the first argument) contains a match of a pattern (the second)."""

_Fault = tuple[str, str]  # the JSON pointer to a part of a value, and what that part breaks

BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}
SIZES = {"string": "Length", "array": "Items", "object": "Properties"}


def surely_matches(text: str, pattern: str) -> bool:
    return automaton(frozenset({Pattern(pattern)})).matches(text)


def possibly_matches(text: str, pattern: str) -> bool:
    # The dialects agree on printable ASCII.
    if text.isascii() and text.isprintable():
        return surely_matches(text, pattern)
    return not automaton(frozenset({Pattern(pattern, wanted=False)})).matches(text)


def backtracking_search(text: str, pattern: str) -> bool:
    """Leaves a pattern that has no automaton to Python's `re`, which may take exponential time."""
    try:
        return surely_matches(text, pattern)
    except Unsupported:
        if not _compiles(pattern):
            raise Unsupported(f"Python cannot read the regular expression {pattern!r:.80}; rewrite it") from None
        return re.search(pattern, text) is not None


def _compiles(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError):
        return False
    return True


def _index_branches(union: Subschema, keyword: str) -> tuple[dict[Hashable, list[Subschema]], list[Subschema]]:
    """The branches by the constants that they list, and those that list none. A union may have thousands."""
    by_constant: dict[Hashable, list[Subschema]] = {}
    for branch in union.keywords[keyword]:
        for key in branch.keywords.get("enum", ()):
            by_constant.setdefault(key, []).append(branch)
    return by_constant, [branch for branch in union.keywords[keyword] if "enum" not in branch.keywords]


class Validator:
    """Checks values. It caches each verdict, so that a subschema with many references is checked once."""

    def __init__(self, search: Search, checks_formats: bool = True) -> None:
        self._search, self._checks_formats = search, checks_formats
        self._verdicts: dict[tuple[int, Subschema], tuple[Any, _Fault | None]] = {}
        self._indexed = cache(_index_branches)

    def fits(self, value: Any, schema: Subschema) -> bool:
        return self.fault(value, schema) is None

    def fault(self, value: Any, schema: Subschema) -> _Fault | None:
        if (key := (id(value), schema)) not in self._verdicts:
            faults = (fault for each in flattened([schema]) for fault in self._faults(value, each))
            self._verdicts[key] = value, next(faults, None)  # Holding the value keeps its id from being reused.
        return self._verdicts[key][1]

    def _faults(self, value: Any, schema: Subschema) -> Iterator[_Fault]:
        kind = type_of(value)
        for keyword, wanted in schema.keywords.items():
            if not self._meets(value, kind, keyword, wanted, schema):
                yield "", "is not allowed" if schema is IMPOSSIBLE else f"breaks {keyword!r} at {schema.path!r:.200}"
        if kind not in ("array", "object"):
            return
        steps: Iterable[tuple[Any, Any]] = value.items() if kind == "object" else enumerate(value)
        for step, each in steps:
            for part in schema.member(step, partial(self._search, step)) if kind == "object" else schema.item(step):
                if fault := self.fault(each, part):
                    yield f"/{step}{fault[0]}", fault[1]
        if schema.keywords.keys() & {"unevaluatedProperties", "unevaluatedItems"}:
            yield from self._faults(value, schema.unevaluated(partial(self.fits, value)))

    def _meets(self, value: Any, kind: str, keyword: str, wanted: Any, schema: Subschema) -> bool:
        match keyword, kind:
            case "type", _:
                return kind in wanted
            case "enum", _:
                return json_key(value) in wanted
            case "not", _:
                return not self.fits(value, wanted)
            case "anyOf" | "oneOf", _:
                by_constant, others = self._indexed(schema, keyword)
                count = sum(self.fits(value, each) for each in [*by_constant.get(json_key(value), ()), *others])
                return count == 1 or (count > 1 and keyword == "anyOf")
            case "multipleOf", "integer" | "number":
                return Fraction(repr(value)) % Fraction(repr(wanted)) == 0
            case _, "integer" | "number" if keyword in BOUNDS:
                return bool(BOUNDS[keyword](value, wanted))
            case "pattern", "string":
                return self._search(value, wanted)
            case "format", "string" if self._checks_formats and wanted in FORMATS:
                return automaton(FORMATS[wanted]).matches(value)
            case "format", "string" if self._checks_formats and wanted == "regex":
                return _compiles(value)
            case "uniqueItems", "array":
                return not wanted or len(set(map(json_key, value))) == len(value)
            case "contains", "array":
                count = sum(self.fits(each, wanted) for each in value)
                return bool(schema.keywords.get("minContains", 1) <= count <= schema.keywords.get("maxContains", count))
            case "required", "object":
                return all(name in value for name in wanted)
            case "propertyNames", "object":
                return all(self.fits(name, wanted) for name in value)
            case _ if keyword[3:] == SIZES.get(kind):
                return bool(len(value) >= wanted if keyword.startswith("min") else len(value) <= wanted)
        return True


def check_patterns(schemas: list[Subschema], search: Search = backtracking_search) -> None:
    """Raises an error for a pattern that `search` could not try, before a reply is made in vain."""
    for schema in schemas:
        keywords = schema.keywords
        for pattern in [*keywords.get("patternProperties", ()), *filter(None, [keywords.get("pattern")])]:
            try:
                search("", pattern)
            except (BadArgument, Unsupported) as error:
                raise type(error)(f"in the schema at {schema.path!r:.200}, {error}") from None
