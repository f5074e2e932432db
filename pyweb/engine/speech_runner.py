"""Runs Whisper on the device for a batch of windows: encodes each, then decodes them together. It knows no policy."""

import asyncio
import time
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyweb.audio.tokens import SpeechTokens
from pyweb.engine.engine import Engine
from pyweb.engine.programs import Recorded, plain_step
from pyweb.engine.scheduler import NOT_FINITE_MESSAGE
from pyweb.engine.stage import Stage
from pyweb.errors import DeviceError
from pyweb.models.whisper import Whisper
from pyweb.nn.graph import Graph, Tensor, power_of_two
from pyweb.nn.ops.sampler import NOT_FINITE
from pyweb.nn.ops.timestamps import ALLOWED, PICKED, pick_timed
from pyweb.nn.step import MAX_SEQUENCES, PAGE, ROW, Rows, causal_rows, step_bytes
from pyweb.weights.formats import Floats

_MOST_WINDOWS = {"hardware": MAX_SEQUENCES, "software": 4, "cpu": 4}
_CROSS_CACHE_BYTES = 3 << 29
"""The most memory for a batch's cross-attention. WebGPU does not tell a GPU's, so its largest binding bounds it too."""
_UNSPLIT_DEPTH = 256
"""A window's text is short, so programs are recorded for a depth at which its attention is not split."""


