"""JSON as grammar rules: the values that a schema allows, numbers between bounds, and string formats.

White space is that of `json.dumps`: an array or object is on one line, or has a line for each member. Once the model
has shown which, the rest of its white space is forced, and so is all the text between two values.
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
    Lazy,
    Rule,
    branch_on_byte,
    byte_class,
    choice,
    free_text,
    literal,
    literals,
    optional,
    repeat,
    sequence,
)
from pyweb.text.grammar.scanners import START, json_string, remaining

MAX_DEPTH = 64  # arrays and objects open at once
_INDENTS = (2, 4)
_MAX_DIGITS = 20  # the most before a number's point, and the most after it
_SCALE: int = 10**_MAX_DIGITS
_EXPONENT = sequence(byte_class(b"eE"), optional(byte_class(b"+-")), repeat(byte_class(b"0123456789"), 1, 2))


@dataclass(frozen=True)
class Layout:
    """The spelling inside `level` open arrays and objects: `indent` spaces a level, or one line if that is 0.

    Some models' tool calls spell keys and scalars in their own way, and subclass this.
    """

    level: int
    indent: int

    def inside(self) -> "set[Layout]":
        """The layouts that an array or object may have here."""
        return {type(self)(self.level + 1, indent) for indent in (0, self.indent)}

    def scalars(self, value: "JsonValue") -> Rule:
        return value.scalars

    def key(self, name: str) -> str:
        return to_json(name) + ": "

    def other_key(self, listed: list[str]) -> Rule:
        """The key of an additional property."""
        names = frozenset(to_json(name)[1:].encode() for name in listed)
        return sequence(literal('"'), _name_except(names, START), literal(": "))

    def line(self, level: int) -> str:
        return "\n" + " " * (self.indent * level) if self.indent else ""

    def separator(self) -> Rule:
        return literal("," + (self.line(self.level) or " "))

    def enclose(self, brackets: str, members: Rule, allow_empty: bool) -> Rule:
        filled = sequence(literal(self.line(self.level)), members, literal(self.line(self.level - 1) + brackets[1]))
        return sequence(literal(brackets[0]), choice(filled, literal(brackets[1]) if allow_empty else NOTHING))


class String(NamedTuple):
    least: int
    most: int | None
    format: Rule | None  # between the quotes; None for any text

    def rule(self) -> Rule:
        rest = sequence(self.format, literal('"')) if self.format else free_text(json_string(), self.least, self.most)
        return sequence(literal('"'), rest)


@dataclass(eq=False)
class JsonValue:
    """The values that one subschema allows: the union of its scalars, containers and alternatives."""

    path: str
    scalars: Rule = NOTHING
    containers: "list[Array | Object]" = field(default_factory=list)
    alternatives: "list[JsonValue]" = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)
    string: String | None = None
    """`scalars` already covers `constants` and `string`. They are kept for `oneOf` tags and unquoted tool arguments."""
    depth: float = math.inf  # the nesting of the shallowest allowed value, set once the whole schema has been read

    def least_depth(self) -> float:
        """One step of the fixed-point iteration for `depth`, from the depths of the parts so far."""
        if self.scalars is not NOTHING:
            return 0
        nested = (1 + max((part.depth for part in each.required_parts()), default=0) for each in self.containers)
        return min([*nested, *(each.depth for each in self.alternatives)], default=math.inf)

    def rule(self, layout: Layout) -> Rule:
        return Lazy(self._build, (layout,)) if layout.level + self.depth <= MAX_DEPTH else NOTHING

    def as_json(self) -> Rule:
        """The value as a whole document, in any of the layouts."""
        return choice(*(self.rule(Layout(0, indent)) for indent in _INDENTS))

    def _build(self, layout: Layout) -> Rule:
        inner = layout.inside() if layout.level < MAX_DEPTH else set()
        options = []
        for value in self.leaves():
            options += [
                layout.scalars(value),
                *(container.rule(each) for container in value.containers for each in inner),
            ]
        return choice(*options)

    def leaves(self) -> list["JsonValue"]:
        """The values that remain once all references and unions have been followed."""
        found, seen = [self], {self}
        for value in found:  # breadth first: the list grows during the loop
            found += (each for each in dict.fromkeys(value.alternatives) if each not in seen)
            seen.update(value.alternatives)
        return [value for value in found if not value.alternatives]

    def objects(self) -> list["Object"]:
        """The objects that this value may be, or none if it may also be anything else."""
        leaves = self.leaves()
        if any(leaf.scalars is not NOTHING or list(map(type, leaf.containers)) != [Object] for leaf in leaves):
            return []
        return [each for leaf in leaves for each in leaf.containers if isinstance(each, Object)]


@dataclass(eq=False)
class Array:
    prefix: list[JsonValue]
    items: JsonValue
    least: int
    most: int | None

    def required_parts(self) -> list[JsonValue]:
        return [*self.prefix, self.items][: self.least]

    def rule(self, layout: Layout) -> Rule:
        first, *others = self.prefix[: self.most] or [self.items]
        count = 1 + len(others)
        item = sequence(layout.separator(), self.items.rule(layout))
        rest = repeat(item, max(self.least - count, 0), remaining(self.most, count))
        for index, value in reversed(list(enumerate(others, 1))):
            rest = sequence(layout.separator(), value.rule(layout), rest)
            rest = rest if index < self.least else optional(rest)
        return layout.enclose("[]", sequence(first.rule(layout), rest), self.least == 0)


@dataclass(eq=False)
class Object:
    """An object whose listed properties come in the schema's order, and any additional ones after them."""

    properties: list[tuple[str, JsonValue]]
    required: frozenset[str]
    additional: JsonValue

    def required_parts(self) -> list[JsonValue]:
        return [value for name, value in self.properties if name in self.required]

    def rule(self, layout: Layout) -> Rule:
        if any(value.rule(layout) is NOTHING for value in self.required_parts()):
            return NOTHING
        return layout.enclose("{}", self._members(0, layout), not self.required)

    def _members(self, start: int, layout: Layout) -> Rule:
        """One or more members, from the property at index `start` on."""
        options = []
        for index in range(start, len(self.properties)):
            name, value = self.properties[index]
            key = literal(layout.key(name))
            options.append(sequence(key, value.rule(layout), self._later_members(index + 1, layout)))
            if name in self.required:
                return choice(*options)
        other = sequence(layout.other_key([*self.by_name]), self.additional.rule(layout))
        return choice(*options, sequence(other, repeat(sequence(layout.separator(), other))))

    def _later_members(self, start: int, layout: Layout) -> Rule:
        more = sequence(layout.separator(), Lazy(self._members, (start, layout)))
        if start <= self._last_required:
            return more
        if start == len(self.properties) and layout.other_key([*self.by_name]) is NOTHING:
            return EMPTY
        return optional(more) if MAX_DEPTH - layout.level >= self._least_depths[start] else EMPTY

    @cached_property
    def by_name(self) -> dict[str, JsonValue]:
        return dict(self.properties)

    @cached_property
    def _last_required(self) -> int:
        return max((index for index, (name, _) in enumerate(self.properties) if name in self.required), default=-1)

    @cached_property
    def _least_depths(self) -> list[float]:
        """For each index, the depth of the shallowest member from that property on."""
        depths = [*(value.depth for _, value in self.properties), self.additional.depth]
        return list(accumulate(reversed(depths), min))[::-1]


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _name_except(names: frozenset[bytes], state: int) -> Rule:
    """The rest of a string that is none of `names`. No escape, which could disguise a name, comes until it differs."""
    if not names:
        return free_text(json_string(), state=state)
    rests = {}
    for byte, (reached, _) in enumerate(json_string().transitions[state]):
        tails = frozenset(name[1:] for name in names if name[0] == byte)
        if byte != ord("\\") and b"" not in tails:
            rests[byte] = Lazy(_name_except, (tails, reached)) if tails else free_text(json_string(), state=reached)
    return branch_on_byte(rests)


