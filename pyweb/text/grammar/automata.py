"""Turns regular expressions into one DFA over characters, by Thompson's construction and then the subset construction.

A lookahead becomes a condition that a thread of the NFA carries along, until the text decides it. Several expressions
that must all match, or must not, are conditions of the same kind.
"""

import math
from bisect import bisect_right
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from pyweb.errors import Unsupported
from pyweb.text.grammar.regex import (
    ANY,
    CODE_POINTS,
    END,
    Anchor,
    Chars,
    CharSet,
    Either,
    Lookahead,
    Repeated,
    Series,
    Tree,
    parse,
)
from pyweb.text.grammar.scanners import DEAD, START

MAX_STATES = 2_000
MAX_WORK = 200_000  # NFA nodes made and visited, which bounds the time until a refusal
_SURROGATES = (0xD800, 0xE000)
_END_IN_PYTHON = Lookahead(Series((Repeated(parse("\n"), 0, 1), END)), wanted=True)


class Pattern(NamedTuple):
    """A regular expression that a text must contain, or match as a `whole`; or must not, unless it is `wanted`."""

    source: str
    wanted: bool = True
    whole: bool = False


@dataclass(frozen=True, eq=False)
class Automaton:
    """A DFA over classes of characters. The code points from `edges[i]` to the next edge are of `classes[i]`.

    Class 0 is the surrogates, which no text holds.
    """

    edges: list[int]
    classes: list[int]
    transitions: list[list[int]]
    shortest: list[float]  # for each state, the fewest characters that complete a match
    most: int | None  # a limit on the text's length, which the states do not count
    work: int  # what it took to build

    @property
    def least(self) -> float:
        """The length of the shortest match, which is infinite if there is none."""
        return self.shortest[START] if self.most is None or self.shortest[START] <= self.most else math.inf

    def class_of(self, point: int) -> int:
        return self.classes[bisect_right(self.edges, point) - 1]

    def matches(self, text: str) -> bool:
        state = START
        for character in text:
            state = self.transitions[state][self.class_of(ord(character))]
        return self.shortest[state] == 0 and (self.most is None or len(text) <= self.most)


@lru_cache(256)
def automaton(patterns: frozenset[Pattern]) -> Automaton:
    """The texts that meet all of the patterns, in whichever dialect they are read."""
    conditions, limits = [], []
    for source, wanted, whole in patterns:
        tree = Series((Anchor("^"), parse(source), END)) if whole else parse(source)
        if wanted and (uncounted := _without_count(tree)):
            tree, limit = uncounted
            limits.append(limit)
        conditions.append(Lookahead(Series((Repeated(ANY, 0, None), tree)), wanted))
    return _Nfa(Series(tuple(conditions))).determinize(min(limits, default=None))


def _without_count(tree: Tree) -> tuple[Tree, int] | None:
    """Rewrites the likes of `^a.{1,255}$` as `^a.+$` and a limit on the length, which saves a state for each count."""
    match _flattened(tree):
        case [Anchor("^"), *parts, last] if last in (Anchor("$"), END):
            match [part for part in parts if not isinstance(part, Chars)]:
                case [Repeated(Chars(), _, int(most)) as counted]:
                    parts[parts.index(counted)] = replace(counted, most=None)
                    return Series((Anchor("^"), *parts, END)), most + len(parts) - 1
    return None


def _flattened(tree: Tree) -> list[Tree]:
    return [each for part in tree.parts for each in _flattened(part)] if isinstance(tree, Series) else [tree]


class _Read(NamedTuple):
    members: CharSet
    then: int


class _Look(NamedTuple):
    body: int
    wanted: bool
    then: int


class _AtStart(NamedTuple):
    then: int


_Conditions = frozenset[tuple["_Threads", bool]]  # undecided lookaheads, and whether each must match
_Threads = frozenset[tuple[int, _Conditions]]  # the nodes that may read the next character, with their conditions

_MATCH = 0  # the node after a match, which reads whatever follows
_MATCHED: _Threads = frozenset({(_MATCH, frozenset())})


