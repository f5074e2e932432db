"""JSON's numbers as grammar rules: those between bounds, and the multiples of a whole number or of a fraction."""

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache

from pyweb.text.grammar.rules import (
    EMPTY,
    NOTHING,
    Lazy,
    Rule,
    branch_on_byte,
    byte_class,
    choice,
    literal,
    optional,
    repeat,
    sequence,
)

_MAX_DIGITS = 20  # the most before a number's point, and the most after it
_SCALE: int = 10**_MAX_DIGITS
_EXPONENT = sequence(byte_class(b"eE"), optional(byte_class(b"+-")), repeat(byte_class(b"0123456789"), 1, 2))
_EXACT_BELOW = 10**14  # A float holds every sixteenth of a smaller number exactly.

EXACT_FRACTIONS = 0.5, 0.25, 0.125, 0.0625
"""The steps below 1 that can be enforced. Validators that divide floats find 0.07 no multiple of 0.01."""

_Span = tuple[int, int, int]  # a count of digits, and the least and the most that they may spell


@dataclass(frozen=True)
class Bound:
    """A lower bound. An upper bound is stored negated, as a lower bound on the number's negative."""

    value: float
    exclusive: bool

    def least_integer(self) -> int:
        return math.floor(self.value) + 1 if self.exclusive else math.ceil(self.value)

    def least_decimal(self, places: int) -> int:
        """The least allowed decimal, times `10**places`. It still meets the bound after being rounded to a float."""
        least = float(max(-2 * _SCALE, min(self.value, 2 * _SCALE)))
        if least < self.value or (least == self.value and self.exclusive):
            least = math.nextafter(least, math.inf)
        return math.ceil(Fraction(repr(least)) * Fraction(10) ** places)


@lru_cache(256)
def integer(lower: tuple[Bound, ...], upper: tuple[Bound, ...], step: int = 1) -> Rule:
    def unsigned(low: int, high: int) -> Rule:
        return _unsigned(low, high, 0) if step == 1 else _multiples(low, high, step)

    low, high = (max([1 - _SCALE, *(bound.least_integer() for bound in side)]) for side in (lower, upper))
    return choice(unsigned(max(low, 0), -high), sequence(literal("-"), unsigned(max(high, 1), -low)))


@lru_cache(256)
def number(lower: tuple[Bound, ...], upper: tuple[Bound, ...], most_places: int | None) -> Rule:
    places = min(most_places or _MAX_DIGITS, _MAX_DIGITS)
    least = 1 - _SCALE * 10**places
    low, high = (max([least, *(bound.least_decimal(places) for bound in side)]) for side in (lower, upper))
    negative = _unsigned(max(high, 0), -low, places) if low < 0 else NOTHING
    plain = choice(integer(lower, upper), _unsigned(max(low, 0), -high, places), sequence(literal("-"), negative))
    return plain if lower or upper or most_places else sequence(plain, optional(_EXPONENT))


@lru_cache(256)
def multiple_of_fraction(lower: tuple[Bound, ...], upper: tuple[Bound, ...], step: float) -> Rule:
    """`step` is one of `EXACT_FRACTIONS`. For each ending, such as `.25`, the bounds give a range of whole parts."""
    places = decimal_places(step)
    unit = 10**places
    low, high = (max([-_EXACT_BELOW * unit, *(each.least_decimal(places) for each in side)]) for side in (lower, upper))
    options = [integer(lower, upper)]
    for sign, least, most in ("", max(low, 0), -high), ("-", max(high, 1), -low):
        for part in range(0, unit, int(step * unit)):
            wholes = _unsigned(-((part - least) // unit), (most - part) // unit, 0)
            options.append(sequence(literal(sign), wholes, literal(str(part / unit)[1:])))
    return choice(*options)


def decimal_places(value: float) -> int:
    return max(-int(Decimal(repr(value)).as_tuple().exponent), 0)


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


def _multiples(low: int, high: int, step: int) -> Rule:
    """The multiples of `step` from `low` to `high`, which are not negative."""
    spans = [
        (count, max(low, 10 ** (count - 1) * (count > 1)), min(high, 10**count - 1))
        for count in range(1, _MAX_DIGITS + 1)
    ]
    return _digits_of_multiple(spans, step, 0)


def _digits_of_multiple(spans: list[_Span], step: int, remainder: int) -> Rule:
    """Digits within one of the spans that complete a multiple, after digits that leave this remainder."""
    live = [(count, low, high) for count, low, high in spans if low + -(remainder * 10**count + low) % step <= high]
    longer = tuple(span for span in live if span[0])
    rule = Lazy(_next_digit, (longer, step, remainder)) if longer else NOTHING
    return optional(rule) if len(longer) < len(live) else rule


def _next_digit(spans: tuple[_Span, ...], step: int, remainder: int) -> Rule:
    rests = {}
    for digit in range(10):
        shorter = []
        for count, low, high in spans:
            unit = 10 ** (count - 1)
            shorter.append((count - 1, max(low - digit * unit, 0), min(high - digit * unit, unit - 1)))
        rests[ord("0") + digit] = _digits_of_multiple(shorter, step, (10 * remainder + digit) % step)
    return branch_on_byte(rests)
