"""Decides which sequences' tokens go in each step. It knows no device.

Prefill steps and batches of decode steps alternate, so a long prompt holds up no reply. Steps are planned before the
earlier ones are read back, so pages are reserved for the most tokens that those may add, and a sequence gives up its
pages only when it has no step in flight.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from pyweb.engine.block_manager import BlockManager, Hit, common_length
from pyweb.engine.mask_graph import MaskGraph
from pyweb.engine.sequence import Logprobs, Sequence
from pyweb.engine.speculation import choose_drafts
from pyweb.errors import DeviceError, Error
from pyweb.nn.graph import ceil_div
from pyweb.nn.ops.sampler import NOT_FINITE, REJECTED, RESULT_WORDS, Stages
from pyweb.nn.step import MAX_SEQUENCES, PAGE

NOT_FINITE_MESSAGE = "the model's logits are not finite numbers; its weights may be damaged, so convert it again"

_OVERTAKES = 4
"""A prompt does not queue behind those that have this many times its length still to prefill."""

Result = tuple[int, Logprobs | None]


class Entry(NamedTuple):
    """One sequence's part in a batch."""

    sequence: Sequence
    epoch: int
    positions: range
    """The positions of its rows. In decoding the device chooses the positions, and these are their upper bound."""
    samples: int
    """How many of its rows are sampled in each step."""


@dataclass
class Batch:
    """What one readback waits for: a step of prefill, or a few decode steps over the same sequences."""

    entries: list[Entry]
    prefill: bool
    stages: Stages
    steps: int = 1
    mask_version: int | None = None
    """The mask graph's version when it was sampled. Sampling may wait for a mask, while the forward pass runs."""

    @property
    def depth(self) -> int:
        return max(entry.positions.stop for entry in self.entries)

    def live(self) -> Iterator[Entry]:
        """The entries that have not been discarded."""
        return (entry for entry in self.entries if entry.epoch == entry.sequence.epoch)


