"""Prefill, the decode loop, and the prefix that the cache keeps from one request to the next."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

import numpy as np

from pyweb.engine.pace import Pace
from pyweb.engine.prefix import Prefix
from pyweb.engine.programs import LOGIT_ROWS, Programs
from pyweb.engine.turns import Turns
from pyweb.engine.upload import Weights, upload
from pyweb.errors import DeviceError
from pyweb.graph import Workspace
from pyweb.host.protocols import Device, Program
from pyweb.models import Blueprint, Network
from pyweb.ops.sample import NOT_FINITE, RING, Sampling
from pyweb.results import Progress
from pyweb.step import TAKEN_OFFSET, causal_rows, step_bytes
from pyweb.weights.formats import Floats

_NOT_FINITE = "the model's logits are not finite numbers; its weights may be damaged, so convert it again"


class _Batch(NamedTuple):
    """Decode steps whose tokens are on their way back."""

    indices: range
    ring: "asyncio.Future[bytes]"
    sent_at: float
    steps_in_flight: int


class Engine:
    """Whoever runs anything on it must hold the turn."""

    def __init__(self, workspace: Workspace, programs: Programs, prefix: Prefix, pace: Pace) -> None:
        self.workspace, self.programs, self.prefix = workspace, programs, prefix
        self.vocabulary = programs.logits.shape[1]
        self.turns = Turns()
        self._device, self._pace = workspace.device, pace

    @classmethod
    async def start(
        cls,
        device: Device,
        network: Network,
        blueprint: Blueprint,
        weights: Weights,
        vocabulary: int,
        progress: Progress,
    ) -> "Engine":
        workspace = Workspace(device)
        await upload(workspace, blueprint, weights, progress)
        programs = Programs(workspace, network, blueprint, vocabulary)
        progress("compile", 0, 1)
        await programs.warm_up()
        progress("compile", 1, 1)
        return cls(workspace, programs, Prefix(workspace, blueprint), await Pace.measure(workspace))

    async def close(self) -> None:
        self.turns.closed = True
        async with self.turns.take(even_if_closed=True):
            if self.workspace.allocated_bytes:
                self.workspace.close()
                self.programs.forget()

    async def generate(
        self, prompt: Sequence[int], sampling: Sampling, outputs: range, boundaries: Sequence[int] = ()
    ) -> AsyncGenerator[int, None]:
        """Yields a token for each index in `outputs`. The index and the seed decide a token's random numbers.

        `boundaries` are the places where a later prompt is likely to part from this one.
        """
        programs, prefix, in_flight = self.programs, self.prefix, deque[_Batch]()

        def send(steps: Sequence[Program], indices: range) -> None:
            ring = asyncio.ensure_future(self._device.read(programs.sampler.chosen.buffer, RING * 4, steps))
            ahead = sum(len(batch.indices) for batch in in_flight)
            in_flight.append(_Batch(indices, ring, time.perf_counter(), ahead + len(indices)))

        prefix.rewind(prefix.reusable(prompt))
        for stop in prefix.worth_keeping(boundaries, len(prompt)):
            while len(prefix.tokens) < stop:
                await self.feed(prompt[:stop])
            prefix.keep()
        while len(prefix.tokens) < len(prompt):
            await self.feed(prompt)
        choose = (await programs.choose(sampling.searches)).program
        head = (await programs.head(1)).program
        programs.sampler.start(sampling, prompt if sampling.repetition_penalty != 1 else (), outputs.start)
        try:
            send([head, choose], outputs[:1])
            unsent, slots, previous = outputs[1:], len(prompt), None
            while in_flight or unsent:
                # The first token is not kept waiting while the steps after it are encoded.
                while unsent and previous is not None and len(in_flight) < self._pace.batches_in_flight:
                    indices, unsent = unsent[: self._pace.steps_a_batch], unsent[self._pace.steps_a_batch :]
                    slots += len(indices)
                    send([(await programs.decode(slots)).program, choose] * len(indices), indices)
                    prefix.absorbed = slots
                batch = in_flight[0]
                ring = np.frombuffer(await asyncio.shield(batch.ring), np.uint32).tolist()
                in_flight.popleft()
                if previous is not None:
                    self._pace.observe(batch.steps_in_flight, time.perf_counter() - batch.sent_at)
                for token in (ring[index % RING] for index in batch.indices):
                    if token == NOT_FINITE:
                        self.prefix.rewind(0)
                        raise DeviceError(_NOT_FINITE)
                    # Only what the caller took counts as cached, so steps that overshoot a stop leave no trace.
                    if previous is not None:
                        prefix.tokens.append(previous)
                    yield token
                    previous = token
        finally:
            await asyncio.gather(*(batch.ring for batch in in_flight), return_exceptions=True)

    async def logits(self, tokens: Sequence[int], last: int) -> Floats:
        """The logits after each of the last `last` tokens."""
        programs, first = self.programs, len(tokens) - last
        result = np.empty((last, self.vocabulary), np.float32)
        self.prefix.rewind(self.prefix.reusable(tokens[: first + 1]))
        while (chunk_start := len(self.prefix.tokens)) < len(tokens):
            await self.feed(tokens)
            for row in range(max(chunk_start, first), len(self.prefix.tokens), LOGIT_ROWS):
                head = await programs.head(LOGIT_ROWS)
                wanted = result[row - first : min(row + LOGIT_ROWS, len(self.prefix.tokens)) - first]
                self._device.write(programs.step.buffer, TAKEN_OFFSET, (row - chunk_start).to_bytes(4, "little"))
                data = await self._device.read(programs.logits.buffer, wanted.nbytes, [head.program])
                wanted[:] = np.frombuffer(data, np.float32).reshape(wanted.shape)
        if not np.isfinite(result).all():
            self.prefix.rewind(0)
            raise DeviceError(_NOT_FINITE)
        return result

    async def feed(self, tokens: Sequence[int]) -> None:
        """Sends the next chunk of `tokens` that is not cached. Only the last goes unwaited, so a cancel is heard."""
        self.turns.check_open()
        position = len(self.prefix.tokens)
        chunk = tokens[position : position + self.programs.chunk_rows]
        prefill = await self.programs.prefill(len(chunk), position + len(chunk))
        self._device.write(self.programs.step.buffer, 0, step_bytes(causal_rows(chunk, position)))
        for piece in prefill.pieces:
            self._device.submit([piece])
        self.prefix.extend(chunk)
        if len(self.prefix.tokens) < len(tokens):
            await self.workspace.settle()
