"""Rules over UTF-8 bytes. Build them with the functions, which see to it that only `NOTHING` is a dead end.

Rules are shared by all models and threads. A race does no harm: at worst, the same work is done twice.
"""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from pyweb.text.grammar.scanners import ENDED, START, Scanner, until, without

Result = TypeVar("Result")

_LIVING: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


class Interned(type):
    """Equal rules are one object, so even the largest is hashed and compared at no cost."""

    def __call__(cls, *fields: Hashable) -> Any:
        rule = _LIVING.get((cls, fields))
        if rule is None:
            rule = _LIVING[cls, fields] = super().__call__(*fields)
        return rule


class cached(Generic[Result]):
    """`functools.cached_property` without Python 3.11's locks, on which two threads in nested rules deadlock."""

    def __init__(self, compute: Callable[[Any], Result]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type) -> Result:
        result = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return result


class Rule(metaclass=Interned):
    """A set of texts."""

    @cached
    def may_be_empty(self) -> bool:
        return False

    @cached
    def first_bytes(self) -> int:
        """What its texts begin with, a bit for each byte."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Byte(Rule):
    members: int

    @cached
    def first_bytes(self) -> int:
        return self.members


@dataclass(frozen=True, eq=False)
class Words(Rule):
    texts: frozenset[bytes]

    @cached
    def may_be_empty(self) -> bool:
        return b"" in self.texts

    @cached
    def first_bytes(self) -> int:
        return bits(text[0] for text in self.texts if text)


@dataclass(frozen=True, eq=False)
class Text(Rule):
    """The rest of a scanner's text, with `least` to `most` more characters."""

    scanner: Scanner
    phase: int
    least: int
    most: int | None

    @cached
    def may_be_empty(self) -> bool:
        return self.scanner.open_ended

    @cached
    def first_bytes(self) -> int:
        return self.scanner.next_bytes(self.phase, self.least, self.most)


@dataclass(frozen=True, eq=False)
class Concat(Rule):
    """A linked list, so that it also serves as a parser's stack."""

    first: Rule
    rest: Rule

    def front(self) -> list[Rule]:
        """The parts that may hold the first byte."""
        parts: list[Rule] = []
        rule: Rule = self
        while isinstance(rule, Concat) and rule.first.may_be_empty:
            parts.append(rule.first)
            rule = rule.rest
        return [*parts, rule.first if isinstance(rule, Concat) else rule]

    @cached
    def may_be_empty(self) -> bool:
        return self.front()[-1].may_be_empty

    @cached
    def first_bytes(self) -> int:
        return reduce(or_, (part.first_bytes for part in self.front()))


@dataclass(frozen=True, eq=False)
class Choice(Rule):
    options: frozenset[Rule]

    @cached
    def may_be_empty(self) -> bool:
        return any(option.may_be_empty for option in self.options)

    @cached
    def first_bytes(self) -> int:
        return reduce(or_, (option.first_bytes for option in self.options), 0)

    @cached
    def branches(self) -> list[Rule]:
        """Options that begin alike are read as one. Otherwise each level of a recursive union would double them."""
        rests: dict[Rule, list[Rule]] = {}
        for option in self.options:
            first, rest = (option.first, option.rest) if isinstance(option, Concat) else (option, EMPTY)
            rests.setdefault(first, []).append(rest)
        return [sequence(first, choice(*each)) for first, each in rests.items()]


@dataclass(frozen=True, eq=False)
class Repeat(Rule):
    rule: Rule
    least: int
    most: int | None

    @cached
    def may_be_empty(self) -> bool:
        return self.least == 0

    @cached
    def first_bytes(self) -> int:
        return self.rule.first_bytes


@dataclass(frozen=True, eq=False)
class Deferred(Rule):
    """Built when it is reached. It must have some text, and not the empty one."""

    build: Callable[..., Rule]
    arguments: tuple[Hashable, ...]

    @cached
    def rule(self) -> Rule:
        return self.build(*self.arguments)

    @cached
    def first_bytes(self) -> int:
        return self.rule.first_bytes


EMPTY: Rule = Words(frozenset({b""}))
NOTHING: Rule = Choice(frozenset())


def bits(members: Iterable[int]) -> int:
    return sum(1 << member for member in set(members))


def one_byte(members: Iterable[int]) -> Rule:
    return Byte(found) if (found := bits(members)) else NOTHING


def words(texts: Iterable[bytes]) -> Rule:
    return Words(found) if (found := frozenset(texts)) else NOTHING


def literal(text: str) -> Rule:
    return words([text.encode()])


def sequence(*rules: Rule) -> Rule:
    if NOTHING in rules:
        return NOTHING
    parts = [rule for rule in reversed(rules) if rule is not EMPTY]
    return reduce(lambda rest, first: Concat(first, rest), parts) if parts else EMPTY


def choice(*rules: Rule) -> Rule:
    options = frozenset(option for rule in rules for option in (rule.options if isinstance(rule, Choice) else [rule]))
    return next(iter(options)) if len(options) == 1 else Choice(options)


def optional(rule: Rule) -> Rule:
    return choice(rule, EMPTY)


def repeat(rule: Rule, least: int = 0, most: int | None = None) -> Rule:
    if (most is not None and most < least) or (rule is NOTHING and least > 0):
        return NOTHING
    if most == 0 or rule in (EMPTY, NOTHING):
        return EMPTY
    return Repeat(rule, 0 if rule.may_be_empty else least, most)


def scanned(scanner: Scanner, least: int = 0, most: int | None = None, phase: int = START) -> Rule:
    if (most is not None and most < least) or not scanner.can_end(phase, least, most):
        return NOTHING
    return EMPTY if phase == ENDED else Text(scanner, phase, max(least, 0), most)


def text_until(terminator: str, least: int = 0, most: int | None = None) -> Rule:
    """Any text of `least` to `most` characters, and then the first occurrence of `terminator`."""
    assert terminator, "an empty terminator"
    return scanned(until(terminator.encode()), least, most)


def text_without(forbidden: str) -> Rule:
    """Any text that does not contain `forbidden`. No rule may follow it, as masks do not look for its end."""
    return scanned(without(forbidden.encode()))


SPACE = repeat(one_byte(b" \t\n"), most=16)
