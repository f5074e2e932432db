"""`Sequence`: one request's tokens, and how far the device has come with them."""

import asyncio
from collections.abc import Collection, Iterable
from typing import NamedTuple

from pyweb.engine.block_manager import BlockTable
from pyweb.engine.mask_graph import Node
from pyweb.engine.sequence_images import SequenceImages
from pyweb.engine.speculation import DraftPredictor
from pyweb.nn.ops.sampler import Mask, Sampling
from pyweb.text.grammar import GrammarMatcher
from pyweb.vision.parts import PromptImage
from pyweb.weights.formats import Floats

_KNOWN_LEAD = 10
"""How many steps may run ahead of the grammar, if the mask graph already has edges out of the current mask."""
_LEAD_GROWTH = 2
"""One more step may run ahead for this many right predictions in a row."""
_FORCED_PER_STEP = 6
"""Prefilling forced text discards the steps in flight, so it must have more than this many tokens for each of them."""


class Logprobs(NamedTuple):
    logprob: float
    top: list[tuple[int, float]]


class Sequence:
    """The device samples ahead of the host, so `tokens` is only what has been read back, and `pending` bounds the rest.

    A step's result is void if `epoch` has changed since it was planned. That is how steps past an end token, or under
    a wrongly predicted grammar mask, are discarded.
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
        images: Iterable[PromptImage] = (),
    ) -> None:
        self.tokens = list(prompt)
        self.prompt_length, self.max_length = len(self.tokens), len(self.tokens) + max_tokens
        self.sampling, self.end_tokens, self.matcher = sampling, end_tokens, matcher
        inside = [end for end in boundaries if end < self.prompt_length] or [self.prompt_length - 1]
        self.checkpoints = {inside[0], *inside[-2:]}
        """Where a later prompt is likely to differ from this one: after its first message, and after its last two.

        Recurrent states and sliding windows can only be reused from such places.
        """
        self.images = SequenceImages(images)
        self.checkpoints.update(self.images.ends[-1:])  # Another question may be asked about the same images.
        last_message = inside[-1] - (inside[-2] if len(inside) > 1 else 0)
        self.predictor = DraftPredictor(self.tokens, last_message) if speculate and matcher is None else None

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
        self.blocks = BlockTable(self.images.keyed(self.tokens))
        self.seat: int | None = None
        self.wanted = False
        """Whether a caller is waiting for more of it."""
        self.preempted = False
        self.decoding = False
        """Whether its prefill has been sent, so that the device has its last token."""
        self.computed = 0
        """How many of `tokens` the steps sent so far put in the caches."""
        self.pending = 0
        """The most tokens that the steps in flight may still add."""
        self.batches_in_flight = 0
        self.epoch = 0
        self.overshot = False
        """Whether discarded steps took its recurrent state past `computed`."""
        self.remembered = 0
        """How many of `tokens` the sampler's history on the device is known to hold."""
        self.node: Node | None = None
        """The mask graph's node for the token after `tokens`, if the device has it."""
        self.unpredicted: tuple[Node, int] | None = None
        """The node and the token after which the device's prediction was last wrong."""
        self._predicted = 0
        """How many masks in a row the device has predicted right."""
        self._repeats: set[int] = set()
        """The tokens after which the mask stayed that of `node`. They get no edge, since it would usually be wrong."""
        self._append_forced()

    @property
    def reusable(self) -> int:
        """How many of its tokens may come from the prefix cache, which holds no logits."""
        return len(self.tokens) - (1 if self.logits is None else len(self.logits))

    @property
    def mask_lead(self) -> int:
        """How many tokens it may sample ahead under predicted masks. A wrong prediction wastes that many steps."""
        if self.node is None or not self.node.slot:
            return 0
        return _KNOWN_LEAD * bool(self.node.edges) + self._predicted // _LEAD_GROWTH

    def next_mask(self) -> Mask:
        """What the grammar allows after `tokens`."""
        assert self.matcher is not None
        return self.matcher.mask() if (forced := self.matcher.forced()) is None else forced

    def append(self, token: int, logprobs: Logprobs | None, mask_version: int, sampled_ahead: bool) -> None:
        """Takes a token that was sampled with that version of the mask graph.

        `sampled_ahead` says that the device has sampled the next one too, which is void if its mask was wrong.
        """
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
        elif self.node and (predicted := self.node.after(token, mask_version)).mask == self.next_mask():
            if predicted is not self.node:
                self._repeats.clear()
            else:
                self._repeats.add(token)
            self.node, self._predicted = predicted, self._predicted + 1
        elif self.node:
            self.unpredicted = None if token in self._repeats else (self.node, token)
            self._repeats.clear()
            self.node, self._predicted = None, 0
            if sampled_ahead:
                self.discard_pending()

    def discard_pending(self) -> None:
        """Voids the steps in flight. If the sequence goes on, it does so by prefilling the tokens past `computed`."""
        self.epoch, self.pending, self.decoding = self.epoch + 1, 0, False
        self.remembered, self.node, self._predicted = min(self.remembered, self.computed), None, 0
        self._repeats.clear()

    def _push(self, token: int) -> None:
        if self.predictor:
            self.predictor.observe(token)
        if self.matcher:
            self.matcher.push(token)
        self.tokens.append(token)
        self.blocks.tokens.append(token)
        ended = token in self.end_tokens or (self.matcher is not None and self.matcher.finished)
        self.finished = ended or len(self.tokens) == self.max_length

    def _append_forced(self) -> None:
        """Text that the grammar forces is prefilled in one step. If it is short, or needs logprobs, it is sampled."""
        if (
            self.matcher
            and self.sampling.logprobs is None
            and self.matcher.forced_count > _FORCED_PER_STEP * self.pending
        ):
            while not self.finished and (token := self.matcher.forced()) is not None:
                self._push(token)
