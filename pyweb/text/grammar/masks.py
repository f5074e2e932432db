"""Finds the tokens that a rule allows, by parsing the whole vocabulary at once.

Tokens go through a rule in groups, and each part's result for each group is kept. Few tokens outlive the first parts,
so the depths of a stack are never visited, and a count or a schema that is new still finds nearly all the work done.

Groups of tokens that have been read up to some byte, and the NumPy work of reading on.
"""

import sys
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import Unsupported
from pyweb.text.grammar.parser import after
from pyweb.text.grammar.rules import Byte, Choice, Concat, Deferred, Repeat, Rule, Text, Words, bits
from pyweb.text.grammar.scanners import ENDED, Scanner, less

Integers = NDArray[np.int32]

END = 0xFF
"""Follows each token. UTF-8 has no such byte."""


class Tails:
    """What is still unread of some tokens, as positions in `Spellings.data`."""

    def __init__(self, positions: Integers, data: NDArray[np.uint8]) -> None:
        self.positions = positions
        self.next = data[positions]
        self.first_bytes = bits(np.flatnonzero(np.bincount(self.next)).tolist())


class Spellings:
    """The bytes of all tokens in a row. A token with none is never allowed."""

    def __init__(self, tokens: Sequence[bytes]) -> None:
        tokens = [b"" if END in token else token for token in tokens]
        lengths = np.fromiter(map(len, tokens), np.int32, len(tokens))
        self._text = bytes([END]).join([*tokens, b""])
        self._ends = np.cumsum(lengths + 1, dtype=np.int32) - 1
        self._starts = self._ends - lengths
        self.data = np.frombuffer(self._text, np.uint8)
        self._token_at = np.repeat(np.arange(len(tokens), dtype=np.int32), lengths + 1)
        self.unread = Tails(self._starts[lengths > 0], self.data)

    def __getitem__(self, token: int) -> bytes:
        return self._text[self._starts[token] : self._ends[token]] if 0 <= token < len(self._ends) else b""

    def tokens(self, tails: Tails) -> Integers:
        return self._token_at[tails.positions]

    def step(self, tails: Tails, members: int) -> list[Tails]:
        """Reads one byte of the tokens whose next is among `members`."""
        wanted = np.unpackbits(np.frombuffer(members.to_bytes(32, "little"), np.uint8), bitorder="little").view(bool)
        positions = tails.positions[wanted[tails.next]] + 1
        spent = self.data[positions] == END
        return [Tails(group, self.data) for group in (positions[spent], positions[~spent]) if len(group)]

    def scan(self, tails: Tails, scanner: Scanner, phase: int) -> list[tuple[int, int, Tails]]:
        """Reads all tokens at once, a byte at a time, until they or the text end.

        They come back grouped by the phase reached and the characters added, which serves every limit on the length.
        """
        moves, additions = scanner.table[..., 0].ravel(), scanner.table[..., 1].ravel()
        positions, byte = tails.positions, tails.next
        phases, added = np.full_like(positions, phase), np.zeros_like(positions)
        found_positions, found_kinds = [], []
        while len(positions):
            move = phases * 256 + byte
            positions, phases, added = positions + 1, moves[move], added + additions[move]
            byte = self.data[positions]
            spent = byte == END
            going = (phases > ENDED) & ~spent
            stopped = np.flatnonzero((phases >= ENDED) & ~going)
            found_positions.append(positions[stopped])
            found_kinds.append((added[stopped] * len(scanner.moves) + phases[stopped]) * 2 + spent[stopped])
            kept = np.flatnonzero(going)
            positions, phases, added, byte = positions[kept], phases[kept], added[kept], byte[kept]

        kinds = np.concatenate(found_kinds)
        order = np.argsort(kinds, kind="stable")
        positions, kinds = np.concatenate(found_positions)[order], kinds[order]
        groups = []
        for start, stop in pairwise([*np.flatnonzero(np.diff(kinds, prepend=-1)).tolist(), len(kinds)]):
            characters, reached = divmod(int(kinds[start]) // 2, len(scanner.moves))
            groups.append((reached, characters, Tails(positions[start:stop], self.data)))
        return groups


_ENTRY_BYTES = 700
"""A generous charge for a key, the few rules that only it keeps alive, or the objects around an array."""


class Outcome(NamedTuple):
    allowed: frozenset[Tails]
    """Tokens that end within the rule, or just where it does."""
    onward: frozenset[Tails]
    """Tokens that have bytes left where the rule may end."""


_REFUSED = Outcome(frozenset(), frozenset())


class Masks:
    def __init__(self, spellings: Spellings, end_tokens: Iterable[int], vocabulary: int) -> None:
        self._spellings = spellings
        self._end_tokens = [token for token in end_tokens if 0 <= token < vocabulary]
        self._bits = -(-vocabulary // 32) * 32
        self.forget()

    def forget(self) -> None:
        self.held_bytes = 0
        self._outcomes: dict[tuple[Rule, Tails], Outcome] = {}
        self._scans: dict[tuple[Scanner, int, Tails], list[tuple[int, int, Tails]]] = {}
        self._masks: dict[tuple[frozenset[Tails], bool], bytes] = {}
        self._distinct_outcomes: dict[Outcome, Outcome] = {}
        self._distinct_masks: dict[bytes, bytes] = {}

    def of(self, rule: Rule) -> bytes:
        key = self._read(rule, self._spellings.unread).allowed, rule.may_be_empty
        if key not in self._masks:
            self._masks[key] = self._pack(*key)
        return self._masks[key]

    def _pack(self, allowed: frozenset[Tails], complete: bool) -> bytes:
        flags = np.zeros(self._bits, bool)
        flags[self._end_tokens] = complete
        for tails in allowed:
            flags[self._spellings.tokens(tails)] = True
        if not flags.any():
            raise Unsupported("this model has no token for the text that must come next; loosen the schema")
        mask = np.packbits(flags, bitorder="little").tobytes()
        self.held_bytes += _ENTRY_BYTES + (0 if mask in self._distinct_masks else len(mask))
        return self._distinct_masks.setdefault(mask, mask)

    def _read(self, rule: Rule, tails: Tails) -> Outcome:
        if not (rule.first_bytes & tails.first_bytes or rule.may_be_empty):
            return _REFUSED
        if (outcome := self._outcomes.get((rule, tails))) is None:
            allowed: set[Tails] = set()
            onward = self._parse(rule, tails, allowed)
            outcome = Outcome(frozenset(allowed), frozenset(onward))
            if outcome not in self._distinct_outcomes:
                self.held_bytes += sum(map(sys.getsizeof, outcome))
            outcome = self._outcomes[rule, tails] = self._distinct_outcomes.setdefault(outcome, outcome)
            self.held_bytes += _ENTRY_BYTES
        return outcome

    def _read_all(self, rule: Rule, groups: Iterable[Tails], allowed: set[Tails]) -> set[Tails]:
        onward: set[Tails] = set()
        for tails in groups:
            outcome = self._read(rule, tails)
            allowed |= outcome.allowed
            onward |= outcome.onward
        return onward

    def _parse(self, rule: Rule, tails: Tails, allowed: set[Tails]) -> set[Tails]:
        """Adds to `allowed`, and returns the tokens that go onward."""
        onward = {tails} if rule.may_be_empty else set()
        match rule:
            case Byte(members):
                groups = self._spellings.step(tails, members)
                self._charge(groups)
                for group in groups:
                    (allowed if group.first_bytes >> END else onward).add(group)
            case Text(scanner, phase, least, most):
                for reached, added, group in self._scan(scanner, phase, tails):
                    if scanner.can_end(reached, least - added, less(most, added)):
                        (onward if reached == ENDED and not group.first_bytes >> END else allowed).add(group)
            case Words(texts):
                self.held_bytes += sys.getsizeof(texts) + sum(map(sys.getsizeof, texts))
                shared = rule.first_bytes & tails.first_bytes
                while shared:
                    byte = shared.bit_length() - 1
                    shared ^= 1 << byte
                    if going := self._read_all(Byte(1 << byte), [tails], allowed):
                        onward |= self._read_all(after(rule, bytes([byte])), going, allowed)
            case Concat():
                going = {tails}
                while going and isinstance(rule, Concat):
                    going, rule = self._read_all(rule.first, going, allowed), rule.rest
                onward = self._read_all(rule, going, allowed)
            case Choice():
                for branch in rule.branches:
                    onward |= self._read_all(branch, [tails], allowed)
            case Repeat(each, least, most):
                going, count = {tails}, 0
                while going and count != most:
                    going, count = self._read_all(each, going, allowed) - onward, count + 1
                    if count >= least:
                        onward |= going
            case Deferred():
                onward = self._read_all(rule.rule, [tails], allowed)
        return onward

    def _scan(self, scanner: Scanner, phase: int, tails: Tails) -> list[tuple[int, int, Tails]]:
        if (key := (scanner, phase, tails)) not in self._scans:
            self._scans[key] = self._spellings.scan(tails, scanner, phase)
            self._charge(group for _, _, group in self._scans[key])
        return self._scans[key]

    def _charge(self, groups: Iterable[Tails]) -> None:
        self.held_bytes += sum(_ENTRY_BYTES + group.positions.nbytes + group.next.nbytes for group in groups)
