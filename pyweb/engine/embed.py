"""Embeds texts, or scores a reranker's pairs, packing as many into each step as fit."""

import asyncio
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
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
from pyweb.nn.step import MAX_SEQUENCES, ROW, USUAL_ROWS, step_bytes
from pyweb.results import Progress
from pyweb.weights.formats import Floats
from pyweb.weights.pooling import Pooling


@dataclass(eq=False)
class _Job:
    """One caller's texts. `done` is set when all their vectors are there."""

    done: "asyncio.Future[None]"
    progress: Progress | None = None
    """None while texts are still being tokenized, since their total is not known yet."""
    texts: list[Text] = field(default_factory=list)
    vectors: list[Floats] = field(default_factory=list)
    planned: int = 0
    sum: Floats | float = 0.0
    """The sum of the states so far of the text that is being read back, which may take several steps."""


class _Share(NamedTuple):
    """The positions of one text that a step runs."""

    job: _Job
    text: int
    positions: range


_Steps = list[list[_Share]]
"""The steps of one run of a program. There are several only for the chunks of an encoder's long text."""


class _Sent(NamedTuple):
    shares: list[_Share]
    sums: "asyncio.Future[list[bytes]]"
    sent_at: float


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

    async def embed(self, batches: Iterator[list[Text]], progress: Progress) -> tuple[Floats, int]:
        """The vectors, and how many tokens the texts have in all. The GPU works while later batches are tokenized."""
        self._jobs.add(job := _Job(asyncio.get_running_loop().create_future()))
        try:
            batch = next(batches, [])
            for following in batches:
                self._add(job, batch)
                await asyncio.sleep(0)
                if job.done.done():  # Its steps have failed.
                    await job.done
                batch = following
            progress(self._stage, 0, len(job.texts) + len(batch))
            job.progress = progress
            self._add(job, batch)
            if job.texts:
                await job.done
        finally:
            job.done.cancel()
            self._jobs.remove(job)
            if job in self._queue:
                self._queue.remove(job)

        vectors = np.array(job.vectors, np.float32).reshape(-1, self._width)
        if not np.isfinite(vectors).all():
            raise DeviceError(
                "the model's vectors are not finite numbers; its weights may be damaged, so convert it again"
            )
        return vectors, sum(len(text.tokens) for text in job.texts)

    def _add(self, job: _Job, texts: list[Text]) -> None:
        self._engine.lock.keep_running(self._work)
        if texts and job.planned == len(job.texts):
            self._queue.appendleft(job)
        job.texts += texts

    async def _work(self) -> None:
        in_flight: deque[_Sent] = deque()
        planned: deque[_Steps] = deque()
        try:
            while self._queue or planned or in_flight:
                self._engine.lock.check_open()
                if (self._queue or planned) and len(in_flight) < max(self._engine.pace.batches_in_flight, 2):
                    if not planned:
                        planned += self._plan()
                    steps = planned.popleft()
                    if not all(share.job.done.done() for share in steps[0]):  # A long text's caller may have left.
                        in_flight.append(await self._send(steps))
                else:
                    self._receive(in_flight[0], await asyncio.shield(in_flight[0].sums))
                    in_flight.popleft()
        except BaseException as error:
            await asyncio.gather(*(sent.sums for sent in in_flight), return_exceptions=True)
            self._queue.clear()
            waiting = [job.done for job in self._jobs if not job.done.done()]
            if not isinstance(error, Exception):
                for done in waiting:
                    done.cancel()
                raise
            for done in waiting:
                done.set_exception(error)

    def _plan(self) -> list[_Steps]:
        """Plans the next runs of a program: a step of whole texts, or else the chunks of one long text.

        A decoder takes chunks one at a time, and an encoder all at once. A recurrent model takes one text per step.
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
            return [[step] for step in _cut(shares[0], [*range(0, rows, chunk), rows])]
        if rows > max(chunk, USUAL_ROWS):  # A power of two of steps, so that few programs are recorded.
            steps = power_of_two(ceil_div(rows, USUAL_ROWS))
            return [_cut(shares[0], [rows * i // steps for i in range(steps + 1)])]
        return [[shares]]

    async def _send(self, steps: _Steps) -> _Sent:
        programs, device = self._engine.programs, self._engine.workspace.device
        shares, rows = [share for step in steps for share in step], [*map(_rows, steps)]
        programs.map_in_order(shares[0].positions.start + sum(rows))
        # The bucket is at least MAX_SEQUENCES rows, since the attention kernel for fewer is only causal.
        depth = max(share.positions.stop for share in shares)
        *earlier, last = (await programs.embed(max(*rows, MAX_SEQUENCES), depth, len(steps))).pieces
        filled = list(zip(steps, programs.pooled_steps, strict=False))
        for own, step in filled:
            self._write(own, step)
        for piece in earlier:
            device.submit([piece])
        reads = [
            device.read(step.sums.buffer, len(own) * programs.width * 4, [] if i else [last])
            for i, (own, step) in enumerate(filled)
        ]
        return _Sent(shares, asyncio.gather(*reads), time.perf_counter())

    def _write(self, shares: Sequence[_Share], step: PooledStep) -> None:
        """Each text is a sequence, in the slots after the previous text."""
        tokens, bounds = [], []
        for job, index, positions in shares:
            whole, pooled = job.texts[index]
            tokens.append(whole[positions.start : positions.stop])
            bounds.append((positions.start, len(positions), len(whole), pooled.start, pooled.stop))
        first, count, length, *pooled_ends = np.array(bounds).T
        start = np.cumsum(count) - count
        rows, spans = np.zeros(count.sum(), ROW), np.zeros((count.sum(), 2), np.uint32)
        rows["token"], rows["start"] = np.concatenate(tokens), start.repeat(count)
        rows["position"] = np.arange(len(rows)) + (first - start).repeat(count)
        rows["visible"] = rows["position"] + 1 if self._blueprint.causal else length.repeat(count)
        spans[: len(shares)] = (start + np.clip(pooled_ends - first, 0, count)).T
        write = self._engine.workspace.device.write
        write(step.spans.buffer, 0, spans.tobytes())
        write(step.step.buffer, 0, step_bytes(rows))
        if self._window:  # The kernels bound a window behind a row, and `visible` bounds it ahead.
            rows["visible"] = np.minimum(rows["visible"], rows["position"] + self._window)
            write(step.window_step.buffer, 0, step_bytes(rows))

    def _receive(self, sent: _Sent, data: Sequence[bytes]) -> None:
        self._engine.has_answered = True
        if self._queue:
            self._engine.resize_steps(_rows(sent.shares), time.perf_counter() - sent.sent_at)
        ended, totals, counts = [], [], []
        for (job, index, positions), sums in zip(
            sent.shares, np.frombuffer(b"".join(data), np.float32).reshape(len(sent.shares), -1), strict=True
        ):
            job.sum = job.sum + sums if positions.start else sums
            if positions.stop == len(job.texts[index].tokens):
                ended.append(job)
                totals.append(job.sum)
                counts.append(len(job.texts[index].pooled))
        vectors = self._finish(np.array(totals) / np.array(counts, np.float32)[:, None]) if ended else ()
        for job, vector in zip(ended, vectors, strict=True):
            job.vectors.append(vector)
        for job in {share.job for share in sent.shares}:
            if job.progress and not job.done.done():
                try:
                    job.progress(self._stage, len(job.vectors), len(job.texts))
                except Exception as error:  # One caller's callback must not fail the others.
                    job.done.set_exception(error)
                if len(job.vectors) == len(job.texts) and not job.done.done():
                    job.done.set_result(None)

    def _finish(self, vectors: Floats) -> Floats:
        """Takes the texts' pooled states to their embeddings, or to their scores."""
        with np.errstate(all="ignore"):  # `embed` reports what is not finite.
            for layer in self._blueprint.head:
                vectors = layer(vectors)
            if self._pooling.normalize:
                vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[:, : self._pooling.width]  # They are cut after normalizing, as sentence-transformers does.


def _rows(shares: Sequence[_Share]) -> int:
    return sum(len(share.positions) for share in shares)


def _cut(share: _Share, bounds: Sequence[int]) -> _Steps:
    return [[share._replace(positions=range(first, stop))] for first, stop in pairwise(bounds)]
