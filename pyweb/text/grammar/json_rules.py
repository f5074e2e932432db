"""What a schema allows, and how that is written.

White space is the kind that `json.dumps` writes. An array or object is on one line, or has a line for each member.
Once the model has shown which, the rest of its white space is forced, and so is all the text between two values.

JSON numbers between bounds.

The values of `format` that are enforced, without their quotes. Dates and times are RFC 3339's, and all exist.
"""

import json
import math
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from pyweb.text.grammar.rules import (
    EMPTY,
    NOTHING,
    Deferred,
    Rule,
    choice,
    literal,
    one_byte,
    optional,
    repeat,
    scanned,
    sequence,
    words,
)
from pyweb.text.grammar.scanners import START, json_string, less

DIGITS = 20
"""The most before the point, and the most after it."""

_SCALE: int = 10**DIGITS
_EXPONENT = sequence(one_byte(b"eE"), optional(one_byte(b"+-")), repeat(one_byte(b"0123456789"), 1, 2))


@dataclass(frozen=True)
class Bound:
    """A lower bound. An upper one is a lower bound of the number's negative."""

    value: float
    exclusive: bool

    def least_integer(self) -> int:
        return math.floor(self.value) + 1 if self.exclusive else math.ceil(self.value)

    def least_decimal(self) -> int:
        """Times `_SCALE`. The bound must hold once the text has been rounded to a float."""
        least = float(max(-2 * _SCALE, min(self.value, 2 * _SCALE)))
        if least < self.value or (least == self.value and self.exclusive):
            least = math.nextafter(least, math.inf)
        return math.ceil(Fraction(repr(least)) * _SCALE)


def integer(lower: list[Bound], upper: list[Bound]) -> Rule:
    low, high = (max([1 - _SCALE, *(bound.least_integer() for bound in side)]) for side in (lower, upper))
    return choice(_unsigned(max(low, 0), -high, 0), sequence(literal("-"), _unsigned(max(high, 1), -low, 0)))


def number(lower: list[Bound], upper: list[Bound]) -> Rule:
    low, high = (max([1 - _SCALE**2, *(bound.least_decimal() for bound in side)]) for side in (lower, upper))
    negative = _unsigned(max(high, 0), -low, DIGITS) if low < 0 else NOTHING
    plain = choice(integer(lower, upper), _unsigned(max(low, 0), -high, DIGITS), sequence(literal("-"), negative))
    return plain if lower or upper else sequence(plain, optional(_EXPONENT))


def _unsigned(low: int, high: int, places: int) -> Rule:
    """From `low` to `high`, both counted in units of the last of `places` decimal places."""

    def spell(value: int) -> str:
        return f"{value // 10**places}.{value % 10**places:0{places}}" if places else str(value)

    options = []
    while low <= high:  # one length at a time
        last = min(high, 10 ** max(len(str(low)), places + 1) - 1)
        options.append(Deferred(between, (spell(low), spell(last))))
        low = last + 1
    return choice(*options)


def between(low: str, high: str, past_point: bool = False) -> Rule:
    """Digit by digit, between two texts of the same length and form."""
    if low[0] == ".":
        return sequence(literal("."), Deferred(between, (low[1:], high[1:], True)))

    def then(low: str, high: str) -> Rule:
        rest = Deferred(between, (low, high, past_point)) if low else EMPTY
        return optional(rest) if past_point and not low.strip("0") else rest

    if low[0] == high[0]:
        return sequence(literal(low[0]), then(low[1:], high[1:]))
    zeros, nines = ("".join(each if each == "." else digit for each in low[1:]) for digit in "09")
    digits: dict[Rule, list[int]] = {}
    for digit in range(ord(low[0]), ord(high[0]) + 1):
        rest = then(low[1:] if digit == ord(low[0]) else zeros, high[1:] if digit == ord(high[0]) else nines)
        digits.setdefault(rest, []).append(digit)
    return choice(*(sequence(one_byte(members), rest) for rest, members in digits.items()))


