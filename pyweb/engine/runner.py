"""Runs the scheduler's batches on the device, and reads their tokens back. It knows no policy."""

import asyncio
import time

import numpy as np

from pyweb.engine.block_manager import Copy
from pyweb.engine.mask_graph import MaskGraph
from pyweb.engine.programs import Programs, Recorded
from pyweb.engine.scheduler import NOT_FINITE_MESSAGE, Batch, Entry, Result
from pyweb.engine.sequence import Logprobs, Sequence
from pyweb.errors import DeviceError
from pyweb.host.protocols import Device
from pyweb.nn.graph import Workspace
from pyweb.nn.step import MAX_SEQUENCES, PAGE, PAGES, PAGES_OFFSET, ROW, causal_rows, step_bytes
from pyweb.weights.formats import Floats

_SHORTEST_LEAD = 0.024
_LEAD_PER_SEQUENCE = 0.002
"""Seconds of steps in flight. With many sequences the lead is longer, since each readback wakes all their readers."""
_MAX_STEPS_PER_BATCH = 64
_LONGEST_LARGE_STEP = 0.15
"""Other requests wait until a step ends, so a prompt gets larger ones only if they take under this many seconds."""


class Pace:
    """Decides how many steps are in flight, and how long one may be.

    Together those steps must outlast a readback, or the GPU idles; but they are wasted when the reply ends.
    """

    def __init__(self, batches_in_flight: int, readback_seconds: float) -> None:
        self.batches_in_flight = batches_in_flight
        self.steps_per_batch = 1
        self._lead = max(3 * readback_seconds, _SHORTEST_LEAD)
        self.longest_step = _LONGEST_LARGE_STEP + 4 * readback_seconds

    @classmethod
    async def measure(cls, workspace: Workspace) -> "Pace":
        """Times a readback, which takes 0.1 ms natively and 100 ms in Firefox."""
        readbacks = []
        for _ in range(2):
            started = time.perf_counter()
            await workspace.synchronize()
            readbacks.append(time.perf_counter() - started)
        # On a software adapter or the cpu device, running ahead would overlap nothing.
        return cls(3 if workspace.device.capabilities.kind == "hardware" else 1, min(readbacks))

    def observe(self, steps: int, seconds: float, sequences: int) -> None:
        """Adjusts the batch size: a batch took `seconds` to come back, with `steps` in flight including its own."""
        lead = max(self._lead, _LEAD_PER_SEQUENCE * sequences)
        fitting = round(lead / self.batches_in_flight * steps / max(seconds, 1e-6))
        self.steps_per_batch = max(1, min(fitting, 2 * self.steps_per_batch, _MAX_STEPS_PER_BATCH))


