"""Embeds texts, or scores a reranker's pairs, packing as many into each step as fit."""

import asyncio
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from pyweb.engine.engine import Engine
from pyweb.engine.programs import PooledStep
from pyweb.engine.texts import Text
from pyweb.errors import DeviceError
from pyweb.models import Blueprint
from pyweb.nn import ops
from pyweb.nn.graph import ceil_div, power_of_two
from pyweb.nn.step import MAX_ROWS, MAX_SEQUENCES, causal_rows, step_bytes
from pyweb.results import Progress
from pyweb.weights.formats import Floats
from pyweb.weights.pooling import Pooling


@dataclass(eq=False)
class _Job:
    """One caller's texts. `done` is set when all their vectors are there."""

    texts: Sequence[Text]
    vectors: Floats
    done: "asyncio.Future[None]"
    progress: Progress
    planned: int = 0
    finished: int = 0
    sum: Floats | float = 0.0
    """The sum of the states so far of the text that is being read back, which may take several steps."""


class _Share(NamedTuple):
    """The positions of one text that a step runs."""

    job: _Job
    text: int
    positions: range


class Embedder:
    """Fills each step with a text from every caller in turn, so that a small request overtakes a large one."""

    def __init__(self, engine: Engine, blueprint: Blueprint, pooling: Pooling) -> None:
        self._engine, self._blueprint, self._pooling = engine, blueprint, pooling
        self._stage = "rerank" if pooling.reranker else "embed"
        windows = [cache.heads.window for cache in blueprint.caches if isinstance(cache, ops.KvCache)]
        self._window = max(filter(None, windows), default=None)
        self._width = self._finish(np.zeros((0, engine.programs.width), np.float32)).shape[1]
        self._queue: deque[_Job] = deque()
        """The jobs that have texts left to plan."""
        self._jobs: set[_Job] = set()

    async def embed(self, texts: Sequence[Text], progress: Progress) -> Floats:
        progress(self._stage, 0, len(texts))
        self._engine.lock.keep_running(self._work)
        vectors = np.zeros((len(texts), self._width), np.float32)
        if texts:
            self._jobs.add(job := _Job(texts, vectors, asyncio.get_running_loop().create_future(), progress))
            self._queue.appendleft(job)
            try:
                await job.done
            finally:
                self._jobs.remove(job)
                if job in self._queue:
                    self._queue.remove(job)

        if not np.isfinite(vectors).all():
            raise DeviceError(
                "the model's vectors are not finite numbers; its weights may be damaged, so convert it again"
            )
        return vectors

    async def _work(self) -> None:
        in_flight: deque[tuple[list[_Share], asyncio.Future[list[bytes]]]] = deque()
        planned: deque[list[_Share]] = deque()
        try:
            while self._queue or planned or in_flight:
                self._engine.lock.check_open()
                if (self._queue or planned) and len(in_flight) < max(self._engine.pace.batches_in_flight, 2):
                    if not planned:
                        planned += self._plan()
                    shares = planned.popleft()
                    if not all(share.job.done.done() for share in shares):  # A long text's caller may have left.
                        in_flight.append((shares, await self._send(shares)))
                else:
                    self._receive(in_flight[0][0], await asyncio.shield(in_flight[0][1]))
                    in_flight.popleft()
        except BaseException as error:
            await asyncio.gather(*(sums for _, sums in in_flight), return_exceptions=True)
            self._queue.clear()
            waiting = [job.done for job in self._jobs if not job.done.done()]
            if not isinstance(error, Exception):
                for done in waiting:
                    done.cancel()
                raise
            for done in waiting:
                done.set_exception(error)

    def _plan(self) -> list[list[_Share]]:
        """What the next runs of a program take: whole texts, or else the chunks of one long text.

        A decoder takes those one at a time, and an encoder all at once. A recurrent model takes one text per step.
        """
        scheduler, shares, rows = self._engine.scheduler, list[_Share](), 0
        chunk = scheduler.chunk_rows
        while self._queue:
            job = self._queue[0]
            positions = range(len(job.texts[job.planned].tokens))
            if shares and (rows + len(positions) > chunk or scheduler.blocks.states):
                break
            shares.append(_Share(job, job.planned, positions))
            rows, job.planned = rows + len(positions), job.planned + 1
            self._queue.popleft()
            if job.planned < len(job.texts):
                self._queue.append(job)
        if rows > chunk and self._blueprint.causal:
            return [[share] for share in _cut(shares[0], [*range(0, rows, chunk), rows])]
        if rows > MAX_ROWS:  # A power of two of steps, so that few programs are recorded.
            steps = power_of_two(ceil_div(rows, MAX_ROWS))
            return [_cut(shares[0], [rows * i // steps for i in range(steps + 1)])]
        return [shares]

    async def _send(self, shares: Sequence[_Share]) -> "asyncio.Future[list[bytes]]":
        programs, device = self._engine.programs, self._engine.workspace.device
        rows = sum(len(share.positions) for share in shares)
        steps = [shares] if rows <= MAX_ROWS else [[share] for share in shares]
        programs.map_in_order(depth := shares[0].positions.start + rows)
        # Finer buckets would gain little, and the kernel that attends for a few rows looks only backwards.
        *earlier, last = (await programs.embed(min(max(rows, MAX_SEQUENCES), MAX_ROWS), depth, len(steps))).pieces
        filled = list(zip(steps, programs.pooled_steps, strict=False))
        for own, step in filled:
            self._write(own, step)
        for piece in earlier:
            device.submit([piece])
        reads = [
            device.read(step.sums.buffer, len(own) * programs.width * 4, [] if i else [last])
            for i, (own, step) in enumerate(filled)
        ]
        return asyncio.gather(*reads)

    def _write(self, shares: Sequence[_Share], step: PooledStep) -> None:
        """Each text is a sequence, in the slots after the previous text."""
        pieces, spans, count = [], np.zeros((MAX_ROWS, 2), np.uint32), 0
        for i, (job, index, positions) in enumerate(shares):
            tokens, pooled = job.texts[index]
            pieces.append(causal_rows(tokens[positions.start : positions.stop], positions.start, start=count))
            if not self._blueprint.causal:
                pieces[-1]["visible"] = len(tokens)
            spans[i] = [
                count + min(max(end - positions.start, 0), len(positions)) for end in (pooled.start, pooled.stop)
            ]
            count += len(positions)
        rows, write = np.concatenate(pieces), self._engine.workspace.device.write
        write(step.spans.buffer, 0, spans.tobytes())
        write(step.step.buffer, 0, step_bytes(rows))
        if self._window:  # The kernels bound a window behind a row, and `visible` bounds it ahead.
            rows["visible"] = np.minimum(rows["visible"], rows["position"] + self._window)
            write(step.window_step.buffer, 0, step_bytes(rows))

    def _receive(self, shares: Sequence[_Share], data: Sequence[bytes]) -> None:
        ended, means = [], []
        for (job, index, positions), sums in zip(
            shares, np.frombuffer(b"".join(data), np.float32).reshape(len(shares), -1), strict=True
        ):
            job.sum = job.sum + sums if positions.start else sums
            if positions.stop == len(job.texts[index].tokens):
                ended.append((job, index))
                means.append(job.sum / len(job.texts[index].pooled))
        for (job, index), vector in zip(ended, self._finish(np.array(means)) if ended else (), strict=True):
            job.vectors[index] = vector
            job.finished += 1
        for job in {share.job for share in shares if not share.job.done.done()}:
            try:
                job.progress(self._stage, job.finished, len(job.texts))
            except Exception as error:  # One caller's callback must not fail the others.
                job.done.set_exception(error)
            if job.finished == len(job.texts) and not job.done.done():
                job.done.set_result(None)

    def _finish(self, vectors: Floats) -> Floats:
        """Takes the texts' pooled states to their embeddings, or to their scores."""
        with np.errstate(all="ignore"):  # `embed` reports what is not finite.
            for layer in self._blueprint.head:
                vectors = layer(vectors)
            if self._pooling.normalize:
                vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[:, : self._pooling.width]  # They are cut after normalizing, as sentence-transformers does.


def _cut(share: _Share, bounds: Sequence[int]) -> list[_Share]:
    return [share._replace(positions=range(first, stop)) for first, stop in pairwise(bounds)]
