"""The engine: a network on a device, and the task that keeps its steps in flight while any request needs one."""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import NamedTuple

import numpy as np

from pyweb.engine import device_check, tuner
from pyweb.engine.block_manager import BlockManager, Pool
from pyweb.engine.probes import Probe
from pyweb.engine.programs import Programs
from pyweb.engine.runner import Pace, Runner
from pyweb.engine.scheduler import Batch, Scheduler
from pyweb.engine.sequence import Sequence
from pyweb.engine.sequence_images import SequenceImages
from pyweb.engine.speculation import StepCost
from pyweb.engine.upload import Weights, upload
from pyweb.engine.vision import Vision
from pyweb.engine.warm_up import WarmUp
from pyweb.errors import DeviceError, Error
from pyweb.host.protocols import Device
from pyweb.models import Blueprint, Network
from pyweb.nn import ops
from pyweb.nn.graph import Workspace, ceil_div
from pyweb.nn.ops.sampler import Sampling, Stages
from pyweb.nn.step import MAX_SEQUENCES, PAGE, USUAL_ROWS
from pyweb.nn.tuning import Tuning
from pyweb.results import Progress
from pyweb.weights.formats import Floats

_CHUNK_ROWS = {"hardware": USUAL_ROWS, "software": 32, "cpu": 128}
"""The rows of a prefill step. Other requests wait until a step ends, so slow devices get small ones."""


class EngineLock:
    """Lets one task at a time use the device: the one that runs the requests' steps, a profile, or `close`."""

    def __init__(self) -> None:
        self.closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = asyncio.Lock()
        self._worker: asyncio.Task[None] | None = None
        self._released_at = time.perf_counter()
        self.on_new_loop: Callable[[], None] = lambda: None

    def idle_seconds(self) -> float:
        """How long the device has gone unused. Seen from another event loop than its user's, it is never idle."""
        busy = self._lock.locked() or (self._worker and not self._worker.done())
        foreign = self._loop not in (None, asyncio.get_running_loop())
        return 0.0 if busy or foreign else time.perf_counter() - self._released_at

    def check_open(self) -> None:
        if self.closed:
            raise Error("the model is closed; load it again")

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        self._check_loop()
        async with self._lock:
            try:
                yield
            finally:
                self._released_at = time.perf_counter()

    def keep_running(self, work: Callable[[], Awaitable[None]]) -> None:
        """Starts a task that does `work` under the lock, unless it is still running."""

        async def run() -> None:
            async with self.take():
                await work()

        self.check_open()
        self._check_loop()
        if self._worker is None or self._worker.done():
            self._worker = asyncio.ensure_future(run())

    def _check_loop(self) -> None:
        # A lock belongs to one event loop, but a model may outlive several calls of asyncio.run.
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._lock.locked() or (self._worker and not self._worker.done()):
                raise Error("the model is busy in another event loop; share it between threads through pyweb.sync")
            self._loop, self._lock = loop, asyncio.Lock()
            self.on_new_loop()


class _Sent(NamedTuple):
    batch: Batch
    results: "asyncio.Future[bytes]"
    sent_at: float
    steps_in_flight: int