class SpeechRunner:
    """Each window of a batch has a seat: its slots in the caches, and its row in every step."""

    def __init__(self, engine: Engine, network: Whisper, tokens: SpeechTokens, parameters: int) -> None:
        self._engine, self._network, self._tokens = engine, network, tokens
        self._workspace = workspace = engine.workspace
        self._device, gpu = workspace.device, workspace.device.capabilities
        seat_bytes = len(network.blocks) * network.cross_slots * 2 * network.hidden * 2
        self.seats = max(1, min(_MOST_WINDOWS[gpu.kind], min(gpu.binding_bytes, _CROSS_CACHE_BYTES) // seat_bytes))
        self._stage = Stage(workspace, network.encoder, parameters // 4)  # half the weights, on half the rows
        self._step = plain_step(workspace, self.seats * network.slots)
        self._cross_step = plain_step(workspace, self.seats * network.cross_slots)
        suppressed = np.isin(np.arange(network.vocabulary), tokens.suppressed).astype(np.uint32)
        self._suppressed = workspace.allocate(Tensor(suppressed.shape, np.uint32), suppressed.tobytes())
        self._allowed = workspace.allocate(Tensor((MAX_SEQUENCES,), ALLOWED))
        self._picked = workspace.allocate(Tensor((network.length, self.seats), PICKED))
        self._logits = Tensor((0, network.vocabulary))
        self._recorded: dict[Hashable, Recorded] = {}

    def reserve(self, seats: int) -> None:
        """Makes room for that many windows. Doing so before a batch spares copying the caches during it."""
        network = self._network
        for block in network.blocks:
            block.own.cache.grow(self._workspace, seats * network.slots // PAGE)
            block.cross_cache.grow(self._workspace, seats * network.cross_slots // PAGE)

    async def encode(self, seat: int, spectrogram: Floats) -> None:
        """Submits the encoder's work on a window, and stores the keys and values that the decoder will attend to."""
        network = self._network
        await self._stage.run([spectrogram], [len(spectrogram)])
        store = await self._record("store", network.cross_slots)
        self._write(self._cross_step, causal_rows([0] * network.encoder.length, 0, seat * network.cross_slots))
        self._device.submit([store.program])

    async def logits(self, count: int, position: int, token: int) -> Floats:
        """Runs one token in each of the first `count` seats, and reads their logits back."""
        forward = await self._record("forward", count)
        self._write_steps(count, position, token)
        data = await self._device.read(self._logits.buffer, count * self._network.vocabulary * 4, [forward.program])
        logits = np.frombuffer(data, np.float32).reshape(count, -1)
        if not np.isfinite(logits).all():
            raise DeviceError(NOT_FINITE_MESSAGE)
        return logits

    async def decode(
        self, wanted: Sequence[bool], prompt: Sequence[int], first_times: int, temperature: float
    ) -> list[NDArray[Any]]:
        """Each seat's tokens after `prompt` and their log-probabilities, up to its end token.

        Decoding stops when the `wanted` seats have ended. The first token is among the first `first_times` timestamps.
        """
        count, tokens, device, pace = len(wanted), self._tokens, self._device, self._engine.pace
        forward, pick = [(await self._record(name, count)).program for name in ("forward", "pick")]
        for position, token in enumerate(prompt):
            self._write_steps(count, position, token)
            if position < len(prompt) - 1:
                device.submit([forward])
        stop_time = min(tokens.first_time + first_times, self._network.vocabulary)
        rule = tokens.first_time, tokens.first_time, stop_time, temperature
        device.write(self._allowed.buffer, 0, np.array([rule] * count, ALLOWED).tobytes())

        first = position = len(prompt) - 1
        stride = self._picked.shape[1]
        going, picked = np.array(wanted), np.zeros((0, count), PICKED)
        sent: deque[tuple[asyncio.Future[bytes], int, float]] = deque()
        try:
            while going.any() and (sent or position < self._network.length - 1):
                self._engine.lock.check_open()
                steps = min(pace.steps_per_batch, self._network.length - 1 - position)
                if steps and len(sent) < pace.batches_in_flight:
                    position += steps
                    read = device.read(
                        self._picked.buffer, position * stride * PICKED.itemsize, [forward, pick] * steps
                    )
                    sent.append((asyncio.ensure_future(read), position - first - len(picked), time.perf_counter()))
                    continue
                results, in_flight, sent_at = sent[0]
                picked = np.frombuffer(await asyncio.shield(results), PICKED).reshape(-1, stride)[first:, :count]
                sent.popleft()
                pace.observe(in_flight, time.perf_counter() - sent_at, 1)
                if (picked["token"] == NOT_FINITE).any():
                    raise DeviceError(NOT_FINITE_MESSAGE)
                going &= (picked["token"] != tokens.end).all(axis=0)
                self._write_cross_step(going)
        finally:
            await asyncio.gather(*(results for results, _, _ in sent), return_exceptions=True)
        return [own[: np.append(own["token"] == tokens.end, True).argmax() + 1] for own in picked.T]

    def _write_steps(self, count: int, position: int, token: int) -> None:
        rows = [causal_rows([token], position, seat * self._network.slots, seat) for seat in range(count)]
        self._write(self._step, np.concatenate(rows))
        self._write_cross_step(np.ones(count, bool))

    def _write_cross_step(self, going: NDArray[np.bool]) -> None:
        """A window that has ended stays in the batch, but attends to only one encoder state, so that it is cheap."""
        rows = np.zeros(len(going), ROW)
        rows["start"] = np.arange(len(going)) * self._network.cross_slots
        rows["visible"] = np.where(going, self._network.encoder.length, 1)
        self._write(self._cross_step, rows)

    def _write(self, step: Tensor, rows: Rows) -> None:
        self._device.write(step.buffer, 0, step_bytes(rows))

    def _record(self, name: str, rows: int) -> Recorded:
        network, tokens = self._network, self._tokens
        if name != "store" and rows > 1:
            rows = max(power_of_two(rows), 4)
        if (key := (name, rows, self._workspace.tuning)) not in self._recorded:
            graph = Graph(
                self._workspace, self._cross_step if name == "store" else self._step, rows, _UNSPLIT_DEPTH, True
            )
            graph.cross_step, graph.cross_depth = self._cross_step, network.cross_slots
            if name == "store":
                network.store(graph.view(self._stage.output, rows))
            elif name == "forward":
                network.logits(network.forward(graph)).store_in(self._logits)
            else:
                state = self._suppressed, self._allowed, self._picked
                pick_timed(graph.view(self._logits, rows), *state, tokens.end, tokens.first_time)
            self._recorded[key] = Recorded(self._workspace, graph, submits=1)
        return self._recorded[key]
