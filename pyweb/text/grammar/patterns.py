"""The scanner of text that must match regular expressions: their automaton, behind a decoder of bytes to characters."""

import json
import math
from bisect import bisect_right
from functools import lru_cache

import numpy as np

from pyweb.text.grammar.automata import Automaton, Pattern, automaton
from pyweb.text.grammar.regex import CODE_POINTS
from pyweb.text.grammar.rules import Rule, free_text
from pyweb.text.grammar.scanners import DEAD, ENDED, Integers, Scanner

_Move = tuple[int, int]  # the decoder's next node, and the symbol that it hands to the automaton
_INVALID: _Move = (0, 0)
_ESCAPED = [*map(chr, range(0x20)), '"', "\\"]


def matching(patterns: frozenset[Pattern], most: int | None = None, closing: str = "", escapes: bool = False) -> Rule:
    """Text of up to `most` characters that meets the patterns, and then the ASCII character `closing`.

    With `escapes`, it is written as `json.dumps` writes a string. With no `closing`, the rule must come last.
    """
    if closing and not escapes:
        patterns |= {Pattern(f"\\x{ord(closing):02x}", wanted=False)}
    dfa = automaton(patterns)
    most = min((limit for limit in (most, dfa.most) if limit is not None), default=None)
    return free_text(_scanner(dfa, closing, escapes), 0, most)


class _PatternScanner(Scanner):
    """A state is a node of the decoder, which is 0 between characters, times `_count`, plus a state of the automaton.

    The decoder's symbols are the automaton's classes, then `_partial` inside a character, then `_close`. The two tables
    are kept apart because their product would be large.
    """

    def __init__(self, dfa: Automaton, closing: str, escapes: bool) -> None:
        self._dfa, self._open_ended, self._count = dfa, not closing, len(dfa.transitions)
        self._partial = len(dfa.transitions[0])
        self._close = self._partial + 1
        self._transitions = [
            [*row, state, ENDED if dfa.shortest[state] == 0 else DEAD] for state, row in enumerate(dfa.transitions)
        ]
        self._decoder: list[tuple[_Move, ...]] = [()]
        self._classes_ahead: list[set[int]] = [set()]  # for each node, the classes that its character may yet have
        self._nodes: dict[tuple[_Move, ...], int] = {}
        self._decoder[0] = self._first_bytes(closing, escapes)
        self.size = self._count * len(self._decoder)
        self._next_nodes, self._symbols = np.array(self._decoder, np.int32).reshape(-1, 2).T.copy()
        self._table = np.array(self._transitions, np.int32)

    def step(self, state: int, byte: int) -> tuple[int, int]:
        node, symbol = self._decoder[state // self._count][byte]
        return node * self._count + self._transitions[state % self._count][symbol], int(symbol < self._partial)

    def step_all(self, states: Integers, byte: Integers) -> tuple[Integers, Integers]:
        nodes = states // self._count
        moves = nodes * 256 + byte
        symbols = self._symbols.take(moves)
        reached = self._table.take((states - nodes * self._count) * (self._close + 1) + symbols)
        return self._next_nodes.take(moves) * self._count + reached, (symbols < self._partial).astype(np.int32)

    def may_stop(self, state: int) -> bool:
        return self._open_ended and state < self._count and self._dfa.shortest[state] == 0

    def can_end(self, state: int, least: int, most: int | None) -> bool:
        node, inner = divmod(state, self._count)
        needed = 0 if state == ENDED else self._dfa.shortest[inner]
        if node:
            needed = 1 + min(self._dfa.shortest[self._transitions[inner][each]] for each in self._classes_ahead[node])
        return needed < math.inf and (most is None or needed <= most)

    def _first_bytes(self, closing: str, escapes: bool) -> tuple[_Move, ...]:
        moves = {byte: (0, self._dfa.class_of(byte)) for byte in range(0x80)}
        for lead, count, more, least in (0xC0, 32, 1, 0x80), (0xE0, 16, 2, 0x800), (0xF0, 5, 3, 0x10000):
            moves |= {lead + index: self._utf8(index << 6 * more, more, least) for index in range(count)}
        if escapes:
            moves |= dict.fromkeys(map(ord, _ESCAPED), _INVALID)
            moves[ord("\\")] = self._spelt({json.dumps(each)[2:-1].encode(): ord(each) for each in _ESCAPED})
        if closing:
            moves[ord(closing)] = 0, self._close
        return tuple(moves.get(byte, _INVALID) for byte in range(256))

    def _utf8(self, first: int, more: int, least: int) -> _Move:
        """The move into a character that is `first` plus the bits of `more` bytes. One under `least` is overlong."""
        stop = first + 64**more
        if stop <= least or first >= CODE_POINTS:
            return _INVALID
        if not more:
            return 0, self._dfa.class_of(first)
        edges = self._dfa.edges
        if least <= first and stop <= CODE_POINTS and bisect_right(edges, first) == bisect_right(edges, stop - 1):
            moves = [self._utf8(first, more - 1, least)] * 64  # All of these characters are of one class.
        else:
            moves = [self._utf8(start, more - 1, least) for start in range(first, stop, 64 ** (more - 1))]
        return self._node((*[_INVALID] * 0x80, *moves, *[_INVALID] * 0x40))

    def _spelt(self, points: dict[bytes, int]) -> _Move:
        """The move into one of these characters, by the rest of its spelling."""
        if b"" in points:
            return 0, self._dfa.class_of(points[b""])
        moves = [_INVALID] * 256
        for byte in {text[0] for text in points}:
            moves[byte] = self._spelt({text[1:]: point for text, point in points.items() if text[0] == byte})
        return self._node(tuple(moves))

    def _node(self, moves: tuple[_Move, ...]) -> _Move:
        if moves not in self._nodes:
            self._nodes[moves] = len(self._decoder)
            self._decoder.append(moves)
            ahead = (self._classes_ahead[node] if node else {symbol} for node, symbol in set(moves))
            self._classes_ahead.append(set().union(*ahead))
        return self._nodes[moves], self._partial


_scanner = lru_cache(256)(_PatternScanner)