class _Nfa:
    def __init__(self, tree: Tree) -> None:
        self._nodes: list[_Read | _Look | _AtStart | list[int]] = [_Read(ANY.ecma, _MATCH)]  # A list is a fork.
        self._work = 0
        self._steps: dict[tuple[_Threads, int], _Threads] = {}
        self._first = self._add(tree, _MATCH, surely=True)
        self._edges, self._classes, self._classes_of = self._alphabet()

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MAX_WORK:
            raise Unsupported(
                f"the regular expression is too complex: its automaton needs over {MAX_STATES:,} states, or "
                f"{MAX_WORK:,} steps to build; anchor it with ^ and $, or lower its counts"
            )

    def _node(self, node: _Read | _Look | _AtStart | list[int]) -> int:
        self._nodes.append(node)
        return len(self._nodes) - 1

    def _add(self, tree: Tree, then: int, surely: bool) -> int:
        """Adds nodes that match the tree and go on to `then`, and returns the first.

        Where the dialects differ, they take what `surely` matches in both, or else what may match in either.
        """
        self._spend(2 + len(tree.python) // 64 if isinstance(tree, Chars) else 2)
        match tree:
            case Chars():
                return self._node(_Read(tree.members(surely), then))
            case Series(parts):
                for part in reversed(parts):
                    then = self._add(part, then, surely)
                return then
            case Either(options):
                return self._node([self._add(option, then, surely) for option in options])
            case Lookahead(body, wanted):
                return self._node(_Look(self._add(body, _MATCH, surely == wanted), wanted, then))
            case Anchor("^"):
                return self._node(_AtStart(then))
            case Anchor():
                return self._add(END if surely else _END_IN_PYTHON, then, surely)
        first = then
        if tree.most is None:
            first = self._node(loop := [then])
            loop.append(self._add(tree.body, first, surely))
        for _ in range(tree.least, tree.most or 0):
            first = self._node([self._add(tree.body, first, surely), then])
        for _ in range(tree.least):
            first = self._add(tree.body, first, surely)
        return first

    def _alphabet(self) -> tuple[list[int], list[int], list[set[int]]]:
        """Splits the code points into the classes that no node tells apart, and finds those that each node reads."""
        sets = {node.members for node in self._nodes if isinstance(node, _Read)}
        edges = sorted({0, *_SURROGATES}.union(*sets) - {CODE_POINTS})
        self._spend(len(edges) * len(sets) // 2)
        numbers: dict[frozenset[CharSet], int] = {frozenset(): 0}  # No other class is empty, since `_MATCH` reads all.
        classes = []
        for edge in edges:
            within = frozenset(each for each in sets if bisect_right(each, edge) % 2)
            classes.append(0 if bisect_right(_SURROGATES, edge) % 2 else numbers.setdefault(within, len(numbers)))
        read = {each: {number for within, number in numbers.items() if each in within} for each in sets}
        return edges, classes, [read[node.members] if isinstance(node, _Read) else set() for node in self._nodes]

    def _closure(self, stack: list[tuple[int, _Conditions]], at_start: bool = False) -> _Threads:
        """Follows these threads as far as they go without reading a character."""
        seen, found = set(), set()
        while stack:
            if (thread := stack.pop()) in seen:
                continue
            seen.add(thread)
            node, conditions = self._nodes[thread[0]], thread[1]
            self._spend(1 + len(conditions) // 2)
            if isinstance(node, _Read):
                found.add(thread)
            elif isinstance(node, list):
                stack += ((each, conditions) for each in node)
            elif isinstance(node, _AtStart):
                stack += [(node.then, conditions)] * at_start
            else:
                body = self._closure([(node.body, frozenset())], at_start)
                if (undecided := _undecided([*conditions, (body, node.wanted)])) is not None:
                    stack.append((node.then, undecided))
        return _MATCHED if found >= _MATCHED else frozenset(found)

    def _step(self, threads: _Threads, character: int) -> _Threads:
        """The threads after a character of that class."""
        if (threads, character) not in self._steps:
            self._spend(1 + len(threads) // 8)
            moved = []
            for index, conditions in threads:
                if character in self._classes_of[index] and isinstance(node := self._nodes[index], _Read):
                    self._spend(len(conditions))
                    undecided = _undecided([(self._step(body, character), wanted) for body, wanted in conditions])
                    if undecided is not None:
                        moved.append((node.then, undecided))
            self._steps[threads, character] = self._closure(moved)
        return self._steps[threads, character]

    def determinize(self, most: int | None) -> Automaton:
        count = max(self._classes) + 1
        found = [self._closure([(self._first, frozenset())], at_start=True)]
        states = {found[0]: START, frozenset(): DEAD}
        transitions = [[DEAD] * count] * START
        for threads in found:  # breadth first: the list grows during the loop
            row = [self._step(threads, character) for character in range(count)]
            for reached in row:
                if reached not in states:
                    states[reached] = START + len(found)
                    found.append(reached)
            transitions.append([states[reached] for reached in row])
            if len(found) > MAX_STATES:
                self._spend(MAX_WORK)
        accepting = [START + index for index, threads in enumerate(found) if _accepts(threads)]
        shortest = _distances(transitions, accepting)
        transitions = [[state if shortest[state] < math.inf else DEAD for state in row] for row in transitions]
        return Automaton(self._edges, self._classes, transitions, shortest, most, self._work)


def _undecided(conditions: list[tuple[_Threads, bool]]) -> _Conditions | None:
    """The conditions that are still open, or None if one has failed."""
    if any(body == (frozenset() if wanted else _MATCHED) for body, wanted in conditions):
        return None
    return frozenset((body, wanted) for body, wanted in conditions if body and body != _MATCHED)


def _accepts(threads: _Threads) -> bool:
    """Whether the text matches if it ends here."""
    return any(
        node == _MATCH and all(_accepts(body) == wanted for body, wanted in conditions) for node, conditions in threads
    )


def _distances(transitions: list[list[int]], goals: list[int]) -> list[float]:
    """The fewest steps from each state to one of `goals`."""
    sources: list[set[int]] = [set() for _ in transitions]
    for state, row in enumerate(transitions):
        for reached in row:
            sources[reached].add(state)
    distances = dict.fromkeys(goals, 0)
    for state in (queue := list(goals)):  # breadth first: the list grows during the loop
        for source in sources[state] - distances.keys():
            distances[source] = distances[state] + 1
            queue.append(source)
    return [distances.get(state, math.inf) for state in range(len(transitions))]
