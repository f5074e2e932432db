"""Parses regular expressions into trees, in the syntax that ECMAScript and Python share.

JSON Schema's patterns are ECMAScript's, but many validators use Python's `re`, where `\\d`, `\\w`, `\\s`, `.` and `$`
match more or less. A tree keeps both readings, so that a text can be made to suit either kind of validator.
"""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import groupby
from typing import NoReturn

import numpy as np

from pyweb.errors import BadArgument, Unsupported

CODE_POINTS = 0x110000
_MAX_CHARACTERS = 10_000
_MAX_GROUP_DEPTH = 32

CharSet = tuple[int, ...]
"""An inversion list: the ascending code points at which a set's ranges begin and end, in turn."""


@dataclass(frozen=True)
class Chars:
    """One character, of a set that each dialect reads in its own way."""

    ecma: CharSet
    python: CharSet

    @lru_cache(256)  # noqa: B019 - it is bounded
    def members(self, surely: bool) -> CharSet:
        """The characters that both dialects match, or those that either does."""
        if self.ecma == self.python:
            return self.ecma
        return inverse(union([inverse(self.ecma), inverse(self.python)])) if surely else union([self.ecma, self.python])


@dataclass(frozen=True)
class Series:
    parts: "tuple[Tree, ...]"


@dataclass(frozen=True)
class Either:
    options: "tuple[Tree, ...]"


@dataclass(frozen=True)
class Repeated:
    body: "Tree"
    least: int
    most: int | None


@dataclass(frozen=True)
class Lookahead:
    body: "Tree"
    wanted: bool


@dataclass(frozen=True)
class Anchor:
    symbol: str  # ^ or $


Tree = Chars | Series | Either | Repeated | Lookahead | Anchor


def union(sets: Iterable[CharSet]) -> CharSet:
    edges: list[int] = []
    for start, stop in sorted(span for each in set(sets) for span in zip(each[::2], each[1::2], strict=True)):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], stop)
        else:
            edges += start, stop
    return tuple(edges)


def inverse(members: CharSet) -> CharSet:
    return tuple(sorted({*members} ^ {0, CODE_POINTS}))


def _complement(chars: Chars) -> Chars:
    return Chars(inverse(chars.ecma), inverse(chars.python))


def _span(first: int, last: int) -> Chars:
    return Chars((first, last + 1), (first, last + 1))


def _code_point(chars: Chars) -> int | None:
    return chars.ecma[0] if chars == _span(chars.ecma[0], chars.ecma[0]) else None