class Runner:
    """A batch is sent in two halves, `forward` and then `sample`, with nothing else between them."""

    def __init__(self, device: Device, programs: Programs) -> None:
        self._device, self._programs, self._sampler = device, programs, programs.sampler
        self._unsent: list[Recorded] = []

    async def copy(self, copies: list[Copy]) -> None:
        """Makes the block manager's copies, and empties the list."""
        while copies:
            pool, *order = copies.pop(0)
            program = (await self._programs.copy(pool)).program
            self._device.write(self._programs.copy_order.buffer, 0, np.array(order, np.uint32).tobytes())
            self._device.submit([program])

    async def forward(self, batch: Batch) -> None:
        """Submits a prefill, or gets a decode step's forward pass ready for `flush` or `sample`."""
        self._unsent = []  # The last batch may have failed between its halves.
        for entry in batch.entries:
            self._map_pages(entry.sequence)
        if batch.prefill:
            await self._prefill(batch)
            return
        sequences = [each for each, _, _, width in batch.entries for _ in range(width)]
        rows = [(0, 0, self._start(each), 0, each.seat, each.images.lag, 0) for each in sequences]
        decode = await self._programs.decode(len(rows), batch.depth, drafts=len(rows) > len(batch.entries))
        self._write_step(step_bytes(np.array(rows, ROW), round=-1))
        self._unsent = [decode]

    def flush(self) -> None:
        """Submits the forward pass now, because sampling must wait. Only a batch of one step ever waits."""
        if self._unsent:
            self._device.submit([each.program for each in self._unsent])
            self._unsent = []

    def set_masks(self, graph: MaskGraph, slots: dict[int, int]) -> None:
        """Stores the graph's changes, and points some seats to their masks."""
        while graph.changed:
            node = graph.changed.pop()
            self._sampler.store_mask(
                node.slot, node.mask, {token: edge.target.slot for token, edge in node.edges.items()}
            )
        for seat, slot in slots.items():
            self._sampler.use_mask(seat, slot)

    async def sample(self, batch: Batch) -> "asyncio.Future[bytes]":
        """Submits the rest of a batch, and the readback of its results."""
        recorded, self._unsent, rows = self._unsent, [], sum(entry.samples for entry in batch.entries)
        if rows:  # The sampler is linked first, since that may move a buffer of the forward pass.
            recorded.append(await self._programs.sample(rows, batch.stages))
        programs = [(await each).program for each in recorded] * batch.steps
        size = 4 * max(batch.steps * rows * batch.stages.result_words, 1)
        return asyncio.ensure_future(self._device.read(self._sampler.results.buffer, size, programs))

    def results(self, batch: Batch, data: bytes) -> list[list[Result]]:
        """What `sample` read back, for each step and each sampled row."""
        wanted = [each.sampling.logprobs for each, _, _, samples in batch.entries for _ in range(samples)]
        if not wanted:
            return []
        words = np.frombuffer(data, np.uint32).reshape(batch.steps, len(wanted), -1)
        if not batch.stages.logprobs:
            return [[(token, None) for token in step] for step in words[..., 0].tolist()]

        def result(row: list[int], floats: list[float], count: int | None) -> Result:
            top = [*zip(row[2::2], floats[3::2], strict=True)][: min(count or 0, self._sampler.vocabulary)]
            return row[0], None if count is None else Logprobs(floats[1], top)

        return [[*map(result, step.tolist(), step.view(np.float32).tolist(), wanted)] for step in words]

    async def _prefill(self, batch: Batch) -> None:
        chunks, last_rows, count = [], [], 0
        given: list[tuple[int, Floats]] = []
        for sequence, _, positions, samples in batch.entries:
            assert sequence.seat is not None
            start, tokens = self._start(sequence), sequence.tokens
            chunks.append(causal_rows(tokens[positions.start : positions.stop], positions.start, start, sequence.seat))
            given += ((count + first, values) for first, values in sequence.images.place(chunks[-1]))
            count += len(positions)
            if samples:
                if not sequence.remembered:
                    self._sampler.start(sequence.seat, sequence.sampling, sequence.prompt_length)
                self._sampler.remember(start + sequence.remembered, tokens[sequence.remembered :])
                sequence.remembered = len(tokens)
                last_rows.append((count - 1, positions[-1], start, positions.stop, sequence.seat, 0, 0))
        prefill = await self._programs.prefill(count, batch.depth, images=bool(given))
        for first, values in given:
            self._device.write(self._programs.given_rows.buffer, first * values[0].nbytes, values.tobytes())
        self._write_step(step_bytes(np.concatenate(chunks)))
        for piece in prefill.pieces:
            self._device.submit([piece])

        first_row = 0
        for entry in batch.entries:
            await self._read_logits(entry, first_row)
            first_row += len(entry.positions)
        if last_rows:
            self._unsent = [await self._programs.head(len(last_rows))]
            self._write_step(step_bytes(np.array(last_rows, ROW)))

    async def _read_logits(self, entry: Entry, first_row: int) -> None:
        """Fills in the logits that a sequence asks for, from its rows of the last prefill."""
        sequence, _, positions, _ = entry
        if sequence.logits is None:
            return
        first = len(sequence.tokens) - len(sequence.logits)
        for position in range(max(positions.start, first), positions.stop, MAX_SEQUENCES):
            wanted = sequence.logits[position - first : min(position + MAX_SEQUENCES, positions.stop) - first]
            row, rows = first_row + position - positions.start, 1 if len(wanted) == 1 else MAX_SEQUENCES
            head = await self._programs.head(rows)
            self._write_step(step_bytes(causal_rows(range(row, row + len(wanted)), 0)))
            data = await self._device.read(self._programs.logits.buffer, wanted.nbytes, [head.program])
            wanted[:] = np.frombuffer(data, np.float32).reshape(wanted.shape)
            if not np.isfinite(wanted).all():
                sequence.failure = DeviceError(NOT_FINITE_MESSAGE)

    def _map_pages(self, sequence: Sequence) -> None:
        """Brings the sequence's part of the device's page table up to date."""
        table = sequence.blocks
        if table.unmapped:
            indices = range(min(table.unmapped), max(table.unmapped) + 1)
            entries = np.zeros(len(indices), PAGES)
            for pool, pages in table.pages.items():
                entries[pool] = [pages[index].id if index in pages else 0 for index in indices]
            offset = PAGES_OFFSET + (self._start(sequence) // PAGE + indices.start) * PAGES.itemsize
            self._device.write(self._programs.step.buffer, offset, entries.tobytes())
            table.unmapped.clear()

    def _start(self, sequence: Sequence) -> int:
        assert sequence.seat is not None
        return sequence.seat * self._programs.seat_slots

    def _write_step(self, data: bytes) -> None:
        self._device.write(self._programs.step.buffer, 0, data)
