"""Runs one request at a time: prefills what the prefix cache lacks, and then decodes."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager

import numpy as np

from pyweb.engine.decode import NOT_FINITE_ADVICE, DecodeLoop, Pace
from pyweb.engine.prefix_cache import PrefixCache
from pyweb.engine.programs import LOGIT_ROWS, Programs
from pyweb.engine.upload import Weights, upload
from pyweb.errors import DeviceError, Error
from pyweb.host.protocols import Device
from pyweb.models import Blueprint, Network
from pyweb.nn.graph import Workspace
from pyweb.nn.ops.sampler import Sampling
from pyweb.nn.step import TAKEN_OFFSET, causal_rows, step_bytes
from pyweb.results import Progress
from pyweb.text.grammar import GrammarMatcher
from pyweb.weights.formats import Floats


class EngineLock:
    """Lets requests use the engine one at a time, in the order in which they asked."""

    def __init__(self) -> None:
        self.closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = asyncio.Lock()

    def check_open(self) -> None:
        if self.closed:
            raise Error("the model is closed; load it again")

    @asynccontextmanager
    async def take(self, even_if_closed: bool = False) -> AsyncIterator[None]:
        # A lock belongs to one event loop, but a model may outlive several calls of asyncio.run.
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._lock.locked():
                raise Error("the model is busy in another event loop; share it between threads through pyweb.sync")
            self._loop, self._lock = loop, asyncio.Lock()
        async with self._lock:
            if not even_if_closed:
                self.check_open()
            yield


class Engine:
    """A network on a device. A caller must hold `lock` while it runs anything."""

    def __init__(self, workspace: Workspace, programs: Programs, prefix: PrefixCache, pace: Pace) -> None:
        self.workspace, self.programs, self.prefix = workspace, programs, prefix
        self.vocabulary = programs.logits.shape[1]
        self.lock = EngineLock()
        self._device = workspace.device
        self._decoder = DecodeLoop(workspace.device, programs, prefix, pace)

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
        try:
            await upload(workspace, blueprint, weights, progress)
            programs = Programs(workspace, network, blueprint, vocabulary)
            progress("compile", 0, 1)
            await programs.warm_up()
            progress("compile", 1, 1)
            return cls(workspace, programs, PrefixCache(workspace, blueprint), await Pace.measure(workspace))
        except BaseException:
            workspace.close()  # whoever catches the error may want the memory for a smaller model
            raise

    async def close(self) -> None:
        self.lock.closed = True
        async with self.lock.take(even_if_closed=True):
            if self.workspace.allocated_bytes:
                self.workspace.close()
                self.programs.forget()

    async def generate(
        self,
        prompt: Sequence[int],
        sampling: Sampling,
        outputs: range,
        boundaries: Sequence[int] = (),
        matcher: GrammarMatcher | None = None,
    ) -> AsyncGenerator[int, None]:
        """Yields a token for each index in `outputs`. The index and the seed decide a token's random numbers.

        `boundaries` are the positions at which a later prompt is likely to differ from this one.
        `matcher` limits the tokens to a grammar, and has accepted each token by the time that it is yielded.
        """
        prefix, tokens = self.prefix, list(prompt)
        prefix.rewind(prefix.reusable(prompt))
        for stop in prefix.worth_keeping(boundaries, len(prompt)):
            await self._prefill(prompt[:stop])
            prefix.keep()
        if matcher and matcher.forced() is not None:  # the prompt's time must not count as decoding
            await self._prefill(prompt)
            await self.workspace.synchronize()

        may_run_ahead = True
        while (remaining := outputs[len(tokens) - len(prompt) :]) and not (matcher and matcher.finished):
            if prefix.recurrent and prefix.absorbed > len(prefix.tokens):
                may_run_ahead = False  # rolling a recurrent state back means prefilling the reply again
            async with aclosing(self._decode(tokens, sampling, remaining, matcher, may_run_ahead)) as decoded:
                async for token in decoded:
                    if matcher:
                        matcher.push(token)
                    tokens.append(token)
                    yield token

    async def _decode(
        self,
        tokens: Sequence[int],
        sampling: Sampling,
        outputs: range,
        matcher: GrammarMatcher | None,
        may_run_ahead: bool,
    ) -> AsyncGenerator[int, None]:
        """Yields the tokens after `tokens` in one mode (forced, run-ahead or masked), until the mode must change."""
        if matcher and (forced := matcher.forced()) is not None:
            yield forced  # forced tokens are prefilled together later
            return
        if self.prefix.absorbed > len(self.prefix.tokens):
            self.prefix.rewind(self.prefix.reusable(tokens))
        if len(self.prefix.tokens) < len(tokens):
            await self._prefill(tokens)
            self._device.submit([(await self.programs.head(1)).program])
        if matcher and not (may_run_ahead and matcher.unconstrained):
            chosen = self._decoder.stepwise(sampling, outputs, matcher, may_run_ahead)
        else:
            chosen = self._decoder.ahead(sampling, outputs, matcher)
        async with aclosing(chosen):
            async for token in chosen:
                yield token

    async def logits(self, tokens: Sequence[int], last: int) -> Floats:
        """The logits after each of the last `last` tokens."""
        programs, first = self.programs, len(tokens) - last
        try:
            result = np.empty((last, self.vocabulary), np.float32)
        except (MemoryError, ValueError):  # ValueError is for an array too large for wasm to address
            raise DeviceError(f"{last} rows of logits do not fit in memory; ask for fewer with last=") from None
        self.prefix.rewind(self.prefix.reusable(tokens[: first + 1]))
        while (chunk_start := len(self.prefix.tokens)) < len(tokens):
            await self._prefill_chunk(tokens)
            for row in range(max(chunk_start, first), len(self.prefix.tokens), LOGIT_ROWS):
                head = await programs.head(LOGIT_ROWS)
                wanted = result[row - first : min(row + LOGIT_ROWS, len(self.prefix.tokens)) - first]
                self._device.write(programs.step.buffer, TAKEN_OFFSET, (row - chunk_start).to_bytes(4, "little"))
                data = await self._device.read(programs.logits.buffer, wanted.nbytes, [head.program])
                wanted[:] = np.frombuffer(data, np.float32).reshape(wanted.shape)
        if not np.isfinite(result).all():
            self.prefix.rewind(0)
            raise DeviceError(NOT_FINITE_ADVICE)
        return result

    async def _prefill(self, tokens: Sequence[int]) -> None:
        while len(self.prefix.tokens) < len(tokens):
            await self._prefill_chunk(tokens)

    async def _prefill_chunk(self, tokens: Sequence[int]) -> None:
        """Prefills the next chunk of `tokens`. Every chunk but the last is waited for, so that a cancel can stop it."""
        self.lock.check_open()
        position = len(self.prefix.tokens)
        chunk = tokens[position : position + self.programs.chunk_rows]
        prefill = await self.programs.prefill(len(chunk), position + len(chunk))
        self._device.write(self.programs.step.buffer, 0, step_bytes(causal_rows(chunk, position)))
        for piece in prefill.pieces:
            self._device.submit([piece])
        self.prefix.extend(chunk)
        if len(self.prefix.tokens) < len(tokens):
            await self.workspace.synchronize()
