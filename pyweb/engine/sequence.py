"""`Sequence`: one request's tokens, and how far the device has come with them."""

import asyncio
from collections.abc import Collection, Iterable
from typing import NamedTuple

from pyweb.engine.block_manager import BlockTable
from pyweb.engine.speculation import DraftPredictor
from pyweb.nn.ops.sampler import Sampling
from pyweb.text.grammar import GrammarMatcher
from pyweb.weights.formats import Floats

_STEADY_MASK = 8
"""A grammar's mask that has held for this many tokens, as in a long string, is assumed to hold for a few more."""


class Logprobs(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]


class Sequence:
    """The device samples ahead of the host, so `tokens` is only what has been read back, and `pending` bounds the rest.

    A step's result is void if `epoch` has changed since it was planned. That is how steps past an end token, or under
    an outdated grammar mask, are discarded.
    """

    def __init__(
        self,
        prompt: Iterable[int],
        max_tokens: int,
        sampling: Sampling = Sampling(),  # noqa: B008 (it is frozen)
        end_tokens: Collection[int] = (),
        matcher: GrammarMatcher | None = None,
        boundaries: Iterable[int] = (),
        speculate: bool = False,
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length, self.max_length = len(self.tokens), len(self.tokens) + max_tokens
        self.sampling, self.end_tokens, self.matcher = sampling, end_tokens, matcher
        inside = [end for end in boundaries if end < self.prompt_length] or [self.prompt_length - 1]
        self.checkpoints = {inside[0], *inside[-2:]}
        """Where a later prompt is likely to differ from this one: after its first message, and after its last two.

        Recurrent states and sliding windows can only be reused from such places.
        """
        self.predictor = DraftPredictor(self.tokens) if speculate and matcher is None else None

        # What the caller gets.
        self.logprobs: list[Logprobs] = []
        self.logits: Floats | None = None
        """Set this, in place of any `max_tokens`, to have it filled with the logits after the prompt's last tokens."""
        self.released = self.taken = self.prompt_length
        """The caller may have the tokens before `released`, and has had those before `taken`."""
        self.finished = False
        self.failure: Exception | None = None
        self.changed = asyncio.Event()
        self.admitted_at: float | None = None
        self.cached_tokens = self.drafted_tokens = self.accepted_tokens = 0

        # What the scheduler keeps.
        self.blocks = BlockTable(self.tokens)
        self.seat: int | None = None
        self.wanted = False
        """Whether a caller is waiting for more of it."""
        self.preempted = False
        self.decoding = False
        """Whether its prefill has been sent, so that the device has its last token."""
        self.computed = 0
        """How many of `tokens` the steps sent so far put in the caches."""
        self.pending = 0
        self.batches_in_flight = 0
        self.epoch = 0
        self.overshot = False
        """Whether discarded steps took its recurrent state past `computed`."""
        self.remembered = 0
        """How many of `tokens` the sampler's history on the device is known to hold."""
        self.mask: bytes | None = None
        """The grammar mask that its last step was sampled under."""
        self._same_mask = 0
        self._append_forced()

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the prefix cache, which holds no logits."""
        return len(self.tokens) - (1 if self.logits is None else len(self.logits))

    @property
    def mask_lead(self) -> int:
        """How many tokens it may sample ahead under its current grammar mask. A wrong guess wastes that many steps."""
        return self._same_mask // 4 if self._same_mask >= _STEADY_MASK else 0

    def next_mask(self) -> bytes | None:
        """The mask for the token after `tokens`."""
        if self.matcher is None:
            return None
        mask = self.matcher.mask()
        if (forced := self.matcher.forced()) is None:
            return mask
        return (1 << forced).to_bytes(len(mask), "little")  # With logprobs, even a forced token is sampled.

    def append(self, token: int, logprobs: Logprobs | None, sampled_ahead: bool) -> None:
        """Takes a sampled token. `sampled_ahead` says that the next one is already being sampled, under `mask`."""
        self.computed = len(self.tokens)
        self.logprobs += [logprobs] if logprobs else []
        self._push(token)
        length = len(self.tokens)
        self._append_forced()
        if self.finished:
            self.overshot = self.pending > 0
            self.discard_pending()
        elif len(self.tokens) > length:
            self.computed += self.pending > 0  # A step in flight has run the sampled token, which stays valid.
            self.discard_pending()
        elif self.matcher and self.next_mask() is self.mask:
            self._same_mask += 1
        elif self.matcher:
            self._same_mask = 0
            if sampled_ahead:
                self.discard_pending()

    def discard_pending(self) -> None:
        """Voids the steps in flight. If the sequence goes on, it does so by prefilling the tokens past `computed`."""
        self.epoch, self.pending, self.decoding, self._same_mask = self.epoch + 1, 0, False, 0
        self.remembered = min(self.remembered, self.computed)

    def _push(self, token: int) -> None:
        if self.predictor:
            self.predictor.observe(token)
        if self.matcher:
            self.matcher.push(token)
        self.tokens.append(token)
        ended = token in self.end_tokens or (self.matcher is not None and self.matcher.finished)
        self.finished = ended or len(self.tokens) == self.max_length

    def _append_forced(self) -> None:
        """Text that the grammar forces needs no sampling, and is prefilled in one step."""
        if self.matcher and self.sampling.logprobs is None:
            while not self.finished and (token := self.matcher.forced()) is not None:
                self._push(token)