class Engine:
    def __init__(
        self,
        workspace: Workspace,
        programs: Programs,
        blueprint: Blueprint,
        pace: Pace,
        exact: bool,
        probes: tuple[Probe, ...],
    ) -> None:
        self.workspace, self.programs, self.pace = workspace, programs, pace
        self._exact, self._probes = exact, probes
        self.vocabulary = programs.vocabulary
        self.lock = EngineLock()
        kind = workspace.device.capabilities.kind
        self._step_cost = StepCost(kind, programs.bucket)
        blocks = BlockManager(_pools(workspace, programs, blueprint))
        self.scheduler = Scheduler(blocks, _CHUNK_ROWS[kind], self._step_cost)
        self._runner = Runner(workspace.device, programs)
        self._sent: deque[_Sent] = deque()
        self._received_at = 0.0
        self.warm_up: WarmUp | None = None
        self.vision: Vision | None = None
        self.has_answered = False
        self._needs_tuning = workspace.tuning == Tuning() and tuner.can_tune(workspace.device.capabilities)
        self._tuning_lock = asyncio.Lock()

    @classmethod
    async def start(
        cls,
        device: Device,
        network: Network,
        blueprint: Blueprint,
        weights: Weights,
        vocabulary: int,
        progress: Progress,
        exact: bool = False,
        probes: tuple[Probe, ...] = (),
    ) -> "Engine":
        """The GPU is checked with `probes` while the weights arrive and the first programs compile."""
        workspace, gpu = Workspace(device), device.capabilities
        checking = asyncio.ensure_future(device_check.verify(device, probes))

        def report(stage: str, done: int, total: int) -> None:
            if checking.done():
                checking.result()  # A failed check ends the download.
            progress(stage, done, total)

        try:
            await upload(workspace, blueprint, weights, report)
            programs = Programs(workspace, network, blueprint, vocabulary)
            if tuner.can_tune(gpu) and (tuning := await tuner.recall(gpu)):
                tuning = tuning.exact() if exact else tuning
                if await device_check.is_proven(gpu, tuning, probes):  # Otherwise `tune` probes it, in idle time.
                    programs.retune(tuning)
            progress("compile", 0, 1)
            with suppress(DeviceError):  # The check may yet choose kernels that do compile.
                await programs.compile_first()
            await asyncio.shield(checking)
            if device.capabilities != gpu:
                programs.retune(Tuning())
            await programs.compile_first()
            progress("compile", 1, 1)
            return cls(workspace, programs, blueprint, await Pace.measure(workspace), exact, probes)
        except BaseException:
            try:
                await asyncio.gather(checking, return_exceptions=True)  # Its threads must not meet a closed device.
            finally:
                workspace.close()  # whoever catches the error may want the memory for a smaller model
            raise

    def start_warm_up(self, sampling: Sampling) -> None:
        """Compiles likely programs in idle time. A software adapter skips that, since it would take up the CPU."""

        def idle_seconds() -> float:
            """An untuned GPU counts as idle after its first results, so that a busy model gets tuned too."""
            return math.inf if self.has_answered and self._needs_tuning else self.lock.idle_seconds()

        if self.workspace.device.capabilities.kind == "hardware":
            self.warm_up = WarmUp(self.tune, self.programs.likely(Stages.of([sampling])), idle_seconds)
            self.lock.on_new_loop = self.warm_up.follow

    async def tune(self) -> None:
        """Times the GPU unless that was done before, and records later programs for what it is fast at."""
        async with self._tuning_lock:
            if self._needs_tuning:
                device = self.workspace.device
                tuning = await tuner.recall(device.capabilities) or await tuner.tune(device)
                tuning = await device_check.trusted(device, tuning.exact() if self._exact else tuning, self._probes)
                await self.programs.compile_decoding_for(tuning)
                self.programs.retune(tuning)
                self._needs_tuning = False

    async def close(self) -> None:
        self.lock.closed = True
        if self.warm_up:
            await self.warm_up.stop()
        if self.vision:
            await self.vision.close()
        async with self.lock.take():
            if self.workspace.allocated_bytes:
                self.workspace.close()
                self.programs.forget()

    async def generate(self, sequence: Sequence) -> AsyncGenerator[int, None]:
        """Yields the sequence's tokens. Closing the generator pauses the sequence, and another call resumes it."""
        sequence.changed = asyncio.Event()  # the previous event may belong to an event loop that has ended
        if sequence.finished:
            sequence.released = len(sequence.tokens)
        else:
            sequence.failure = None  # A failure while it was paused lost only its cache, which is recomputed.
            self._add(sequence)
        try:
            while True:
                while sequence.taken < sequence.released:
                    sequence.taken += 1
                    yield sequence.tokens[sequence.taken - 1]
                if sequence.failure:
                    raise sequence.failure
                if sequence.finished:
                    return
                if sequence.images.awaited:
                    await self._encode_images(sequence.images)
                    self._add(sequence)
                sequence.changed.clear()
                await sequence.changed.wait()
        finally:
            self.scheduler.abort(sequence)
            while sequence.seat is not None:  # so that the next request finds its tokens in the prefix cache
                sequence.changed.clear()
                await sequence.changed.wait()

    async def logits(self, tokens: list[int], last: int) -> Floats:
        """The logits after each of the last `last` tokens."""
        sequence = Sequence(tokens, max_tokens=0)
        try:
            sequence.logits = np.empty((last, self.vocabulary), np.float32)
        except (MemoryError, ValueError):  # the second is for more than a browser can address
            raise DeviceError(f"{last} rows of logits do not fit in memory; ask for fewer with last=") from None
        async with aclosing(self.generate(sequence)) as nothing:
            await anext(nothing, None)
        return sequence.logits

    def resize_steps(self, rows: int, seconds: float) -> None:
        """Chooses the size of the next steps of prompts or texts, after one of `rows` came back in `seconds`."""
        if rows > USUAL_ROWS // 2 and self.scheduler.chunk_rows >= USUAL_ROWS:
            affordable = rows * self.pace.longest_step / max(seconds, 1e-6)
            fast = affordable > USUAL_ROWS and affordable >= self.programs.largest_bucket
            self.scheduler.chunk_rows = self.programs.largest_bucket if fast else USUAL_ROWS

    def _add(self, sequence: Sequence) -> None:
        sequence.images.awaited = []
        self.lock.keep_running(self._work)
        self.scheduler.add(sequence)

    async def _encode_images(self, images: SequenceImages) -> None:
        """This runs in the request's own task, so that other requests go on, and a damaged image fails no other."""
        assert self.vision is not None
        started = time.perf_counter()
        for image in images.awaited:
            images.encoded[image] = await self.vision.encode(image)
        images.seconds += time.perf_counter() - started

    async def _work(self) -> None:
        scheduler = self.scheduler
        try:
            while scheduler.waiting or scheduler.running:
                self.lock.check_open()
                if prefill := scheduler.plan_prefill():
                    await self._send(prefill)
                decoding = sum(not sent.batch.prefill for sent in self._sent)
                if decoding < self.pace.batches_in_flight and (
                    batch := scheduler.plan_decode(self.pace.steps_per_batch)
                ):
                    await self._send(batch)
                elif self._sent:
                    await self._receive()
                scheduler.retire()
        except BaseException as error:
            try:
                await asyncio.gather(*(sent.results for sent in self._sent), return_exceptions=True)
            finally:
                self._sent.clear()
                scheduler.reset(
                    error if isinstance(error, Exception) else Error("the model's task was cancelled; ask again")
                )
            if not isinstance(error, Exception):
                raise

    async def _send(self, batch: Batch) -> None:
        await self._runner.copy(self.scheduler.blocks.copies)
        await self._runner.forward(batch)
        while self.scheduler.awaits_mask(batch):
            self._runner.flush()
            await self._receive()
        self._runner.set_masks(self.scheduler.masks, self.scheduler.begin_sampling(batch))
        results = await self._runner.sample(batch)
        steps = batch.steps + sum(sent.batch.steps for sent in self._sent)
        self._sent.append(_Sent(batch, results, time.perf_counter(), steps))
        if batch.prefill:
            self.scheduler.prefill_sent(batch)

    async def _receive(self) -> None:
        batch, results, sent_at, steps = self._sent[0]
        data = await asyncio.shield(results)
        self._sent.popleft()
        now = time.perf_counter()
        if not batch.prefill:
            self.pace.observe(steps, now - sent_at, len(batch.entries))
            if not any(entry.sequence.matcher for entry in batch.entries):  # Waiting for masks is not the GPU's time.
                rows = sum(entry.samples for entry in batch.entries)
                self._step_cost.observe(rows, batch.steps, now - max(sent_at, self._received_at))
        elif not all(entry.samples for entry in batch.entries):  # A prompt has more steps to come.
            self.resize_steps(sum(len(entry.positions) for entry in batch.entries), now - sent_at)
        self._received_at = now
        self.has_answered |= any(entry.samples or entry.sequence.logits is not None for entry in batch.entries)
        self.scheduler.finish(self._runner.results(batch, data))


def _pools(workspace: Workspace, programs: Programs, blueprint: Blueprint) -> list[Pool]:
    """The KV cache's pools have the blueprint's budget. That of recurrent states is bounded by a binding's size."""
    pools = []
    for name in sorted({cache.pool for cache in blueprint.caches}):
        caches = [cache for cache in blueprint.caches if cache.pool == name]
        window = max((cache.heads.window or 0 for cache in caches if isinstance(cache, ops.KvCache)), default=0)
        limit = ceil_div(blueprint.slots, PAGE)
        if name == "state":
            page_bytes = max(tensor.nbytes // tensor.shape[0] for cache in caches for tensor in cache.tensors)
            limit = min(2 * MAX_SEQUENCES, workspace.device.capabilities.binding_bytes // page_bytes)
        pools.append(Pool(name, limit, programs.grow, window or None))
    return pools