@dataclass(frozen=True)
class Bound:
    """A lower bound. An upper bound is stored negated, as a lower bound on the number's negative."""

    value: float
    exclusive: bool

    def least_integer(self) -> int:
        return math.floor(self.value) + 1 if self.exclusive else math.ceil(self.value)

    def least_decimal(self) -> int:
        """The least allowed decimal, times `_SCALE`. It still meets the bound after being rounded to a float."""
        least = float(max(-2 * _SCALE, min(self.value, 2 * _SCALE)))
        if least < self.value or (least == self.value and self.exclusive):
            least = math.nextafter(least, math.inf)
        return math.ceil(Fraction(repr(least)) * _SCALE)


def integer(lower: list[Bound], upper: list[Bound]) -> Rule:
    low, high = (max([1 - _SCALE, *(bound.least_integer() for bound in side)]) for side in (lower, upper))
    return choice(_unsigned(max(low, 0), -high, 0), sequence(literal("-"), _unsigned(max(high, 1), -low, 0)))


def number(lower: list[Bound], upper: list[Bound]) -> Rule:
    low, high = (max([1 - _SCALE**2, *(bound.least_decimal() for bound in side)]) for side in (lower, upper))
    negative = _unsigned(max(high, 0), -low, _MAX_DIGITS) if low < 0 else NOTHING
    plain = choice(integer(lower, upper), _unsigned(max(low, 0), -high, _MAX_DIGITS), sequence(literal("-"), negative))
    return plain if lower or upper else sequence(plain, optional(_EXPONENT))


