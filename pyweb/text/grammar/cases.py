"""Multiplies out `allOf`, `anyOf`, `oneOf` and `not`, into cases that have only plain keywords left to merge.

A value must fit one branch of a `oneOf` and fail the others. Branches that cannot overlap need no more work.
Otherwise, as under `not`, there is a case for each way to fail, such as lacking a required property.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

from pyweb.errors import Unsupported
from pyweb.text.grammar.automata import Pattern
from pyweb.text.grammar.keywords import (
    IMPOSSIBLE,
    TYPES,
    Keywords,
    Subschema,
    flattened,
    is_number,
    type_of,
    values_of,
)
from pyweb.text.grammar.strings import FORMATS
from pyweb.text.grammar.validation import BOUNDS, SIZES, possibly_matches, surely_matches

Case = tuple[Subschema, ...]
"""Subschemas whose plain keywords a value must all meet."""

_KEYWORDS_OF = {
    "number": {*BOUNDS, "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {
        *("properties", "patternProperties", "additionalProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties"),
    },
}
_OPPOSITES = {"minimum": "exclusiveMaximum", "maximum": "exclusiveMinimum"}
_OPPOSITES |= {opposite: keyword for keyword, opposite in _OPPOSITES.items()}
_NOT_NEGATED = {"multipleOf", "uniqueItems", "contains", "propertyNames", "unevaluatedProperties", "unevaluatedItems"}
_NUMBER, _STRING, _ARRAY, _OBJECT = map(frozenset, (["number", "integer"], ["string"], ["array"], ["object"]))
_MAX_PROOF_DEPTH = 8  # how many objects deep a contradiction is looked for


def allowed_types(case: Case) -> frozenset[str]:
    return frozenset(TYPES).intersection(*values_of(case, "type"))


def written_types(case: Case) -> frozenset[str]:
    """With no `type`, any type would be valid, but the author surely means the one that the keywords apply to."""
    own = [each for each in case if not each.derived]
    if values_of(own, "type"):
        return allowed_types(case)
    meant = {name for name, keywords in _KEYWORDS_OF.items() for each in own if not keywords.isdisjoint(each.keywords)}
    return allowed_types(case) & (meant | _NUMBER if "number" in meant else meant) or allowed_types(case)


def constants(case: Case) -> dict[Hashable, Any] | None:
    """The values of the right type that every `enum` lists, or None if there is no `enum`."""
    if not (enums := values_of(case, "enum")):
        return None
    types, (first, *others) = allowed_types(case), enums
    return {key: each for key, each in first.items() if type_of(each) in types and all(key in it for it in others)}


def size_limits(case: Case, kind: str) -> tuple[int, int | None]:
    least, most = (values_of(case, side + SIZES[kind]) for side in ("min", "max"))
    return max(least, default=0), min(most, default=None)


def required_names(case: Case) -> list[str]:
    return [name for names in values_of(case, "required") for name in names]


def listed_names(case: Case) -> list[str]:
    return list(
        dict.fromkeys([*(name for each in values_of(case, "properties") for name in each), *required_names(case)])
    )


def is_closed(case: Case) -> bool:
    """Unlike in JSON Schema, listing `properties` rules out others by default, or the model would invent some."""
    return not values_of(case, "additionalProperties") and any(
        "properties" in each.keywords and not each.derived for each in case
    )


def member_parts(case: Case, name: str) -> tuple[list[Subschema], list[Subschema]]:
    """What a property's value must fit in every dialect of the patterns, and what it must fit in any."""
    sure, possible = (
        [part for each in case for part in each.member(name, partial(search, name))]
        for search in (surely_matches, possibly_matches)
    )
    return [part for part in sure if part in possible], sure + possible


def other_than(names: Iterable[str]) -> Pattern:
    return Pattern("|".join(map(re.escape, names)), wanted=False, whole=True)


class _Partial(NamedTuple):
    """A case that still has subschemas to add, unions to choose from, or schemas to exclude."""

    case: Case
    adding: Sequence[Subschema]
    unions: tuple[tuple[Subschema, str], ...] = ()  # each still needs a branch chosen for this keyword
    excluded: tuple[Subschema, ...] = ()  # a value must fail each of these


