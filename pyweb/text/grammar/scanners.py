"""Free text, as small automata that count its characters: the inside of a JSON string, or text up to a terminator."""

from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import TypeVar

import numpy as np

DEAD, ENDED, START = 0, 1, 2
"""Phases that every scanner has."""

Pattern = tuple[bytes, ...]
"""One way to spell a character: what each of its bytes may be."""

Position = TypeVar("Position", bound=Hashable)


class Scanner:
    """From a phase and a byte to the next phase, and to how many characters that adds to the text."""

    def __init__(
        self, start: Position, move: Callable[[Position, int], tuple[Position | int, int]], open_ended: bool = False
    ) -> None:
        """`move` gives the next position, or `DEAD` or `ENDED`, and the characters added."""
        self.open_ended = open_ended
        """Whether the text may stop anywhere."""
        phases: dict[Hashable, int] = {DEAD: DEAD, ENDED: ENDED, start: START}
        positions = [start]
        self.moves = [[(DEAD, 0)] * 256] * START
        for position in positions:
            row = [move(position, byte) for byte in range(256)]
            for reached, _ in row:
                if not isinstance(reached, int) and reached not in phases:
                    phases[reached] = len(phases)
                    positions.append(reached)
            self.moves.append([(phases[reached], added) for reached, added in row])
        self.table = np.array(self.moves, np.int32)
        self._bytes_by_move: list[dict[tuple[int, int], int]] = [{} for _ in self.moves]
        for groups, moves in zip(self._bytes_by_move, self.moves, strict=True):
            for byte, each in enumerate(moves):
                groups[each] = groups.get(each, 0) | 1 << byte
        self._surely_enough = int(self.table[..., 1].max()) + 1

    def can_end(self, phase: int, least: int, most: int | None) -> bool:
        """Whether the text can go on from here to its end, with between `least` and `most` more characters."""
        if phase == DEAD or (most is not None and most < 0):
            return False
        if phase == ENDED:
            return least <= 0
        # With room to break off a half-written terminator, any length can be reached.
        return most is None or most > self._surely_enough or self.next_bytes(phase, least, most) != 0

    @lru_cache(4096)  # noqa: B019 - it is bounded, and scanners are few
    def next_bytes(self, phase: int, least: int, most: int | None) -> int:
        """Those after which the text can still end, a bit each."""
        return sum(
            members
            for (reached, added), members in self._bytes_by_move[phase].items()
            if self.can_end(reached, least - added, less(most, added))
        )


def less(most: int | None, used: int) -> int | None:
    """What is left of a limit, if there is one."""
    return None if most is None else most - used


def _span(first: int, last: int) -> bytes:
    return bytes(range(first, last + 1))


def _after(patterns: frozenset[Pattern], byte: int) -> frozenset[Pattern]:
    return frozenset(pattern[1:] for pattern in patterns if byte in pattern[0])


_MORE = _span(0x80, 0xBF)
# Without overlong forms, surrogates, or anything past U+10FFFF.
_BEYOND_ASCII: frozenset[Pattern] = frozenset(
    {
        (_span(0xC2, 0xDF), _MORE),
        (b"\xe0", _span(0xA0, 0xBF), _MORE),
        (_span(0xE1, 0xEC) + b"\xee\xef", _MORE, _MORE),
        (b"\xed", _span(0x80, 0x9F), _MORE),
        (b"\xf0", _span(0x90, 0xBF), _MORE, _MORE),
        (_span(0xF1, 0xF3), _MORE, _MORE, _MORE),
        (b"\xf4", _span(0x80, 0x8F), _MORE, _MORE),
    }
)
_CHARACTER = _BEYOND_ASCII | {(_span(0, 0x7F),)}
_HEX = b"0123456789abcdefABCDEF"
_JSON_CHARACTER = _BEYOND_ASCII | {
    (_span(0x20, 0x7F).translate(None, b'"\\'),),
    (b"\\", b'"\\/bfnrt'),
    (b"\\", b"u", _HEX.translate(None, b"dD"), _HEX, _HEX, _HEX),
    (b"\\", b"u", b"dD", b"01234567", _HEX, _HEX),
    (b"\\", b"u", b"dD", b"89abAB", _HEX, _HEX, b"\\", b"u", b"dD", b"cdefCDEF", _HEX, _HEX),  # a surrogate pair
}


@lru_cache(1)
def json_string() -> Scanner:
    """What follows the opening quote, the closing one included."""

    def move(expected: frozenset[Pattern], byte: int) -> tuple[frozenset[Pattern] | int, int]:
        between = expected == _JSON_CHARACTER
        if between and byte == ord('"'):
            return ENDED, 0
        rest = _after(expected, byte)
        return _JSON_CHARACTER if () in rest else rest or DEAD, int(between)

    return Scanner(_JSON_CHARACTER, move)


@lru_cache(64)
def until(terminator: bytes) -> Scanner:
    return _watching(terminator, ENDED)


@lru_cache(64)
def without(forbidden: bytes) -> Scanner:
    return _watching(forbidden, DEAD)


def _watching(terminator: bytes, once_found: int) -> Scanner:
    """Bytes that may be the start of the terminator are held, and count only once they turn out not to be."""

    def move(
        position: tuple[frozenset[Pattern], bytes], byte: int
    ) -> tuple[tuple[frozenset[Pattern], bytes] | int, int]:
        rest, held = _after(position[0], byte), position[1] + bytes([byte])
        if not rest:
            return DEAD, 0
        if held == terminator:
            return once_found, 0
        added = 0
        while not terminator.startswith(held):
            added, held = added + (held[0] not in _MORE), held[1:]
        return (_CHARACTER if () in rest else rest, held), added

    return Scanner((_CHARACTER, b""), move, open_ended=once_found == DEAD)
