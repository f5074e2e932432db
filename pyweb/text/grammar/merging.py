"""Merges the keywords of each case of a schema, into a graph of the JSON values that may be written."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import product
from typing import Any

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar import numbers
from pyweb.text.grammar.automata import MAX_WORK, Automaton, Pattern, automaton
from pyweb.text.grammar.cases import (
    Case,
    Splitter,
    allowed_types,
    constants,
    is_closed,
    listed_names,
    member_parts,
    other_than,
    required_names,
    size_limits,
    written_types,
)
from pyweb.text.grammar.json_rules import Array, DistinctArray, JsonValue, Object, to_json
from pyweb.text.grammar.keywords import ANYTHING, DECIMAL_PLACES, IMPOSSIBLE, Subschema, json_key, values_of
from pyweb.text.grammar.numbers import Bound
from pyweb.text.grammar.rules import NOTHING, Rule, choice, literals
from pyweb.text.grammar.strings import FORMATS, String
from pyweb.text.grammar.validation import Validator, possibly_matches, surely_matches

_MAX_SCHEMA_WORK = 5 * MAX_WORK  # in the automata's units of work, each a microsecond or two
_MAX_DISTINCT = 256  # constants in an array under `uniqueItems`
_A_STRING = Subschema("#", {"type": frozenset({"string"})})


class TooComplex(Exception):
    """The schema's cases and automata take too long to build."""