class Splitter:
    """Splits the subschemas of one schema into cases.

    `spend` is told of the work done, and `refuse` of a subschema that a value cannot be made to fail. Unless `exact`,
    `oneOf` is read as `anyOf`, and `not`, `if` and the dependencies are left out, which allows too much.
    """

    def __init__(self, spend: Callable[[int], None], refuse: Callable[[Unsupported], None], exact: bool) -> None:
        self._spend, self._refuse, self._exact = spend, refuse, exact
        self._possible: dict[tuple[Subschema, ...], bool] = {}
        self._proof_depth = 0
        # A recursive schema has finitely many cases only if each subschema has one negation.
        self._negation = cache(lambda schema: Subschema(schema.path, {"not": schema}))
        self._tags_of = cache(lambda schema: self._tags(self._expand(_Partial((), [schema]), exact=False)))

    def cases(self, parts: Sequence[Subschema]) -> Iterator[Case]:
        """Cases whose values fit all of `parts`, except that the constants of an `enum` must still be validated."""
        for case in self._expand(_Partial((), parts), self._exact):
            unevaluating = (
                each for each in case if each.keywords.keys() & {"unevaluatedProperties", "unevaluatedItems"}
            )
            yield *case, *(each.unevaluated(case.__contains__) for each in unevaluating)

    def _expand(self, start: _Partial, exact: bool) -> Iterator[Case]:
        stack = [start]
        while stack:
            case, adding, unions, excluded = current = stack.pop()
            known = set(case)
            added = [each for each in flattened(adding) if each not in known]
            case, excluded = (*case, *added), (*excluded, *values_of(added, "not"))
            unions += tuple(
                (each, keyword)
                for each in added
                for keyword in ("anyOf", "oneOf")
                if keyword in each.keywords and (self._exact or not each.derived)
            )
            self._spend(10 + 2 * len(case))
            if (current is not start or not exact) and self._contradicts(case):
                continue
            if unions:
                schema, keyword = unions[0]
                branches = schema.keywords[keyword]
                for index in reversed(range(len(branches))):
                    others = [*branches[:index], *branches[index + 1 :]] if exact and keyword == "oneOf" else []
                    stack.append(_Partial(case, [branches[index]], unions[1:], (*excluded, *others)))
            elif excluded and exact and not values_of(case, "enum"):
                case, excluded = self._set_apart(case, excluded)
                ways = self._ways_to_fail(case, excluded[0]) if excluded else [[]]
                stack += (_Partial(case, way, (), excluded[1:]) for way in reversed(ways))
            else:
                yield case

    def _may_fit(self, case: Case, adding: Sequence[Subschema]) -> bool:
        """False only if no value of the case fits these too."""
        return any(True for _ in self._expand(_Partial(case, adding), exact=False))

    def _contradicts(self, case: Case) -> bool:
        if (listed := constants(case)) is not None:
            self._spend(len(values_of(case, "enum")[0]))
            return not listed
        return not any(self._allows(case, kind) for kind in allowed_types(case))

    def _allows(self, case: Case, kind: str) -> bool:
        if kind in _NUMBER:
            lower, upper = (
                [(each, name) for name in BOUNDS if side in name.lower() for each in values_of(case, name)]
                for side in ("minimum", "maximum")
            )
            return all(
                BOUNDS[under](high, low) and BOUNDS[over](low, high) for low, under in lower for high, over in upper
            )
        if kind not in SIZES:
            return True
        least, most = size_limits(case, kind)
        if most is not None and least > most:
            return False
        return kind != "object" or all(self._is_possible(self._parts(case, name)) for name in required_names(case))

    def _parts(self, case: Case, name: str) -> tuple[Subschema, ...]:
        """What a property must surely fit. It leaves out the patterns that have no automaton."""
        self._spend(2 * len(case))
        try:
            return tuple(member_parts(case, name)[0])
        except Unsupported as error:
            self._refuse(error)
            return ()

    def _is_possible(self, parts: tuple[Subschema, ...]) -> bool:
        if parts not in self._possible and self._proof_depth < _MAX_PROOF_DEPTH:
            self._possible[parts] = True  # A recursive reference proves nothing.
            self._proof_depth += 1
            self._possible[parts] = self._may_fit((), parts)
            self._proof_depth -= 1
        return self._possible.get(parts, True)

    def _tags(self, cases: Iterable[Case]) -> dict[str, set[Hashable]]:
        """The properties that can only have certain constants in every one of the cases, with those constants."""
        found = []
        for case in cases:
            listed = {name: constants(tuple(flattened(self._parts(case, name)))) for name in listed_names(case)}
            found.append({name: set(each) for name, each in listed.items() if each})
        shared = [name for name in found[0] if all(name in each for each in found)] if found else []
        return {name: set().union(*(each[name] for each in found)) for name in shared}

    def _set_apart(self, case: Case, excluded: tuple[Subschema, ...]) -> tuple[Case, tuple[Subschema, ...]]:
        """Fixes the case's types, and requires the constant properties (tags) that tell it from excluded objects.

        Returns the new case, and the excluded schemas that its values may still fit.
        """
        types, required, others = written_types(case), required_names(case), []
        tags, needed = self._tags([case]) if types == _OBJECT else {}, []
        discriminators = values_of(case, "discriminator")
        preferred = sorted(tags, key=lambda name: (name not in discriminators, name not in required))
        self._spend(len(excluded) // 2)
        for other in excluded:
            theirs = self._tags_of(other) if tags else {}
            tag = next((name for name in preferred if name in theirs and tags[name].isdisjoint(theirs[name])), None)
            if tag is None:
                others.append(other)
            elif tag not in needed:
                needed.append(tag)
        case = (*case, Subschema(case[0].path, {"type": types, "required": needed}))
        return case, tuple(other for other in others if self._may_fit(case, [other]))

    def _ways_to_fail(self, case: Case, other: Subschema) -> list[list[Subschema]]:
        """Alternatives, each of which makes a value of the case fail `other`."""
        parts = tuple(flattened([other]))
        if allowed_types(case) == _OBJECT and is_closed(case):
            for name in sorted(set(required_names(parts)).difference(listed_names(case))):
                return [[Subschema(other.path, {"properties": {name: IMPOSSIBLE}})]]  # It is never written anyway.
        failures = [failure for each in parts for failure in self._failures(case, each)]
        ways = [[Subschema(other.path, each)] for each in failures if each is not None]
        ways = [way for way in ways if self._may_fit(case, way)]
        if None in failures and not ways:
            self._refuse(
                Unsupported(
                    f"a reply cannot be kept from fitting the schema at {other.path!r:.200}, as 'oneOf', 'not' or 'if' "
                    "asks; use anyOf, or give each branch its own type or constant"
                )
            )
            return [[]]
        return ways

    def _failures(self, case: Case, schema: Subschema) -> Iterator[Keywords | None]:
        """The ways to break one of the schema's own keywords. None stands for those that pyweb does not write."""
        types = allowed_types(case)
        for keyword, value in schema.keywords.items():
            if keyword == "type":
                yield {"type": types - value - {"number"} if "integer" in value else types - value}
                if "number" in types - value and "integer" in value:
                    yield None
            elif keyword == "enum":
                yield from _other_values(list(value.values()), types)
            elif keyword == "not":
                yield {"allOf": [value]}
            elif keyword in ("anyOf", "oneOf"):
                yield {"allOf": list(map(self._negation, value))}
                if keyword == "oneOf":  # A value may also fit two branches.
                    yield None
            elif keyword in BOUNDS:
                yield {"type": _NUMBER, _OPPOSITES[keyword]: value}
            elif kind := next((kind for kind, unit in SIZES.items() if keyword[3:] == unit), None):
                flipped = {f"max{SIZES[kind]}": value - 1} if keyword[:3] == "min" else {f"min{SIZES[kind]}": value + 1}
                yield {"type": frozenset({kind}), **flipped}
            elif keyword == "pattern":
                yield {"type": _STRING, "avoided": Pattern(value, wanted=False)}
            elif keyword == "required":
                yield from ({"type": _OBJECT, "properties": {name: IMPOSSIBLE}} for name in value)
            elif (keyword in _NOT_NEGATED and value) or (keyword == "format" and value in (*FORMATS, "regex")):
                yield None
        if "array" in types:
            for index in range(len(schema.keywords.get("prefixItems", ())) + ("items" in schema.keywords)):
                prefix = [*[Subschema(schema.path)] * index, self._negation(*schema.item(index))]
                yield {"type": _ARRAY, "minItems": index + 1, "prefixItems": prefix}
        if "object" in types:
            names = listed_names(case if is_closed(case) else (*case, schema))
            for name in names:
                for part in self._parts((schema,), name):
                    yield {"type": _OBJECT, "required": [name], "properties": {name: self._negation(part)}}
            unlisted = schema.keywords.get("properties", {}).keys() - names
            if unlisted or schema.keywords.keys() & {"additionalProperties", "patternProperties"}:
                yield None


def _other_values(values: list[Any], types: frozenset[str]) -> Iterator[Keywords | None]:
    """The ways to be none of these values."""
    kinds = {"number" if is_number(each) else type_of(each) for each in values}
    yield {"type": types - kinds - _NUMBER if "number" in kinds else types - kinds}
    if "boolean" in kinds:
        yield {"enum": {(bool, each): each for each in (True, False)}}  # Constants are validated in the end.
    if "string" in kinds:
        yield {"type": _STRING, "avoided": other_than(each for each in values if isinstance(each, str))}
    if numbers := sorted(filter(is_number, values)):
        yield {"type": _NUMBER, "exclusiveMaximum": numbers[0]}
        yield from (
            {"type": _NUMBER, "exclusiveMinimum": low, "exclusiveMaximum": high} for low, high in pairwise(numbers)
        )
        yield {"type": _NUMBER, "exclusiveMinimum": numbers[-1]}
    if kinds & types & {"array", "object"}:
        yield None