def _two_digits(*values: int) -> Rule:
    return words(b"%02d" % value for value in values)


def _hex(count: int) -> Rule:
    return repeat(one_byte(b"0123456789abcdefABCDEF"), count, count)


_DASH, _COLON = literal("-"), literal(":")
_FOURTH = _two_digits(*range(4, 100, 4))
_LEAP_YEAR = choice(sequence(between("00", "99"), _FOURTH), sequence(_FOURTH, literal("00")))
_MONTH_AND_DAY = choice(
    sequence(_two_digits(1, 3, 5, 7, 8, 10, 12), _DASH, between("01", "31")),
    sequence(_two_digits(4, 6, 9, 11), _DASH, between("01", "30")),
    sequence(_two_digits(2), _DASH, between("01", "28")),
)
_DATE = choice(sequence(between("0001", "9999"), _DASH, _MONTH_AND_DAY), sequence(_LEAP_YEAR, literal("-02-29")))
_CLOCK = sequence(between("00", "23"), _COLON, between("00", "59"))
_FRACTION = sequence(literal("."), repeat(between("0", "9"), 1, 6))
_OFFSET = choice(literal("Z"), sequence(one_byte(b"+-"), _CLOCK))
_TIME = sequence(_CLOCK, _COLON, between("00", "59"), optional(_FRACTION), _OFFSET)

STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": sequence(_DATE, literal("T"), _TIME),
    "uuid": sequence(_hex(8), _DASH, _hex(4), _DASH, _hex(4), _DASH, _hex(4), _DASH, _hex(12)),
}


DEEPEST = 64
"""How many arrays and objects may be open at once."""
INDENTS = (2, 4)


class Layout(NamedTuple):
    level: int
    """How many arrays and objects are open."""
    indent: int
    """Spaces for each level, or 0 on one line."""

    def line(self, level: int) -> str:
        return "\n" + " " * (self.indent * level) if self.indent else ""

    def separator(self) -> Rule:
        return literal("," + (self.line(self.level) or " "))

    def enclose(self, brackets: str, members: Rule, may_be_empty: bool) -> Rule:
        filled = sequence(literal(self.line(self.level)), members, literal(self.line(self.level - 1) + brackets[1]))
        return sequence(literal(brackets[0]), choice(filled, literal(brackets[1]) if may_be_empty else NOTHING))


class String(NamedTuple):
    least: int
    most: int | None
    format: Rule | None
    """What is between the quotes, if not just any text."""

    def rule(self) -> Rule:
        rest = sequence(self.format, literal('"')) if self.format else scanned(json_string(), self.least, self.most)
        return sequence(literal('"'), rest)


@dataclass(eq=False)
class JsonValue:
    """Any of its scalars, containers or alternatives."""

    path: str
    scalars: Rule = NOTHING
    containers: "list[Array | Object]" = field(default_factory=list)
    alternatives: "list[JsonValue]" = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)
    string: String | None = None
    """These two are among the scalars already, and are kept for whoever must look into those."""
    depth: float = math.inf
    """The least nesting that it can do with, once the whole schema has been read."""

    def least_depth(self) -> float:
        """Going by the `depth` of its parts so far."""
        if self.scalars is not NOTHING:
            return 0
        nested = (1 + max((part.depth for part in each.needed()), default=0) for each in self.containers)
        return min([*nested, *(each.depth for each in self.alternatives)], default=math.inf)

    def rule(self, layout: Layout) -> Rule:
        return Deferred(self._build, (layout,)) if layout.level + self.depth <= DEEPEST else NOTHING

    def _build(self, layout: Layout) -> Rule:
        inner = {Layout(layout.level + 1, indent) for indent in (0, layout.indent) if layout.level < DEEPEST}
        options = []
        for value in self.leaves():
            options += [value.scalars, *(container.rule(each) for container in value.containers for each in inner)]
        return choice(*options)

    def leaves(self) -> list["JsonValue"]:
        """What it may be, once all references and unions have been followed."""
        found, seen = [self], {self}
        for value in found:  # it grows meanwhile
            found += (each for each in dict.fromkeys(value.alternatives) if each not in seen)
            seen.update(value.alternatives)
        return [value for value in found if not value.alternatives]

    def objects(self) -> list["Object"]:
        """The objects that it may be, or none if it may also be anything else."""
        objects = []
        for leaf in self.leaves():
            match leaf.containers:
                case [Object() as only] if leaf.scalars is NOTHING:
                    objects.append(only)
                case _:
                    return []
        return objects


