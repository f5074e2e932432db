"""Computes the mask of the tokens that a rule allows, by parsing the whole vocabulary at once in NumPy.

Tokens go through a rule in groups, and the result for each subrule and group is cached. Few tokens outlast the first
subrules, so the depths of the stack are never visited, and a new schema or count finds nearly all of its work done.
"""

import sys
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import Unsupported
from pyweb.text.grammar.derivatives import derivative
from pyweb.text.grammar.rules import ByteClass, Choice, Concat, FreeText, Lazy, Literals, Repeat, Rule, bitset
from pyweb.text.grammar.scanners import ENDED, Integers, Scanner, remaining

_END = 0xFF  # the separator after each token; valid UTF-8 never has this byte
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
        return self._token_at[suffixes.positions]

    def step(self, suffixes: Suffixes, members: int) -> list[Suffixes]:
        """Advances the tokens whose next byte is in the bitset `members`. Those that end form their own group."""
        wanted = np.unpackbits(np.frombuffer(members.to_bytes(32, "little"), np.uint8), bitorder="little").view(bool)
        positions = suffixes.positions[wanted[suffixes.next]] + 1
        ended = self.data[positions] == _END
        return [Suffixes(group, self.data) for group in (positions[ended], positions[~ended]) if len(group)]

    def scan(self, suffixes: Suffixes, scanner: Scanner, state: int) -> list[tuple[int, int, Suffixes]]:
        """Runs the scanner over all the tokens at once, until each token or the text ends.

        Returns groups of (state reached, characters added, tokens), so that one scan serves every limit on the length.
        """
        positions, byte = suffixes.positions, suffixes.next
        states, added = np.full_like(positions, state), np.zeros_like(positions)
        found_positions, found_keys = [], []
        while len(positions):
            states, more = scanner.step_all(states, byte)
            positions, added = positions + 1, added + more
            byte = self.data[positions]
            ended = byte == _END
            alive = (states > ENDED) & ~ended
            stopped = np.flatnonzero((states >= ENDED) & ~alive)
            found_positions.append(positions[stopped])
            # One sort key packs the characters added, the state, and whether the token has ended.
            found_keys.append((added[stopped] * scanner.size + states[stopped]) * 2 + ended[stopped])
            kept = np.flatnonzero(alive)
            positions, states, added, byte = positions[kept], states[kept], added[kept], byte[kept]

        keys = np.concatenate(found_keys)
        order = np.argsort(keys, kind="stable")
        positions, keys = np.concatenate(found_positions)[order], keys[order]
        groups = []
        for start, stop in pairwise([*np.flatnonzero(np.diff(keys, prepend=-1)).tolist(), len(keys)]):
            characters, reached = divmod(int(keys[start]) // 2, scanner.size)
            groups.append((reached, characters, Suffixes(positions[start:stop], self.data)))
        return groups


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
            case Lazy():
                leftover = self._match_all(rule.rule, [suffixes], accepted)
        return leftover

    def _scan(self, scanner: Scanner, state: int, suffixes: Suffixes) -> list[tuple[int, int, Suffixes]]:
        if (key := (scanner, state, suffixes)) not in self._scans:
            self._scans[key] = self._tokens.scan(suffixes, scanner, state)
            self._count_memory(group for _, _, group in self._scans[key])
        return self._scans[key]

    def _count_memory(self, groups: Iterable[Suffixes]) -> None:
        self.held_bytes += sum(_ENTRY_BYTES + group.positions.nbytes + group.next.nbytes for group in groups)
