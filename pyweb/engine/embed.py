"""Embeds texts, packing as many into each step as fit."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from pyweb.engine.engine import Engine
from pyweb.errors import BadArgument, ContextOverflow, DeviceError, Error, TextFault
from pyweb.nn.step import MAX_ROWS, MAX_SEQUENCES, causal_rows, step_bytes
from pyweb.results import Progress
from pyweb.text.tokenizer import Tokenizer
from pyweb.weights.formats import Floats
from pyweb.weights.pack import Pack
from pyweb.weights.pooling import Pooling

_TOKENIZING_SECONDS = 0.002
"""Tokenizing many texts lets other requests run this often."""


class Text(NamedTuple):
    tokens: NDArray[np.uint32]
    pooled: range
    """The positions whose states are averaged."""


def longest_text(pack: Pack, engine: Engine) -> int:
    """The most tokens that a text may have. With bidirectional attention it must fit in one step."""
    assert pack.pooling is not None
    stated = pack.pooling.max_seq_length or pack.tokenizer_config.get("model_max_length")
    longest = stated if type(stated) is int and stated > 2 else 1 << 30
    return longest if engine.programs.causal else min(longest, MAX_ROWS)


async def prepare_texts(
    texts: Iterable[str],
    pooling: Pooling,
    tokenizer: Tokenizer,
    most: int,
    kind: str,
    prefix: str | None,
    truncate: bool,
) -> list[Text]:
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        raise BadArgument(f"texts must be a list of strings, not {type(texts).__name__}; put a single text in a list")
    if kind not in ("query", "document"):
        raise BadArgument(f"kind must be query or document, not {kind!r:.60}")
    if not isinstance(prefix, str | None):
        raise BadArgument(f"prefix must be a string, not {type(prefix).__name__}")
    prompt = pooling.prompts[kind] if prefix is None else prefix
    wrapped, bare = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    opening = wrapped.index(bare[0])  # special tokens before a text
    closing = len(wrapped) - opening - len(bare)  # and after it
    skipped = len(tokenizer.encode(prompt)) - closing if prompt and not pooling.includes_prompt else 0

    def prepare(index: int, text: object) -> Text:
        if not isinstance(text, str):
            _refuse(BadArgument, index, f"is {type(text).__name__}, not a string")
        tokens = tokenizer.encode((prompt + text).lower() if pooling.lowercase else prompt + text)
        if len(tokens) > most and not truncate:
            problem = f"has {len(tokens)} tokens and the model takes {most}; split it, or ask to truncate"
            _refuse(ContextOverflow, index, problem)
        cut = opening if pooling.truncates_left else most - closing
        del tokens[cut : cut + max(len(tokens) - most, 0)]
        if not (own := range(skipped, len(tokens))):
            _refuse(BadArgument, index, "has no tokens to pool; leave empty texts out")
        return Text(np.array(tokens, np.uint32), {"mean": own, "cls": own[:1], "lasttoken": own[-1:]}[pooling.mode])

    prepared, pause_at = [], time.perf_counter() + _TOKENIZING_SECONDS
    for index, text in enumerate(texts):
        prepared.append(prepare(index, text))
        if time.perf_counter() > pause_at:
            await asyncio.sleep(0)
            pause_at = time.perf_counter() + _TOKENIZING_SECONDS
    return prepared


def _refuse(kind: type[Error], index: int, problem: str) -> NoReturn:
    raise kind(f"text {index} {problem}") from TextFault(index, problem)


@dataclass(eq=False)
class _Job:
    """One caller's texts. `done` is set when all their sums have been read back."""

    texts: Sequence[Text]
    sums: Floats
    done: "asyncio.Future[None]"
    progress: Progress
    planned: int = 0
    finished: int = 0


class _Share(NamedTuple):
    """The positions of one text that a step runs."""

    job: _Job
    text: int
    positions: range


class Embedder:
    """Fills each step with a text from every caller in turn, so that a small request overtakes a large one."""

    def __init__(self, engine: Engine, pooling: Pooling) -> None:
        self._engine, self._pooling = engine, pooling
        self._queue: deque[_Job] = deque()
        """The jobs that have texts left to plan."""
        self._jobs: set[_Job] = set()

    async def embed(self, texts: Sequence[Text], progress: Progress) -> Floats:
        progress("embed", 0, len(texts))
        self._engine.lock.keep_running(self._work)
        vectors = np.zeros((len(texts), self._engine.programs.width), np.float32)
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
        counts = np.array([len(text.pooled) for text in texts], np.float32)
        lengths = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))  # `linalg.norm` would copy all the vectors
        vectors /= np.maximum(lengths if self._pooling.normalize else counts, 1e-12)[:, None]
        # They are cut after normalizing, as sentence-transformers does.
        return np.ascontiguousarray(vectors[:, : self._pooling.width])

    async def _work(self) -> None:
        in_flight: deque[tuple[list[_Share], asyncio.Future[bytes]]] = deque()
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
        """One step of whole texts, or else the steps of one long text. A recurrent model takes one text per step."""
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
        if rows > chunk and self._engine.programs.causal:
            return [
                [shares[0]._replace(positions=range(rows)[first : first + chunk])] for first in range(0, rows, chunk)
            ]
        return [shares]

    async def _send(self, shares: Sequence[_Share]) -> "asyncio.Future[bytes]":
        """Submits one step and its pooling. Each text is a sequence, in the slots after the previous text."""
        programs, device = self._engine.programs, self._engine.workspace.device
        pieces, spans, count = [], np.zeros((MAX_ROWS, 2), np.uint32), 0
        for i, (job, index, positions) in enumerate(shares):
            tokens, pooled = job.texts[index]
            pieces.append(causal_rows(tokens[positions.start : positions.stop], positions.start, start=count))
            if not programs.causal:
                pieces[-1]["visible"] = len(tokens)
            spans[i] = [
                count + min(max(end - positions.start, 0), len(positions)) for end in (pooled.start, pooled.stop)
            ]
            count += len(positions)
        rows, depth = max(count, MAX_SEQUENCES), shares[0].positions.start + count  # Finer buckets would gain little.
        programs.map_in_order(depth)
        prefill, pool = await programs.prefill(rows, depth), await programs.pool(rows)
        device.write(programs.step.buffer, 0, step_bytes(np.concatenate(pieces)))
        device.write(programs.spans.buffer, 0, spans.tobytes())
        for piece in prefill.pieces[:-1]:
            device.submit([piece])
        size = len(shares) * programs.width * 4
        return asyncio.ensure_future(device.read(programs.sums.buffer, size, [prefill.pieces[-1], pool.program]))

    def _receive(self, shares: Sequence[_Share], data: bytes) -> None:
        for (job, index, positions), sums in zip(
            shares, np.frombuffer(data, np.float32).reshape(len(shares), -1), strict=True
        ):
            job.sums[index] += sums
            job.finished += positions.stop == len(job.texts[index].tokens)
        for job in {share.job for share in shares if not share.job.done.done()}:
            try:
                job.progress("embed", job.finished, len(job.texts))
            except Exception as error:  # One caller's callback must not fail the others.
                job.done.set_exception(error)
            if job.finished == len(job.texts) and not job.done.done():
                job.done.set_result(None)