def _unsigned(low: int, high: int, places: int) -> Rule:
    """The numbers from `low / 10**places` to `high / 10**places`, with up to `places` digits after the point."""

    def numeral(value: int) -> str:
        return f"{value // 10**places}.{value % 10**places:0{places}}" if places else str(value)

    options = []
    while low <= high:  # one range for each number of digits
        last = min(high, 10 ** max(len(str(low)), places + 1) - 1)
        options.append(Lazy(_numerals, (numeral(low), numeral(last))))
        low = last + 1
    return choice(*options)


def _numerals(low: str, high: str, past_point: bool = False) -> Rule:
    """The numerals from `low` to `high`, which have the same length and their point in the same place."""
    if low[0] == ".":
        return sequence(literal("."), Lazy(_numerals, (low[1:], high[1:], True)))

    def then(low: str, high: str) -> Rule:
        rest = Lazy(_numerals, (low, high, past_point)) if low else EMPTY
        return optional(rest) if past_point and not low.strip("0") else rest

    if low[0] == high[0]:
        return sequence(literal(low[0]), then(low[1:], high[1:]))
    zeros, nines = ("".join(each if each == "." else digit for each in low[1:]) for digit in "09")
    first, last = ord(low[0]), ord(high[0])
    rests = dict.fromkeys(range(first + 1, last), then(zeros, nines))
    return branch_on_byte(rests | {first: then(low[1:], nines), last: then(zeros, high[1:])})


def _two_digits(*values: int) -> Rule:
    return literals(b"%02d" % value for value in values)


def _hex(count: int) -> Rule:
    return repeat(byte_class(b"0123456789abcdefABCDEF"), count, count)


_DASH, _COLON = literal("-"), literal(":")
_MULTIPLE_OF_4 = _two_digits(*range(4, 100, 4))
_LEAP_YEAR = choice(sequence(_numerals("00", "99"), _MULTIPLE_OF_4), sequence(_MULTIPLE_OF_4, literal("00")))
_MONTH_AND_DAY = choice(
    sequence(_two_digits(1, 3, 5, 7, 8, 10, 12), _DASH, _numerals("01", "31")),
    sequence(_two_digits(4, 6, 9, 11), _DASH, _numerals("01", "30")),
    sequence(_two_digits(2), _DASH, _numerals("01", "28")),
)
_DATE = choice(sequence(_numerals("0001", "9999"), _DASH, _MONTH_AND_DAY), sequence(_LEAP_YEAR, literal("-02-29")))
_CLOCK = sequence(_numerals("00", "23"), _COLON, _numerals("00", "59"))
_FRACTION = sequence(literal("."), repeat(_numerals("0", "9"), 1, 6))
_OFFSET = choice(literal("Z"), sequence(byte_class(b"+-"), _CLOCK))
_TIME = sequence(_CLOCK, _COLON, _numerals("00", "59"), optional(_FRACTION), _OFFSET)

# The enforced values of `format`, without their quotes. Dates and times are RFC 3339's, and only real ones match.
STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": sequence(_DATE, literal("T"), _TIME),
    "uuid": sequence(_hex(8), _DASH, _hex(4), _DASH, _hex(4), _DASH, _hex(4), _DASH, _hex(12)),
}
