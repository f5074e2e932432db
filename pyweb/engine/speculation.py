"""Decides when speculative decoding pays.

The device proposes and verifies the drafts (`nn/ops/propose.py`). The host only checks, on the tokens that it reads
back, whether a prompt lookup would have predicted them, so finding out that drafts would fail costs the GPU nothing.
"""

from collections.abc import Callable, Sequence

DRAFT_LENGTHS = (3, 7)
"""With the token before them, these fill a bucket of rows."""
_SMOOTHING = 1 / 12
_LEAST_GAIN = 1.1


class DraftPredictor:
    """Tracks how often the token that last followed the same two or three tokens comes again."""

    def __init__(self, tokens: list[int]) -> None:
        self.hit_rate = 0.0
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


def choose_drafts(hit_rates: Sequence[float], step_cost: Callable[[int], float]) -> list[int]:
    """How many drafts each sequence of a step gets, for the most tokens a second. `step_cost` is given the rows."""
    best, plain = [0] * len(hit_rates), len(hit_rates) / step_cost(len(hit_rates))
    fastest = plain * _LEAST_GAIN
    for length in DRAFT_LENGTHS if max(hit_rates) > 0.25 else ():
        drafts = [length * (rate > 0.25) for rate in hit_rates]
        tokens = sum(rate**i for rate, count in zip(hit_rates, drafts, strict=True) for i in range(count + 1))
        if (speed := tokens / step_cost(len(drafts) + sum(drafts))) > fastest:
            best, fastest = drafts, speed
    return best