@dataclass(eq=False)
class Array:
    prefix: list[JsonValue]
    items: JsonValue
    least: int
    most: int | None

    def needed(self) -> list[JsonValue]:
        return [*self.prefix, self.items][: self.least]

    def rule(self, layout: Layout) -> Rule:
        first, *others = self.prefix[: self.most] or [self.items]
        count = 1 + len(others)
        item = sequence(layout.separator(), self.items.rule(layout))
        rest = repeat(item, max(self.least - count, 0), less(self.most, count))
        for index, value in reversed(list(enumerate(others, 1))):
            rest = sequence(layout.separator(), value.rule(layout), rest)
            rest = rest if index < self.least else optional(rest)
        return layout.enclose("[]", sequence(first.rule(layout), rest), self.least == 0)


@dataclass(eq=False)
class Object:
    """Its properties come in the schema's order, and any others after them."""

    properties: list[tuple[str, JsonValue]]
    required: frozenset[str]
    others: JsonValue

    def needed(self) -> list[JsonValue]:
        return [value for name, value in self.properties if name in self.required]

    def rule(self, layout: Layout) -> Rule:
        if any(value.rule(layout) is NOTHING for value in self.needed()):
            return NOTHING
        return layout.enclose("{}", self._members(0, layout), not self.required)

    def _members(self, start: int, layout: Layout) -> Rule:
        """One or more, from the property at `start` on."""
        options = []
        for index in range(start, len(self.properties)):
            name, value = self.properties[index]
            options.append(sequence(literal(spell(name) + ": "), value.rule(layout), self._more(index + 1, layout)))
            if name in self.required:
                return choice(*options)
        names = frozenset(spell(name)[1:].encode() for name, _ in self.properties)
        other = sequence(literal('"'), _name_except(names, START), literal(": "), self.others.rule(layout))
        return choice(*options, sequence(other, repeat(sequence(layout.separator(), other))))

    def _more(self, start: int, layout: Layout) -> Rule:
        more = sequence(layout.separator(), Deferred(self._members, (start, layout)))
        if start <= self._last_required:
            return more
        return optional(more) if DEEPEST - layout.level >= self._least_depths[start] else EMPTY

    @cached_property
    def by_name(self) -> dict[str, JsonValue]:
        return dict(self.properties)

    @cached_property
    def _last_required(self) -> int:
        return max((index for index, (name, _) in enumerate(self.properties) if name in self.required), default=-1)

    @cached_property
    def _least_depths(self) -> list[float]:
        """Of any member from each property on."""
        depths = [*(value.depth for _, value in self.properties), self.others.depth]
        return list(accumulate(reversed(depths), min))[::-1]


def spell(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _name_except(names: frozenset[bytes], phase: int) -> Rule:
    """The rest of a string that is none of `names`. No escape is allowed until it differs, as one could hide a name."""
    if not names:
        return scanned(json_string(), phase=phase)
    bytes_before: dict[Rule, list[int]] = {}
    for byte, (reached, _) in enumerate(json_string().moves[phase]):
        alike = frozenset(name[1:] for name in names if name[0] == byte)
        if byte != ord("\\") and b"" not in alike:
            rest = Deferred(_name_except, (alike, reached)) if alike else scanned(json_string(), phase=reached)
            bytes_before.setdefault(rest, []).append(byte)
    return choice(*(sequence(one_byte(members), rest) for rest, members in bytes_before.items()))