class Merger:
    """If it is `lenient`, it leaves out what it cannot enforce. `exact` is as for a `Splitter`."""

    def __init__(self, lenient: bool, exact: bool) -> None:
        self.values: list[JsonValue] = []
        self._lenient, self._work = lenient, 0
        self._splitter = Splitter(self._spend, self._refuse, exact)
        self._by_parts: dict[frozenset[Subschema], JsonValue] = {}
        self._unfilled: list[tuple[JsonValue, Sequence[Subschema]]] = []
        self._automata: set[Automaton] = set()
        # Validators differ on some characters, and many ignore `format`. A constant must suit them all.
        self._validators = Validator(surely_matches), Validator(possibly_matches, checks_formats=False)

    def merge(self, root: Subschema) -> JsonValue:
        whole = self._value([root])
        for value, parts in self._unfilled:  # breadth first: the list grows during the loop
            cases = list(self._splitter.cases(parts))
            if len(cases) != 1:
                value.alternatives = [self._new(value.path) for _ in cases]
            for each, case in zip(value.alternatives or [value], cases, strict=False):
                self._fill(each, case, parts)
        return whole

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _MAX_SCHEMA_WORK:
            raise TooComplex

    def _refuse(self, error: Unsupported) -> None:
        if not self._lenient:
            raise Unsupported(f'{error}, or use enforce="supported"') from None

    def _refuse_keyword(self, keyword: str, case: Case, problem: str) -> None:
        self._refuse(Unsupported(f"the schema's keyword {keyword!r} at {_path_of(keyword, case)!r:.200} {problem}"))

    @contextmanager
    def _reading_patterns(self, keyword: str, case: Case) -> Iterator[None]:
        """Says where a pattern is at fault. If lenient, one that cannot be enforced only ends the block."""
        try:
            yield
        except (BadArgument, Unsupported) as error:
            message = f"for the schema's keyword {keyword!r} at {_path_of(keyword, case)!r:.200}, {error}"
            if isinstance(error, BadArgument):
                raise BadArgument(message) from None
            self._refuse(Unsupported(message))

    def _new(self, path: str) -> JsonValue:
        self._spend(20)
        self.values.append(JsonValue(path))
        return self.values[-1]

    def _value(self, parts: Iterable[Subschema]) -> JsonValue:
        """The values that fit all of these."""
        self._spend(5)
        kept = [part for part in dict.fromkeys(parts) if part.keywords] or [ANYTHING]
        if (key := frozenset(kept)) not in self._by_parts:
            self._by_parts[key] = self._new(kept[0].path)
            self._unfilled.append((self._by_parts[key], kept))
        return self._by_parts[key]

    def _fill(self, value: JsonValue, case: Case, parts: Sequence[Subschema]) -> None:
        if (listed := constants(case)) is not None:
            _set_constants(value, self._valid(list(listed.values()), parts, case))
            return
        types = written_types(case)
        words = [b"null"] * ("null" in types) + [b"true", b"false"] * ("boolean" in types)
        value.string = self._string(case) if "string" in types else None
        value.scalars = choice(
            literals(words),
            self._number(case, "number" not in types) if "integer" in types else NOTHING,
            value.string.as_json() if value.string else NOTHING,
        )
        if "array" in types:
            value.containers += self._array(case)
        if "object" in types:
            value.containers += self._object(case)

    def _valid(self, values: list[Any], parts: Sequence[Subschema], case: Case) -> list[Any]:
        self._spend(len(values) * len(parts))
        with self._reading_patterns("enum", case):
            return [
                each for each in values if all(it.fits(each, part) for it, part in product(self._validators, parts))
            ]
        return values

    def _number(self, case: Case, whole: bool) -> Rule:
        lower, upper = (
            tuple(
                Bound(sign * each, keyword != plain)
                for keyword in (plain, exclusive)
                for each in values_of(case, keyword)
            )
            for sign, plain, exclusive in ((1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum"))
        )
        steps, places = values_of(case, "multipleOf"), values_of(case, DECIMAL_PLACES)
        fractions = [step for step in steps if step in numbers.EXACT_FRACTIONS]
        for step in (each for each in steps if isinstance(each, float) and each not in fractions):
            problem = "is enforced only as a whole number, or as 1/2, 1/4, 1/8 or 1/16; count in smaller units"
            self._refuse_keyword("multipleOf", case, problem)
            places.append(numbers.decimal_places(step))
        if whole or 0 in places or any(isinstance(step, int) for step in steps):
            return numbers.integer(lower, upper, math.lcm(*(step for step in steps if isinstance(step, int))))
        if fractions:
            return numbers.multiple_of_fraction(lower, upper, max(fractions))
        return numbers.number(lower, upper, min(places, default=None))

    def _string(self, case: Case, more: Iterable[Pattern] = ()) -> String | None:
        """The strings of the case that also meet `more`, which is always enforced, or None if there are none."""
        least, most = size_limits(case, "string")
        if "regex" in values_of(case, "format"):
            self._refuse_keyword("format", case, "is not enforced as 'regex'; remove it")
        formats = [pattern for name in values_of(case, "format") for pattern in FORMATS.get(name, ())]
        patterns = {*map(Pattern, values_of(case, "pattern")), *values_of(case, "avoided")}
        # If lenient, patterns that cannot be enforced are dropped, and then formats.
        for each in {*patterns, *formats, *more}, {*formats, *more}:
            with self._reading_patterns("pattern" if patterns else "format", case):
                return self._matching(frozenset(each), least, most)
        return self._matching(frozenset(more), least, most)

    def _matching(self, patterns: frozenset[Pattern], least: int, most: int | None) -> String | None:
        if most is not None and most < least:
            return None
        if not patterns:
            return String(least, most)
        if self._automaton(patterns).least < least:
            patterns |= {Pattern(f"^[\0-\U0010ffff]{{{least}}}")}
        shortest = self._automaton(patterns).least
        return String(least, most, patterns) if shortest < (math.inf if most is None else most + 1) else None

    def _automaton(self, patterns: frozenset[Pattern]) -> Automaton:
        if (found := automaton(patterns)) not in self._automata:
            self._automata.add(found)
            self._spend(found.work)
        return found

    def _array(self, case: Case) -> list[Array]:
        least, most = size_limits(case, "array")
        if most is not None and most < least:
            return []
        if values_of(case, "contains"):
            self._refuse_keyword("contains", case, "is not enforced; use prefixItems")
        count = max(map(len, values_of(case, "prefixItems")), default=0)
        parts = [[part for each in case for part in each.item(index)] for index in range(count + 1)]
        *prefix, items = map(self._value, parts)
        if any(values_of(case, "uniqueItems")) and (most is None or most > 1):
            listed, unlisted = self._constants(parts[-1])
            if not (prefix or unlisted or len(listed) > _MAX_DISTINCT):
                choices = [_set_constants(self._new(items.path), [each]) for each in listed]
                return [DistinctArray([], items, least, most, choices)] if least <= len(choices) else []
            problem = f"is enforced only for an enum of up to {_MAX_DISTINCT} values; remove it"
            self._refuse_keyword("uniqueItems", case, problem)
        return [Array(prefix, items, least, most)]

    def _constants(self, parts: Sequence[Subschema]) -> tuple[list[Any], list[Case]]:
        """The distinct constants that fit all of `parts`, and the cases that list none."""
        found: dict[Hashable, Any] = {}
        others = []
        for case in self._splitter.cases(parts):
            if (listed := constants(case)) is not None:
                found |= {json_key(each): each for each in self._valid(list(listed.values()), parts, case)}
            elif allowed_types(case):
                others.append(case)
        return list(found.values()), others

    def _object(self, case: Case) -> list[Object]:
        case = tuple(map(self._with_enforceable_patterns, case))
        names, required, (least, most) = listed_names(case), set(required_names(case)), size_limits(case, "object")
        naming = values_of(case, "propertyNames")
        choices, kinds_of_name = self._constants([_A_STRING, *naming]) if naming else ([], [()])
        if values_of(case, "patternProperties") or not is_closed(case):
            names = list(dict.fromkeys([*names, *choices]))
        else:
            kinds_of_name = []
        allowed = set(self._valid(names, naming, case) if naming else names)
        properties = [
            (name, self._value(member_parts(case, name)[1] if name in allowed else [IMPOSSIBLE])) for name in names
        ]
        others = []
        with self._reading_patterns("patternProperties", case):
            others = [each for kind in kinds_of_name for each in self._other_members(case, kind, names)]
        if most is not None and most < max(least, len(required)):
            return []
        if least > len(names) + bool(others):  # A model could repeat the name of an additional property.
            self._refuse_keyword("minProperties", case, "is enforced only up to the properties listed; list more")
            least = 0
        return [Object(properties, frozenset(required), others, least, most)]

    def _with_enforceable_patterns(self, schema: Subschema) -> Subschema:
        """If lenient, `patternProperties` that have no automaton give way to any additional property."""
        with self._reading_patterns("patternProperties", (schema,)):
            for source, wanted in product(schema.keywords.get("patternProperties", ()), (True, False)):
                self._automaton(frozenset({Pattern(source, wanted)}))
            return schema
        return replace(schema, keywords=schema.keywords | {"patternProperties": {}, "additionalProperties": ANYTHING})

    def _other_members(self, case: Case, naming: Case, listed: list[str]) -> Iterator[tuple[String, JsonValue]]:
        """The names and values of unlisted properties, for each set of `patternProperties` that a name can match."""
        regions: list[frozenset[Pattern]] = [frozenset()]
        for source in dict.fromkeys(source for each in values_of(case, "patternProperties") for source in each):
            halves = (region | {Pattern(source, wanted)} for region in regions for wanted in (True, False))
            regions = [half for half in halves if self._automaton(half).least < math.inf]
        for region in regions:
            matched = {pattern.source for pattern in region if pattern.wanted}
            parts = [part for each in case for part in each.member(None, matched.__contains__)]
            if IMPOSSIBLE in parts or (is_closed(case) and not matched):
                continue
            names = self._string(naming, region)
            if names and names != String():  # The layout keeps any other string from being a listed name.
                taken = [name for name in listed if not names.patterns or automaton(names.patterns).matches(name)]
                names = self._string(naming, [*region, other_than(taken)]) if taken else names
            if names:
                yield names, self._value(parts)


def _path_of(keyword: str, case: Case) -> str:
    return next((each.path for each in case if keyword in each.keywords), case[-1].path if case else "#")


def _set_constants(value: JsonValue, listed: list[Any]) -> JsonValue:
    try:
        value.constants, value.scalars = listed, literals(to_json(each).encode() for each in listed)
    except ValueError:
        raise BadArgument(f"the schema at {value.path!r:.200} lists a number that is not finite; remove it") from None
    return value