def _every_character() -> str:
    return np.arange(CODE_POINTS, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")


@cache
def _shorthand(letter: str) -> Chars:
    ecma = {
        "d": "[0-9]",
        "w": "[0-9A-Z_a-z]",
        "s": r"[\t-\r \xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000\ufeff]",
    }
    text = _every_character()
    runs = (re.finditer(f"{each}+", text) for each in (ecma[letter], f"\\{letter}"))
    return Chars(*(tuple(edge for run in each for edge in run.span()) for each in runs))


@cache
def _category_runs() -> list[tuple[str, int, int]]:
    """Each run of code points that have the same Unicode general category, with its start and its stop."""
    runs, start = [], 0
    for name, run in groupby(map(unicodedata.category, _every_character())):
        runs.append((name, start, start := start + len(list(run))))
    return runs


@cache
def _category(name: str) -> Chars:
    edges: set[int] = set()
    for each, start, stop in _category_runs():
        if each.startswith(name):
            edges ^= {start, stop}
    return Chars(tuple(sorted(edges)), tuple(sorted(edges)))


ANY = _span(0, CODE_POINTS - 1)
END = Lookahead(ANY, wanted=False)
_DOT = _complement(Chars((0x0A, 0x0B, 0x0D, 0x0E, 0x2028, 0x202A), (0x0A, 0x0B)))
_SYMBOLS: dict[str, Tree] = {".": _DOT, "^": Anchor("^"), "$": Anchor("$"), r"\A": Anchor("^"), r"\Z": END, r"\z": END}
_CONTROLS = {"t": 0x09, "n": 0x0A, "v": 0x0B, "f": 0x0C, "r": 0x0D}
_QUANTIFIER = r"[*+?]|\{(\d+)(,(\d*))?\}"
_CATEGORY = r"([pP])\{(L[ultmo]?|M[nce]?|N[dlo]?|P[cdseifo]?|S[mcko]?|Z[slp]?|C[cf])\}"


def parse(source: str) -> Tree:
    """Raises `BadArgument` if the expression is malformed, and `Unsupported` for syntax such as a backreference."""
    if len(source) > _MAX_CHARACTERS:
        raise Unsupported(f"the regular expression has over {_MAX_CHARACTERS:,} characters; shorten it")
    parser = _Parser(source)
    tree = parser.alternatives(depth=0)
    if parser.take(r"\)"):
        parser.malformed("a ) closes nothing")
    return tree


class _Parser:
    def __init__(self, source: str) -> None:
        self._source, self._position = source, 0

    def take(self, pattern: str) -> re.Match[str] | None:
        """Consumes the next characters, if they match."""
        if found := re.compile(pattern, re.DOTALL | re.ASCII).match(self._source, self._position):
            self._position = found.end()
        return found

    def malformed(self, problem: str) -> NoReturn:
        raise BadArgument(f"in the regular expression {self._source!r:.80}, {problem}; correct it")

    def _refuse(self, syntax: str) -> NoReturn:
        raise Unsupported(f"in the regular expression {self._source!r:.80}, {syntax!r:.20} is not enforced; avoid it")

    def alternatives(self, depth: int) -> Tree:
        if depth > _MAX_GROUP_DEPTH:
            raise Unsupported(f"the regular expression nests over {_MAX_GROUP_DEPTH} groups; flatten it")
        options: list[list[Tree]] = [[]]
        while not self.take(r"(?=\))|\Z"):
            if self.take(r"\|"):
                options.append([])
            else:
                options[-1].append(self._repeated(self._atom(depth)))
        series = tuple(parts[0] if len(parts) == 1 else Series(tuple(parts)) for parts in options)
        return series[0] if len(series) == 1 else Either(series)

    def _repeated(self, body: Tree) -> Tree:
        if not (found := self.take(_QUANTIFIER)):
            return body
        if len(found[0]) > 20 or self.take(r"\+"):
            self._refuse(self._source[found.start() : self._position])
        self.take(r"\?")  # A lazy quantifier matches the same texts.
        if not found[1]:
            return Repeated(body, int(found[0] == "+"), 1 if found[0] == "?" else None)
        least = int(found[1])
        most = int(found[3]) if found[3] else None if found[2] else least
        if most is not None and most < least:
            self.malformed(f"{found[0]} counts backwards")
        return Repeated(body, least, most)

    def _atom(self, depth: int) -> Tree:
        if found := self.take(r"\((?:\?([=!])|\?:|\?P?<\w+>|(?!\?))"):
            body = self.alternatives(depth + 1)
            if not self.take(r"\)"):
                self.malformed("a ( is never closed")
            return Lookahead(body, wanted=found[1] == "=") if found[1] else body
        # Lookbehinds, flags and the like; and what means one thing in ECMAScript and another in Python.
        if found := self.take(r"\(\?<?.?|\{,\d*\}|\[\^?\]"):
            self._refuse(found[0])
        if found := self.take(_QUANTIFIER):
            self.malformed(f"{found[0]:.20} has nothing to repeat")
        if found := self.take(r"\[\^?"):
            return _complement(self._class()) if "^" in found[0] else self._class()
        if found := self.take(r"[$^.]|\\[AZz]"):
            return _SYMBOLS[found[0]]
        return self._character()

    def _class(self) -> Chars:
        members = []
        while not self.take(r"\]"):
            if found := self.take(r"\[:\w+:\]"):
                self._refuse(found[0])
            members.append(self._character())
            if self.take(r"-(?!\])"):
                members.append(self._character())
                first, last = map(_code_point, members[-2:])
                if first is None or last is None:  # as in [\w-.], where the hyphen stands for itself
                    first = last = ord("-")
                if last < first:
                    self.malformed(f"the range {chr(first) + '-' + chr(last)!r} runs backwards")
                members.append(_span(first, last))
        return Chars(union(each.ecma for each in members), union(each.python for each in members))

    def _character(self) -> Chars:
        if found := self.take(r"\\([dwsDWS])"):
            chars = _shorthand(found[1].lower())
            return chars if found[1].islower() else _complement(chars)
        if found := self.take(rf"\\{_CATEGORY}"):
            return _category(found[2]) if found[1] == "p" else _complement(_category(found[2]))
        if found := self.take(r"\\(?:x([\da-fA-F]{2})|u([\da-fA-F]{4})|(0)(?!\d))"):
            point = int(found[1] or found[2] or found[3], 16)
        elif found := self.take(r"\\([tnvfr])"):
            point = _CONTROLS[found[1]]
        elif found := self.take(r"\\[\da-zA-Z]"):
            self._refuse(found[0])
        elif found := self.take(r"\\.|[^\\]"):
            point = ord(found[0][-1])
        else:
            self.malformed("a [ or a backslash is left open at the end")
        return _span(point, point)
