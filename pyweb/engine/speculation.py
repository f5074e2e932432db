"""Decides when speculative decoding pays.

The device proposes and verifies the drafts (`nn/ops/propose.py`). The host only checks, on the tokens that it reads
back, whether a prompt lookup would have predicted them, so finding out that drafts would fail costs the GPU nothing.
"""

import math
from collections import deque
from collections.abc import Callable, Sequence

from pyweb.nn.step import MAX_SEQUENCES

DRAFT_LENGTHS = (3, 7)
"""With the token before them, these fill a bucket of rows."""
_SMOOTHING = 1 / 12
_LEAST_GAIN = 1.1
_LEAST_HIT_RATE = 0.25
_HIT_AFTER_HIT = 0.6
"""Copied tokens come in runs, so a draft after a right one is taken to be at least this likely."""
_LONG_MESSAGE = 64
_ROW_COST = {"hardware": 0.06, "software": 1.0, "cpu": 0.4}
"""What each further row adds to the time of a one-row step, until that has been measured."""
_TIMINGS = 12
"""A size of step counts as measured after this many batches."""
_RETRY_AFTER = 20 * _TIMINGS
"""Larger steps than the present one are tried again after this many batches, since they may no longer be slow."""


class DraftPredictor:
    """Tracks how often the token that last followed the same two or three tokens comes again."""

    def __init__(self, tokens: list[int], last_message: int) -> None:
        """A reply to a long message often copies from it at once, so it begins with drafts."""
        self.hit_rate = _HIT_AFTER_HIT if last_message >= _LONG_MESSAGE else 0.0
        self._tokens = tokens
        self._followers: dict[tuple[int, ...], int] = {}

    def observe(self, token: int) -> None:
        """Call it before `token` is appended to the sequence."""
        tokens, followers = self._tokens, self._followers
        if not followers:
            for size in 2, 3:
                ngrams = zip(*(tokens[i:] for i in range(size)), strict=False)
                followers.update(zip(ngrams, tokens[size:], strict=False))
        trigram, bigram = tuple(tokens[-3:]), tuple(tokens[-2:])
        self.hit_rate += _SMOOTHING * ((followers.get(trigram, followers.get(bigram)) == token) - self.hit_rate)
        followers[trigram] = followers[bigram] = token


class StepCost:
    """The relative time of a decode step, by its rows. It is measured, since it depends on the GPU and on the model."""

    def __init__(self, kind: str, bucket: Callable[[int], int]) -> None:
        self._row_cost = _ROW_COST[kind]
        self._computed = bucket if kind == "hardware" else int
        self._timings: dict[int, deque[tuple[float, int]]] = {}
        self._scales: dict[int, float] = {}
        """Measured seconds over the estimate, by the rows that are computed."""
        self._observed = 0

    def __call__(self, rows: int) -> float:
        """The cost of a size of step that has not been measured is guessed low, so that it gets tried and measured."""
        if rows > MAX_SEQUENCES:
            return math.inf
        size, guess = self._computed(rows), min(self._scales.values(), default=1.0)
        if size < min(self._scales, default=0):
            guess /= MAX_SEQUENCES  # Otherwise drafts that began at once would never be compared with plain steps.
        return self._estimate(rows) * self._scales.get(size, guess)

    def observe(self, rows: int, steps: int, seconds: float) -> None:
        size = self._computed(rows)
        self._observed += 1
        if self._observed % _RETRY_AFTER == 0:
            self._scales = {each: scale for each, scale in self._scales.items() if each <= size}
        timings = self._timings.setdefault(size, deque(maxlen=_TIMINGS))
        timings.append((seconds, steps))
        if len(timings) == _TIMINGS:
            seconds_each, steps_each = zip(*sorted(timings)[:-1], strict=True)  # The longest may be a stall.
            self._scales[size] = max(sum(seconds_each) / sum(steps_each), 1e-6) / self._estimate(rows)

    def _estimate(self, rows: int) -> float:
        return 1 + self._row_cost * (self._computed(rows) - 1)


def choose_drafts(hit_rates: Sequence[float], step_cost: Callable[[int], float]) -> list[int]:
    """How many drafts each sequence of a step gets, for the most tokens a second. `step_cost` is given the rows."""
    best, plain = [0] * len(hit_rates), len(hit_rates) / step_cost(len(hit_rates))
    fastest = plain * _LEAST_GAIN
    for length in DRAFT_LENGTHS if max(hit_rates) > _LEAST_HIT_RATE else ():
        drafts = [length * (rate > _LEAST_HIT_RATE) for rate in hit_rates]
        tokens = len(drafts) + sum(
            rate * max(rate, _HIT_AFTER_HIT) ** i
            for rate, count in zip(hit_rates, drafts, strict=True)
            for i in range(count)
        )
        if (speed := tokens / step_cost(len(drafts) + sum(drafts))) > fastest:
            best, fastest = drafts, speed
    return best