class Scheduler:
    def __init__(self, blocks: BlockManager, chunk_rows: int, step_cost: Callable[[int], float]) -> None:
        self.blocks, self.chunk_rows, self.step_cost = blocks, chunk_rows, step_cost
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        """Oldest first. These have seats and pages."""
        self.in_flight: deque[Batch] = deque()
        self.masks = MaskGraph()
        self.preemptions = 0

    def add(self, sequence: Sequence) -> None:
        sequence.wanted = True
        if sequence.seat is None:
            self.waiting.append(sequence)

    def abort(self, sequence: Sequence) -> None:
        """Plans no more steps for the sequence. It keeps its tokens, and can be added again."""
        sequence.wanted = False
        if sequence in self.waiting:
            self.waiting.remove(sequence)

    def retire(self) -> None:
        """Frees the seats and pages of the sequences that are leaving and have no step in flight."""
        for sequence in [each for each in reversed(self.running) if not (_goes_on(each) or each.batches_in_flight)]:
            self.blocks.release(sequence.blocks, sequence.computed, not sequence.overshot)
            self._unseat(sequence)
            if sequence.wanted and not sequence.finished:
                self.waiting.appendleft(sequence)

    def reset(self, failure: Exception) -> None:
        """Drops every sequence and the prefix cache, when it is not known which steps the device ran."""
        for sequence in [*self.running, *self.waiting]:
            if not sequence.finished:
                sequence.failure = failure
            sequence.batches_in_flight = 0
            self._unseat(sequence)
        self.waiting.clear()
        self.in_flight.clear()
        self.blocks.clear()
        self.masks.clear()

    def plan_prefill(self) -> Batch | None:
        """The next chunks of the prompts. Only one prefill is in flight, so that decoding gets in between."""
        if any(batch.prefill for batch in self.in_flight):
            return None
        self.masks.make_room()
        self._admit()
        queue = sorted(self._prefilling(), key=self._next_chunk)
        entries, room = [], self.chunk_rows
        for others, sequence in zip(reversed(range(len(queue))), queue, strict=True):
            # The shortest go first, but each gets at least an even share of the rows.
            rows = min(self._next_chunk(sequence), max(room // (others + 1), min(room, self.chunk_rows // 4)))
            positions = range(sequence.computed, sequence.computed + rows)
            if rows and self._reserve(sequence, positions.stop):
                samples = positions.stop == len(sequence.tokens) and sequence.logits is None
                entries.append(Entry(sequence, sequence.epoch, positions, int(samples)))
                sequence.computed, sequence.decoding, room = positions.stop, samples, room - rows
        return self._launch(entries, prefill=True)

    def prefill_sent(self, batch: Batch) -> None:
        """Puts a prefill's pages in the prefix cache before it has run, since any step that reads them runs later."""
        for sequence, *_ in batch.entries:
            self.blocks.publish(sequence.blocks, sequence.computed, partial=True)
            if sequence.computed in sequence.checkpoints and sequence.logits is None:
                self.blocks.snapshot(sequence.blocks, sequence.computed)

    def plan_decode(self, steps: int) -> Batch | None:
        """Up to `steps` steps for every sequence that is ready for one."""
        self.masks.make_room()
        ready = [(each, room) for each in self.running if (room := self._room(each)) > 0]
        if not ready:
            return None
        # A recurrent state cannot take back a wrong draft.
        rates = [each.predictor.hit_rate if each.predictor and not self.blocks.states else 0.0 for each, _ in ready]
        widths = [
            min(1 + drafts, room) for drafts, (_, room) in zip(choose_drafts(rates, self.step_cost), ready, strict=True)
        ]
        words = sum(widths) * Stages.of(each.sampling for each, _ in ready).result_words
        # A batch adds at most a page to a sequence, which is the room that `_admit` leaves for each.
        steps = min(
            steps,
            RESULT_WORDS // words,
            *(min(room, PAGE) // width for width, (_, room) in zip(widths, ready, strict=True)),
        )
        entries = []
        for width, (sequence, _) in zip(widths, ready, strict=True):
            stop = len(sequence.tokens) - 1 + sequence.pending + steps * width
            if not sequence.preempted and self._reserve(sequence, stop):
                entries.append(Entry(sequence, sequence.epoch, range(stop - width, stop), width))
        return self._launch(entries, prefill=False, steps=steps)

    def awaits_mask(self, batch: Batch) -> bool:
        """Whether an earlier batch must be read before this one is sampled, to know a grammar's mask."""
        return any(
            sequence.matcher and sequence.pending - samples * batch.steps > self._mask_lead(sequence)
            for sequence, _, _, samples in batch.live()
        )

    def begin_sampling(self, batch: Batch) -> dict[int, int]:
        """Adds to the graph the masks that the device has not predicted, and returns their slots, by seat."""
        slots = {}
        for sequence, _, _, samples in batch.live():
            runs_ahead = sequence.pending > samples * batch.steps
            if samples and sequence.matcher and not runs_ahead and not (sequence.node and sequence.node.slot):
                assert sequence.seat is not None
                sequence.node = self.masks.node(sequence.matcher.state, sequence.next_mask())
                slots[sequence.seat] = sequence.node.slot
                if sequence.unpredicted:
                    self.masks.learn(*sequence.unpredicted, sequence.node)
                    sequence.unpredicted = None
        batch.mask_version = self.masks.version
        return slots

    def finish(self, results: list[list[Result]]) -> None:
        """Takes the oldest batch's results: for each step, one for each row that was sampled."""
        batch, row = self.in_flight.popleft(), 0
        for entry in batch.entries:
            sequence = entry.sequence
            sequence.batches_in_flight -= 1
            for step in results if entry.samples else ():
                if entry.epoch == sequence.epoch:
                    self._accept(sequence, step[row : row + entry.samples], batch, last=step is results[-1])
            row += entry.samples
            if sequence.logits is not None and sequence.computed == len(sequence.tokens):
                sequence.finished = True
            self.blocks.publish(sequence.blocks, sequence.computed)
            # A decode step in flight reads from the last computed token on, but a prefill reads from further back.
            if not any(
                each.sequence is sequence for other in self.in_flight if other.prefill for each in other.entries
            ):
                self.blocks.trim(sequence.blocks, sequence.computed - 1, sequence.checkpoints)
            if entry.samples:
                sequence.released = len(sequence.tokens)
                sequence.changed.set()

    def _accept(self, sequence: Sequence, results: list[Result], batch: Batch, last: bool) -> None:
        sequence.pending -= len(results)
        sequence.drafted_tokens += len(results) - 1
        # Whether the token after this one has been sampled already, under a mask that the device predicted.
        sampled_ahead = sequence.matcher is not None and (
            not last
            or any(
                each.sequence is sequence
                for later in self.in_flight
                if later.mask_version is not None
                for each in later.live()
            )
        )
        try:
            for index, (token, logprobs) in enumerate(results):
                if token == NOT_FINITE:
                    raise DeviceError(NOT_FINITE_MESSAGE)
                if token != REJECTED and not sequence.finished:
                    sequence.accepted_tokens += index > 0
                    sequence.append(token, logprobs, batch.mask_version or 0, sampled_ahead)
        except Error as error:
            sequence.failure, sequence.finished, sequence.computed = error, True, 0
            sequence.discard_pending()

    def _admit(self) -> None:
        """Seats waiting sequences in order, while there is room in the pools and in the next prefill step."""
        prefilling = self._prefilling()
        for sequence in [*self.waiting]:
            if len(self.running) == MAX_SEQUENCES:
                return
            length = len(sequence.tokens)
            ahead = (left for each in prefilling if (left := len(each.tokens) - each.computed) < _OVERTAKES * length)
            if sum(min(left, self.chunk_rows // 4) for left in ahead) >= self.chunk_rows:
                continue
            hit = self.blocks.match(sequence.blocks, sequence.reusable)
            if any(self._await_prefix(sequence, hit.length, leader) for leader in prefilling):
                continue
            if missing := sequence.images.missing(hit.length):  # Its caller encodes them, and adds it again.
                sequence.images.awaited = missing
                self.abort(sequence)
                sequence.changed.set()
                continue
            promised = sum(max(ceil_div(len(each.tokens), PAGE) + 1 - each.blocks.reserved, 0) for each in self.running)
            if self.running and not self.blocks.can_admit(hit, length, promised):
                return
            self._seat(sequence, hit)
            prefilling.append(sequence)

    def _await_prefix(self, sequence: Sequence, cached: int, leader: Sequence) -> bool:
        """Whether to wait for a prefix that `leader` is about to compute. If so, it gets a checkpoint there."""
        shared = min(common_length(leader.blocks.tokens, sequence.blocks.tokens), sequence.reusable)
        stop = max([shared // PAGE * PAGE, *(each for each in leader.checkpoints if each <= shared)])
        if waits := stop > max(leader.computed, cached):
            leader.checkpoints.add(stop)
        return waits

    def _prefilling(self) -> list[Sequence]:
        return [each for each in self.running if _goes_on(each) and not each.decoding]

    def _next_chunk(self, sequence: Sequence) -> int:
        """The tokens left to prefill, as far as the next snapshot of a recurrent state."""
        stops = sequence.checkpoints if self.blocks.states and sequence.logits is None else ()
        return min([len(sequence.tokens), *(stop for stop in stops if stop > sequence.computed)]) - sequence.computed

    def _room(self, sequence: Sequence) -> int:
        """The most tokens that the next decode batch may add to the sequence."""
        # The first token is read before any step after it is sent, so that it need not wait while those are encoded.
        if not (_goes_on(sequence) and sequence.decoding) or sequence.released == sequence.prompt_length:
            return 0
        room = sequence.max_length - len(sequence.tokens) - sequence.pending
        if sequence.matcher is None:
            return room
        # The steps that may run ahead of the grammar are sent as two batches, since a submit costs the host about as
        # much as a step. If none may, one forward pass can still run while the mask for its sampling is computed.
        lead = self._mask_lead(sequence)
        return min(room, lead // 2 + 1) if sequence.pending <= max(lead - lead // 2, 1) else 0

    def _mask_lead(self, sequence: Sequence) -> int:
        return 0 if self.blocks.states else sequence.mask_lead

    def _reserve(self, sequence: Sequence, length: int) -> bool:
        """If the pool is full, the youngest sequence is preempted, to be recomputed later, unless one is leaving."""
        if self.blocks.reserve(sequence.blocks, length):
            return True
        if all(map(_goes_on, self.running)):
            self.running[-1].preempted = True
            self.preemptions += 1
        return False

    def _launch(self, entries: list[Entry], prefill: bool, steps: int = 1) -> Batch | None:
        if not entries:
            return None
        for entry in entries:
            entry.sequence.pending += entry.samples * steps
            entry.sequence.batches_in_flight += 1
        stages = Stages.of(entry.sequence.sampling for entry in entries if entry.samples)
        self.in_flight.append(batch := Batch(entries, prefill, stages, steps))
        return batch

    def _seat(self, sequence: Sequence, hit: Hit) -> None:
        self.waiting.remove(sequence)
        sequence.seat = min(set(range(MAX_SEQUENCES)) - {each.seat for each in self.running})
        self.running.append(sequence)
        self.blocks.admit(sequence.blocks, hit)
        sequence.computed, sequence.remembered = hit.length, 0
        sequence.checkpoints.add(hit.length)  # The next prompt is likely to share the same prefix.
        if sequence.admitted_at is None:
            sequence.admitted_at = time.perf_counter() - sequence.images.seconds
            sequence.cached_tokens = min(hit.length, sequence.prompt_length)

    def _unseat(self, sequence: Sequence) -> None:
        if sequence.seat is not None:
            self.running.remove(sequence)
        sequence.discard_pending()
        sequence.seat, sequence.preempted, sequence.overshot = None, False, False
        sequence.changed.set()


def _goes_on(sequence: Sequence) -> bool:
    """Whether more steps should be planned for a sequence that has a seat."""
    return sequence.wanted and not (sequence.finished or sequence.preempted)
