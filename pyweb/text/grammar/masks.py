"""Computes the mask of the tokens that a rule allows, by parsing the whole vocabulary at once in NumPy.

Tokens go through a rule in groups, and the result for each subrule and group is cached. Few tokens outlast the first
subrules, so the depths of the stack are never visited, and a new schema or count finds nearly all of its work done.
"""

import sys
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import Unsupported
from pyweb.text.grammar.derivatives import derivative
from pyweb.text.grammar.rules import (
    EMPTY,
    MANY_LITERALS,
    ByteClass,
    Choice,
    Concat,
    FreeText,
    Lazy,
    Literals,
    Repeat,
    Restricted,
    Rule,
    Table,
    bitset,
)
from pyweb.text.grammar.scanners import ENDED, Integers, Scanner, remaining

_END = 0xFF  # the separator after each token; valid UTF-8 never has this byte
_INDEX_BYTES = 120  # for each token of an `_Index`
_ENTRY_BYTES = 700  # a generous overhead for a cache entry: its key, the rules it keeps alive, its arrays' objects


class Suffixes:
    """A group of partly parsed tokens, as the position in `TokenBytes.data` of each one's next byte."""

    def __init__(self, positions: Integers, data: NDArray[np.uint8]) -> None:
        self.positions = positions
        self.next = data[positions]
        self.first_bytes = bitset(np.flatnonzero(np.bincount(self.next)).tolist())


