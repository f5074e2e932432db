"""The decode loop: the device runs steps ahead, and their tokens are read back behind it."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncGenerator, Sequence
from typing import NamedTuple

from pyweb.engine.prefix_cache import PrefixCache
from pyweb.engine.programs import Programs
from pyweb.errors import DeviceError
from pyweb.host.protocols import Device, Program
from pyweb.nn.graph import Workspace
from pyweb.nn.ops.sampler import NOT_FINITE, RING, Sampling
from pyweb.text.grammar import GrammarMatcher

_SHORTEST_LEAD = 0.012


class Pace:
    """Decides how many steps are in flight.

    Together those steps must outlast a readback, or the GPU idles; but they are wasted when the reply ends.
    """

    def __init__(self, batches_in_flight: int, readback_seconds: float) -> None:
        self.batches_in_flight = batches_in_flight
        self.steps_per_batch = 1
        self._lead = max(3 * readback_seconds, _SHORTEST_LEAD)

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

    def observe(self, steps: int, seconds: float) -> None:
        """Adjusts the batch size: a batch took `seconds` to come back, with `steps` in flight including its own."""
        fitting = round(self._lead / self.batches_in_flight * steps / max(seconds, 1e-6))
        self.steps_per_batch = max(1, min(fitting, 2 * self.steps_per_batch, RING))


NOT_FINITE_ADVICE = "the model's logits are not finite numbers; its weights may be damaged, so convert it again"


class _Batch(NamedTuple):
    """Decode steps whose tokens are on their way back."""

    indices: range
    ring: "asyncio.Future[bytes]"
    sent_at: float
    steps_in_flight: int


class DecodeLoop:
    """Yields the tokens after a prompt whose last logits are on the device, in one of two modes."""

    def __init__(self, device: Device, programs: Programs, prefix: PrefixCache, pace: Pace) -> None:
        self._device, self._programs, self._prefix, self.pace = device, programs, prefix, pace

    async def ahead(
        self, sampling: Sampling, outputs: range, matcher: GrammarMatcher | None
    ) -> AsyncGenerator[int, None]:
        """Decodes with many steps in flight under one grammar mask, and returns when the mask changes."""
        prefix, pace, in_flight = self._prefix, self.pace, deque[_Batch]()

        def send(steps: Sequence[Program], indices: range) -> None:
            earlier = sum(len(batch.indices) for batch in in_flight)
            in_flight.append(_Batch(indices, self._send(steps), time.perf_counter(), earlier + len(indices)))

        choose, mask = await self._start(sampling, outputs), matcher.mask() if matcher else None
        self._programs.sampler.allow(mask)
        try:
            send([choose], outputs[:1])
            unsent, slots, previous = outputs[1:], len(prefix.tokens), None
            while in_flight or unsent:
                # The first token is not kept waiting while the steps after it are encoded.
                while unsent and previous is not None and len(in_flight) < pace.batches_in_flight:
                    indices, unsent = unsent[: pace.steps_per_batch], unsent[pace.steps_per_batch :]
                    slots += len(indices)
                    send([(await self._programs.decode(slots)).program, choose] * len(indices), indices)
                    prefix.absorbed = slots
                batch = in_flight[0]
                ring = await asyncio.shield(batch.ring)
                in_flight.popleft()
                if previous is not None:
                    pace.observe(batch.steps_in_flight, time.perf_counter() - batch.sent_at)
                for index in batch.indices:
                    token = self._token(ring, index)
                    # Only what the caller took counts as cached, so steps that overshoot a stop leave no trace.
                    if previous is not None:
                        prefix.tokens.append(previous)
                    yield token
                    previous = token
                    if matcher and not (matcher.unconstrained and matcher.mask() is mask):
                        return
        finally:
            await asyncio.gather(*(batch.ring for batch in in_flight), return_exceptions=True)

    async def stepwise(
        self, sampling: Sampling, outputs: range, matcher: GrammarMatcher, may_run_ahead: bool
    ) -> AsyncGenerator[int, None]:
        """Decodes with a new mask for each token, and returns when a token is forced or `ahead` can take over."""
        prefix, choose = self._prefix, await self._start(sampling, outputs)
        for index in outputs:
            self._programs.sampler.allow(matcher.mask())
            ring, goes_on = self._send([choose]), index != outputs[-1]
            try:
                # Only sampling needs the next mask, so the forward pass runs while the mask is computed.
                if goes_on:
                    self._device.submit([(await self._programs.decode(prefix.absorbed + 1)).program])
                    prefix.absorbed += 1
                token = self._token(await asyncio.shield(ring), index)
            except BaseException:
                await asyncio.gather(ring, return_exceptions=True)
                raise
            if goes_on:
                prefix.tokens.append(token)
            yield token
            if matcher.finished or (may_run_ahead and matcher.unconstrained) or matcher.forced() is not None:
                return

    async def _start(self, sampling: Sampling, outputs: range) -> Program:
        """Sets up the sampler, and returns the program that samples a token."""
        history = self._prefix.tokens if sampling.repetition_penalty != 1 else ()
        self._programs.sampler.start(sampling, history, outputs.start)
        return (await self._programs.choose(sampling.searches)).program

    def _send(self, steps: Sequence[Program]) -> "asyncio.Future[bytes]":
        return asyncio.ensure_future(self._device.read(self._programs.sampler.chosen.buffer, RING * 4, steps))

    def _token(self, ring: bytes, index: int) -> int:
        token = memoryview(ring).cast("I")[index % RING]
        if token == NOT_FINITE:
            self._prefix.rewind(0)
            raise DeviceError(NOT_FINITE_ADVICE)
        return token
