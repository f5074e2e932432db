"""Small DFAs that read free text and count its characters: the inside of a JSON string, or text up to a terminator."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]

DEAD, ENDED, START = 0, 1, 2  # the states that every scanner has: the text is rejected, is complete, or has not begun

_Pattern = tuple[bytes, ...]  # one encoding of a character: the values that each of its bytes may take
_Progress = tuple[frozenset[_Pattern], bytes]  # how the current character may go on, and the terminator matched so far
_Position = TypeVar("_Position", bound=Hashable)


class Scanner(ABC):
    """A DFA over bytes, with `size` states, that also counts the characters of the text."""

    size: int

    @abstractmethod
    def step(self, state: int, byte: int) -> tuple[int, int]:
        """The next state, and how many characters that adds to the text."""

    @abstractmethod
    def step_all(self, states: Integers, byte: Integers) -> tuple[Integers, Integers]:
        """`step` for many texts at once."""

    @abstractmethod
    def may_stop(self, state: int) -> bool:
        """Whether the text may stop here, though it could also go on."""

    @abstractmethod
    def can_end(self, state: int, least: int, most: int | None) -> bool:
        """Whether the text can be completed from `state` with `least` to `most` more characters."""

    @lru_cache(4096)  # noqa: B019 - it is bounded
    def next_bytes(self, state: int, least: int, most: int | None) -> int:
        """A bitset of the bytes after which the text can still be completed."""
        return sum(
            members
            for (reached, added), members in self._bytes_by_move(state).items()
            if self.can_end(reached, least - added, remaining(most, added))
        )

    @lru_cache(1024)  # noqa: B019 - it is bounded
    def _bytes_by_move(self, state: int) -> dict[tuple[int, int], int]:
        groups: dict[tuple[int, int], int] = {}
        for byte in range(256):
            move = self.step(state, byte)
            groups[move] = groups.get(move, 0) | 1 << byte
        return groups


class _TableScanner(Scanner):
    """A scanner that is built by following `move` from `start`. An `open_ended` one's text may stop anywhere."""

    def __init__(
        self, start: _Position, move: Callable[[_Position, int], tuple[_Position | int, int]], open_ended: bool = False
    ) -> None:
        self._open_ended = open_ended
        states: dict[Hashable, int] = {DEAD: DEAD, ENDED: ENDED, start: START}
        positions = [start]
        self._transitions = [[(DEAD, 0)] * 256] * START
        for position in positions:
            row = [move(position, byte) for byte in range(256)]
            for reached, _ in row:
                if not isinstance(reached, int) and reached not in states:
                    states[reached] = len(states)
                    positions.append(reached)
            self._transitions.append([(states[reached], added) for reached, added in row])
        self.size = len(self._transitions)
        self._reached, self._added = np.array(self._transitions, np.int32).reshape(-1, 2).T.copy()
        self._ample_room = int(self._added.max()) + 1

    def step(self, state: int, byte: int) -> tuple[int, int]:
        return self._transitions[state][byte]

    def step_all(self, states: Integers, byte: Integers) -> tuple[Integers, Integers]:
        moves = states * 256 + byte
        return self._reached.take(moves), self._added.take(moves)

    def may_stop(self, state: int) -> bool:
        return self._open_ended

    def can_end(self, state: int, least: int, most: int | None) -> bool:
        if state == DEAD or (most is not None and most < 0):
            return False
        if state == ENDED:
            return least <= 0
        # Given enough room to abandon a half-written terminator, the text can reach any length.
        return most is None or most > self._ample_room or self.next_bytes(state, least, most) != 0


def remaining(most: int | None, used: int) -> int | None:
    """What is left of an upper limit once `used` is spent. None means no limit."""
    return None if most is None else most - used


def _span(first: int, last: int) -> bytes:
    return bytes(range(first, last + 1))


def _advance(patterns: frozenset[_Pattern], byte: int) -> frozenset[_Pattern]:
    return frozenset(pattern[1:] for pattern in patterns if byte in pattern[0])


_CONTINUATION = _span(0x80, 0xBF)
# Valid UTF-8, which has no overlong forms, no surrogates and nothing past U+10FFFF.
_BEYOND_ASCII: frozenset[_Pattern] = frozenset(
    {
        (_span(0xC2, 0xDF), _CONTINUATION),
        (b"\xe0", _span(0xA0, 0xBF), _CONTINUATION),
        (_span(0xE1, 0xEC) + b"\xee\xef", _CONTINUATION, _CONTINUATION),
        (b"\xed", _span(0x80, 0x9F), _CONTINUATION),
        (b"\xf0", _span(0x90, 0xBF), _CONTINUATION, _CONTINUATION),
        (_span(0xF1, 0xF3), _CONTINUATION, _CONTINUATION, _CONTINUATION),
        (b"\xf4", _span(0x80, 0x8F), _CONTINUATION, _CONTINUATION),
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
    """Reads a JSON string from after its opening quote to its closing quote."""

    def move(expected: frozenset[_Pattern], byte: int) -> tuple[frozenset[_Pattern] | int, int]:
        between = expected == _JSON_CHARACTER
        if between and byte == ord('"'):
            return ENDED, 0
        rest = _advance(expected, byte)
        return _JSON_CHARACTER if () in rest else rest or DEAD, int(between)

    return _TableScanner(_JSON_CHARACTER, move)


@lru_cache(128)
def terminator_scanner(terminator: str | tuple[str, ...], once_found: int) -> Scanner:
    """Reads UTF-8 up to `terminator`, or one of several that do not contain each other, and enters `once_found`.

    Bytes that may be the start of the terminator count as text only once they turn out not to be.
    """
    terminators = [each.encode() for each in ([terminator] if isinstance(terminator, str) else terminator)]
    assert all(terminators), "an empty terminator"
    beginnings = {each[:end] for each in terminators for end in range(len(each))}

    def move(position: _Progress, byte: int) -> tuple[_Progress | int, int]:
        rest, held = _advance(position[0], byte), position[1] + bytes([byte])
        if not rest:
            return DEAD, 0
        if held in terminators:
            return once_found, 0
        added = 0
        while held not in beginnings:
            added, held = added + (held[0] not in _CONTINUATION), held[1:]
        return (_CHARACTER if () in rest else rest, held), added

    return _TableScanner((_CHARACTER, b""), move, open_ended=once_found == DEAD)