class TokenBytes:
    """The bytes of every token, in one array. A token with no bytes is never allowed."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        tokens = [b"" if _END in token else token for token in tokens]
        lengths = np.fromiter(map(len, tokens), np.int32, len(tokens))
        self._text = bytes([_END]).join([*tokens, b""])
        self._ends = np.cumsum(lengths + 1, dtype=np.int32) - 1
        self._starts = self._ends - lengths
        self.data = np.frombuffer(self._text, np.uint8)
        self._token_at = np.repeat(np.arange(len(tokens), dtype=np.int32), lengths + 1)
        self.whole = Suffixes(self._starts[lengths > 0], self.data)

    def __getitem__(self, token: int) -> bytes:
        return self._text[self._starts[token] : self._ends[token]] if 0 <= token < len(self._ends) else b""

    def ids(self, suffixes: Suffixes) -> Integers:
        return self._token_at.take(suffixes.positions)

    def step(self, suffixes: Suffixes, members: int) -> list[Suffixes]:
        """Advances the tokens whose next byte is in the bitset `members`. Those that end form their own group."""
        return self.grouped(suffixes.positions[_flags(members).take(suffixes.next)] + 1)

    def grouped(self, positions: Integers) -> list[Suffixes]:
        """The tokens that end at these positions, and those that go on, where there are any."""
        ended = self.data[positions] == _END
        return [Suffixes(group, self.data) for group in (positions[ended], positions[~ended]) if len(group)]

    def starting_with(self, suffixes: Suffixes, members: int) -> Suffixes:
        return Suffixes(suffixes.positions[_flags(members).take(suffixes.next)], self.data)

    def split(self, suffixes: Suffixes, special: bytes) -> list[Suffixes]:
        """The tokens that have none of these bytes left, and those that have."""
        marks = np.flatnonzero(_flags(bitset([*special, _END])).take(self.data))
        plain = self.data[marks[np.searchsorted(marks, suffixes.positions)]] == _END
        return [Suffixes(suffixes.positions[each], self.data) for each in (plain, ~plain)]

    def texts(self, suffixes: Suffixes) -> list[bytes]:
        ends = self._ends[self.ids(suffixes)]
        return [self._text[start:end] for start, end in zip(suffixes.positions.tolist(), ends.tolist(), strict=True)]

    def scan(self, suffixes: Suffixes, scanner: Scanner, state: int) -> list[tuple[int, int, Suffixes]]:
        """Runs the scanner over all the tokens at once, until each token or the text ends.

        Returns groups of (state reached, characters added, tokens), so that one scan serves every limit on the length.
        """
        positions, byte = suffixes.positions, suffixes.next
        states, added = np.full_like(positions, state), np.zeros_like(positions)
        found_positions, found_keys = [positions[:0]], [positions[:0]]
        while len(positions):
            states, more = scanner.step_all(states, byte)
            positions, added = positions + 1, added + more
            byte = self.data.take(positions)
            ended = byte == _END
            alive = (states > ENDED) & ~ended
            stopped = np.flatnonzero((states >= ENDED) & ~alive)
            found_positions.append(positions[stopped])
            # One sort key packs the characters added, the state, and whether the token has ended.
            found_keys.append((added[stopped] * scanner.size + states[stopped]) * 2 + ended[stopped])
            kept = np.flatnonzero(alive)
            positions, states, added, byte = positions.take(kept), states.take(kept), added.take(kept), byte.take(kept)

        keys = np.concatenate(found_keys)
        order = np.argsort(keys, kind="stable")
        positions, keys = np.concatenate(found_positions)[order], keys[order]
        groups = []
        for start, stop in pairwise([*np.flatnonzero(np.diff(keys, prepend=-1)).tolist(), len(keys)]):
            characters, reached = divmod(int(keys[start]) // 2, scanner.size)
            groups.append((reached, characters, Suffixes(positions[start:stop], self.data)))
        return groups


def _flags(members: int) -> NDArray[np.bool]:
    return np.unpackbits(np.frombuffer(members.to_bytes(32, "little"), np.uint8), bitorder="little").view(np.bool)


class _Index:
    """A group of tokens in the order of their remaining bytes, in which to look up many literals."""

    def __init__(self, suffixes: Suffixes, texts: list[bytes]) -> None:
        self._positions, self._sorted = suffixes.positions, sorted(set(texts))
        self._longest = max(map(len, texts))
        self._ranks = {text: rank for rank, text in enumerate(self._sorted)}
        self._rank_of_token = np.fromiter(map(self._ranks.__getitem__, texts), np.int32, len(texts))

    def within(self, literals: list[bytes]) -> Integers:
        """The positions of the tokens that are a prefix of one of the literals, or all of it."""
        prefixes = {text[:stop] for text in literals for stop in range(1, min(len(text), self._longest) + 1)}
        found = np.zeros(len(self._sorted), bool)
        found[[self._ranks[text] for text in prefixes if text in self._ranks]] = True
        return self._positions[found[self._rank_of_token]]

    def beyond(self, literal: bytes) -> Integers | None:
        """The positions just past `literal` of the longer tokens that begin with it, if there are any."""
        first = bisect_right(self._sorted, literal)
        if first == len(self._sorted) or not self._sorted[first].startswith(literal):
            return None
        stop = bisect_left(self._sorted, literal + bytes([_END]))
        return self._positions[(first <= self._rank_of_token) & (self._rank_of_token < stop)] + len(literal)


class _Match(NamedTuple):
    accepted: frozenset[Suffixes]  # tokens that end inside the rule, or exactly where it does
    leftover: frozenset[Suffixes]  # context-dependent tokens: they have bytes left where the rule may end


_REJECTED = _Match(frozenset(), frozenset())


class MaskCache:
    """Masks by rule, and the partial results that they are made from. `held_bytes` estimates their memory."""

    def __init__(self, tokens: TokenBytes, end_tokens: Iterable[int], vocabulary: int) -> None:
        self._tokens = tokens
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocabulary]
        self._bits = -(-vocabulary // 32) * 32
        self.clear()

    def clear(self) -> None:
        self.held_bytes = 0
        self._matches: dict[tuple[Rule, Suffixes], _Match] = {}
        self._scans: dict[tuple[Scanner, int, Suffixes], list[tuple[int, int, Suffixes]]] = {}
        self._subgroups: dict[tuple[Suffixes, int | bytes], list[Suffixes]] = {}
        self._indices: dict[Suffixes, _Index] = {}
        self._masks: dict[tuple[frozenset[Suffixes], bool], bytes] = {}
        self._distinct_matches: dict[_Match, _Match] = {}
        self._distinct_masks: dict[bytes, bytes] = {}

    def get(self, rule: Rule) -> bytes:
        key = self._match(rule, self._tokens.whole).accepted, rule.nullable
        if key not in self._masks:
            self._masks[key] = self._pack(*key)
        return self._masks[key]

    def _pack(self, accepted: frozenset[Suffixes], complete: bool) -> bytes:
        flags = np.zeros(self._bits, bool)
        flags[self._end_tokens] = complete
        for suffixes in accepted:
            flags[self._tokens.ids(suffixes)] = True
        if not flags.any():
            raise Unsupported("this model has no token for the text that must come next; loosen the schema")
        mask = np.packbits(flags, bitorder="little").tobytes()
        self.held_bytes += _ENTRY_BYTES + (0 if mask in self._distinct_masks else len(mask))
        return self._distinct_masks.setdefault(mask, mask)

    def _match(self, rule: Rule, suffixes: Suffixes) -> _Match:
        if not (rule.first_bytes & suffixes.first_bytes or rule.nullable):
            return _REJECTED
        if (result := self._matches.get((rule, suffixes))) is None:
            accepted: set[Suffixes] = set()
            leftover = self._parse(rule, suffixes, accepted)
            result = _Match(frozenset(accepted), frozenset(leftover))
            if result not in self._distinct_matches:
                self.held_bytes += sum(map(sys.getsizeof, result))
            result = self._matches[rule, suffixes] = self._distinct_matches.setdefault(result, result)
            self.held_bytes += _ENTRY_BYTES
        return result

    def _match_all(self, rule: Rule, groups: Iterable[Suffixes], accepted: set[Suffixes]) -> set[Suffixes]:
        leftover: set[Suffixes] = set()
        for suffixes in groups:
            result = self._match(rule, suffixes)
            accepted |= result.accepted
            leftover |= result.leftover
        return leftover

    def _parse(self, rule: Rule, suffixes: Suffixes, accepted: set[Suffixes]) -> set[Suffixes]:
        """Adds the accepted tokens to `accepted`, and returns those with bytes left over."""
        leftover = {suffixes} if rule.nullable else set()
        match rule:
            case ByteClass(members):
                groups = self._tokens.step(suffixes, members)
                self._count_memory(groups)
                for group in groups:
                    (accepted if group.first_bytes >> _END else leftover).add(group)
            case FreeText(scanner, state, least, most):
                for reached, added, group in self._scan(scanner, state, suffixes):
                    if scanner.can_end(reached, least - added, remaining(most, added)):
                        (leftover if reached == ENDED and not group.first_bytes >> _END else accepted).add(group)
            case Literals(texts) if len(texts) > MANY_LITERALS:
                leftover |= self._look_up([text for text in texts if text], lambda _: EMPTY, suffixes, accepted)
            case Literals(texts):
                self.held_bytes += sys.getsizeof(texts) + sum(map(sys.getsizeof, texts))
                shared = rule.first_bytes & suffixes.first_bytes
                while shared:
                    byte = shared.bit_length() - 1
                    shared ^= 1 << byte
                    if alive := self._match_all(ByteClass(1 << byte), [suffixes], accepted):
                        leftover |= self._match_all(derivative(rule, bytes([byte])), alive, accepted)
            case Concat():
                alive = {suffixes}
                while alive and isinstance(rule, Concat):
                    alive, rule = self._match_all(rule.first, alive, accepted), rule.rest
                leftover = self._match_all(rule, alive, accepted)
            case Choice():
                for branch in rule.branches:
                    leftover |= self._match_all(branch, [suffixes], accepted)
            case Repeat(each, least, most):
                alive, count = {suffixes}, 0
                while alive and count != most:
                    alive, count = self._match_all(each, alive, accepted) - leftover, count + 1
                    if count >= least:
                        leftover |= alive
            case Table():
                leftover = self._look_up(*rule.entries(*rule.arguments), suffixes, accepted)
            case Restricted():
                plain, special = self._split(suffixes, rule.special)
                self._match_all(rule.plain, [plain], accepted)
                leftover = self._match_all(rule.rule, [special], accepted)
            case Lazy():
                leftover = self._match_all(rule.rule, [suffixes], accepted)
        return leftover

    def _look_up(
        self, literals: list[bytes], then: Callable[[int], Rule], suffixes: Suffixes, accepted: set[Suffixes]
    ) -> set[Suffixes]:
        """`_parse` for a choice of many literals, each with the rule that `then` gives for its index."""
        if suffixes not in self._indices:
            self._indices[suffixes] = _Index(suffixes, self._tokens.texts(suffixes))
            self.held_bytes += _INDEX_BYTES * len(suffixes.positions)
        index, leftover = self._indices[suffixes], set()
        accepted.add(within := Suffixes(index.within(literals), self._tokens.data))
        self._count_memory([within])
        for entry, literal in enumerate(literals):
            if (positions := index.beyond(literal)) is not None:
                self._count_memory(groups := self._tokens.grouped(positions))
                leftover |= self._match_all(then(entry), groups, accepted)
        return leftover

    def _split(self, suffixes: Suffixes, special: bytes) -> list[Suffixes]:
        if (key := (suffixes, special)) not in self._subgroups:
            self._subgroups[key] = self._tokens.split(suffixes, special)
            self._count_memory(self._subgroups[key])
        return self._subgroups[key]

    def _scan(self, scanner: Scanner, state: int, suffixes: Suffixes) -> list[tuple[int, int, Suffixes]]:
        if (key := (scanner, state, suffixes)) not in self._scans:
            # Many states begin alike, such as with a digit, and so share the few tokens that do.
            if (start := (suffixes, scanner.next_bytes(state, 0, None))) not in self._subgroups:
                self._subgroups[start] = [self._tokens.starting_with(*start)]
                self._count_memory(self._subgroups[start])
            self._scans[key] = self._tokens.scan(self._subgroups[start][0], scanner, state)
            self._count_memory(group for _, _, group in self._scans[key])
        return self._scans[key]

    def _count_memory(self, groups: Iterable[Suffixes]) -> None:
        self.held_bytes += sum(_ENTRY_BYTES + group.positions.nbytes + group.next.nbytes for group in groups)
