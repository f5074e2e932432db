"""Grammar rules over UTF-8 bytes. Build them with the functions, which reduce a rule with no match to `NOTHING`.

Rules are shared by all models and threads. A race does no harm: at worst, the same work is done twice.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from pyweb.text.grammar.scanners import DEAD, ENDED, START, Scanner, terminator_scanner

_Result = TypeVar("_Result")

MANY_LITERALS = 32  # Masks match up to this many literals byte by byte, and look up more in an index.

_INTERNED: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()


class _Interned(type):
    """Hash-consing: equal rules are one object, so even the largest is hashed and compared at no cost."""

    def __call__(cls, *fields: Hashable) -> Any:
        rule = _INTERNED.get((cls, fields))
        if rule is None:
            rule = _INTERNED[cls, fields] = super().__call__(*fields)
        return rule


class _cached(Generic[_Result]):
    """`functools.cached_property` without Python 3.11's locks, on which two threads in nested rules deadlock."""

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute = compute

    def __get__(self, instance: object, owner: type) -> _Result:
        result = instance.__dict__[self._compute.__name__] = self._compute(instance)
        return result


class Rule(metaclass=_Interned):
    """A set of byte strings. It is `nullable` if the empty string is one of them."""

    @_cached
    def nullable(self) -> bool:
        return False

    @_cached
    def first_bytes(self) -> int:
        """The FIRST set: bit b is set if a match can begin with the byte b."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class ByteClass(Rule):
    members: int

    @_cached
    def first_bytes(self) -> int:
        return self.members


@dataclass(frozen=True, eq=False)
class Literals(Rule):
    texts: frozenset[bytes]

    @_cached
    def nullable(self) -> bool:
        return b"" in self.texts

    @_cached
    def first_bytes(self) -> int:
        return bitset(text[0] for text in self.texts if text)


@dataclass(frozen=True, eq=False)
class FreeText(Rule):
    """Free text that a scanner reads on from `state`, with `least` to `most` more characters."""

    scanner: Scanner
    state: int
    least: int
    most: int | None

    @_cached
    def nullable(self) -> bool:
        return self.scanner.may_stop(self.state)

    @_cached
    def first_bytes(self) -> int:
        return self.scanner.next_bytes(self.state, self.least, self.most)


@dataclass(frozen=True, eq=False)
class Concat(Rule):
    """One rule and then another. A sequence is a linked list of these, which doubles as the parser's stack."""

    first: Rule
    rest: Rule

    def _leading_parts(self) -> list[Rule]:
        """The parts that may supply the first byte: those up to the first that is not nullable."""
        parts: list[Rule] = []
        rule: Rule = self
        while isinstance(rule, Concat) and rule.first.nullable:
            parts.append(rule.first)
            rule = rule.rest
        return [*parts, rule.first if isinstance(rule, Concat) else rule]

    @_cached
    def nullable(self) -> bool:
        return self._leading_parts()[-1].nullable

    @_cached
    def first_bytes(self) -> int:
        return reduce(or_, (part.first_bytes for part in self._leading_parts()))


@dataclass(frozen=True, eq=False)
class Choice(Rule):
    options: frozenset[Rule]

    @_cached
    def nullable(self) -> bool:
        return any(option.nullable for option in self.options)

    @_cached
    def first_bytes(self) -> int:
        return reduce(or_, (option.first_bytes for option in self.options), 0)

    @_cached
    def branches(self) -> list[Rule]:
        """The options, left-factored. Without that, each level of a recursive union would double the stacks."""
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

    @_cached
    def nullable(self) -> bool:
        return self.least == 0

    @_cached
    def first_bytes(self) -> int:
        return self.rule.first_bytes


@dataclass(frozen=True, eq=False)
class Lazy(Rule):
    """A rule built on first use, which allows recursion. It must match something, and must not be nullable."""

    build: Callable[..., Rule]
    arguments: tuple[Hashable, ...]

    @_cached
    def rule(self) -> Rule:
        return self.build(*self.arguments)

    @_cached
    def first_bytes(self) -> int:
        return self.rule.first_bytes


@dataclass(frozen=True, eq=False)
class Table(Lazy):
    """A lazy choice among many literals, each followed by its own rule. Masks look the literals up all at once.

    Given the same arguments as `build`, `entries` returns the literals, and a function from an index to that rule.
    """

    entries: Callable[..., tuple[list[bytes], Callable[[int], Rule]]]


@dataclass(frozen=True, eq=False)
class Restricted(Lazy):
    """A lazy rule that allows the same prefixes as `plain`, for as long as none of the `special` bytes comes."""

    plain: Rule
    special: bytes


EMPTY: Rule = Literals(frozenset({b""}))
NOTHING: Rule = Choice(frozenset())


def bitset(members: Iterable[int]) -> int:
    return sum(1 << member for member in set(members))


def byte_class(members: Iterable[int]) -> Rule:
    return ByteClass(found) if (found := bitset(members)) else NOTHING


def literals(texts: Iterable[bytes]) -> Rule:
    return Literals(found) if (found := frozenset(texts)) else NOTHING


def literal(text: str) -> Rule:
    return literals([text.encode()])


def sequence(*rules: Rule) -> Rule:
    if NOTHING in rules:
        return NOTHING
    parts = [rule for rule in reversed(rules) if rule is not EMPTY]
    return reduce(lambda rest, first: Concat(first, rest), parts) if parts else EMPTY


def choice(*rules: Rule) -> Rule:
    options = frozenset(option for rule in rules for option in (rule.options if isinstance(rule, Choice) else [rule]))
    return next(iter(options)) if len(options) == 1 else Choice(options)


def branch_on_byte(rests: Mapping[int, Rule]) -> Rule:
    """One of these bytes, and then its rule. Bytes that have the same rule become one byte class."""
    classes: dict[Rule, list[int]] = {}
    for byte, rest in rests.items():
        classes.setdefault(rest, []).append(byte)
    return choice(*(sequence(byte_class(members), rest) for rest, members in classes.items()))


def optional(rule: Rule) -> Rule:
    return choice(rule, EMPTY)


def repeat(rule: Rule, least: int = 0, most: int | None = None) -> Rule:
    if (most is not None and most < least) or (rule is NOTHING and least > 0):
        return NOTHING
    if most == 0 or rule in (EMPTY, NOTHING):
        return EMPTY
    return Repeat(rule, 0 if rule.nullable else least, most)


def free_text(scanner: Scanner, least: int = 0, most: int | None = None, state: int = START) -> Rule:
    if (most is not None and most < least) or not scanner.can_end(state, least, most):
        return NOTHING
    return EMPTY if state == ENDED else FreeText(scanner, state, max(least, 0), most)


def text_until(terminator: str | tuple[str, ...], least: int = 0, most: int | None = None) -> Rule:
    """Any text of `least` to `most` characters, and then the first occurrence of `terminator`, or of one of several."""
    return free_text(terminator_scanner(terminator, ENDED), least, most)


def text_without(forbidden: str | tuple[str, ...]) -> Rule:
    """Any text that does not contain `forbidden`. It must come last, since masks never look for where it ends."""
    return free_text(terminator_scanner(forbidden, DEAD))


SPACE = repeat(byte_class(b" \t\n"), most=16)
