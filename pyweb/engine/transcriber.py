"""Transcribes a recording of any length, a batch of windows at a time, and drops what the model hallucinates."""

import asyncio
import numbers
import zlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyweb.audio.mel import HOP, log_mel
from pyweb.audio.source import Recording
from pyweb.audio.tokens import SpeechTokens
from pyweb.audio.windows import Window, cut_windows, has_sound
from pyweb.engine.engine import Engine
from pyweb.engine.speech_runner import SpeechRunner
from pyweb.errors import BadArgument, about
from pyweb.host.protocols import SAMPLE_RATE
from pyweb.models.whisper import Whisper
from pyweb.nn import Blueprint, Config
from pyweb.nn.graph import ceil_div
from pyweb.results import Progress, Segment, Transcript
from pyweb.text.tokenizer import Tokenizer
from pyweb.weights.pack import Pack

_TIMESTAMP = 2 * HOP
"""The samples from one timestamp to the next."""
_TEMPERATURES = (0.2, 0.4, 0.6, 0.8)
"""Whisper's temperature fallback: a window whose text repeats itself is sampled again at each of these in turn."""
_SHORTEST_REST = SAMPLE_RATE // 4
_SHORTEST_CONTEXT = 8


class _RawSegment(NamedTuple):
    """A segment whose times are samples, and whose text still has its leading space."""

    first: int
    stop: int
    tokens: list[int]


@dataclass
class _Job:
    language: str | None
    detects: bool
    translate: bool
    previous_text: list[int]
    temperature: float
    recording: Recording
    windows: AsyncIterator[Window]
    waiting: deque[Window] = field(default_factory=deque)
    """Windows to take before any more are read, such as the rest of one whose text broke off."""
    segments: list[_RawSegment] = field(default_factory=list)
    reached: int = 0

    def offer(self, window: Window) -> None:
        if has_sound(window.samples):
            self.waiting.append(window)


class Transcriber:
    """The thresholds are Whisper's own, unless `generation_config.json` has others under Transformers' names."""

    def __init__(
        self, engine: Engine, network: Whisper, blueprint: Blueprint, pack: Pack, tokenizer: Tokenizer
    ) -> None:
        if network.length < _SHORTEST_CONTEXT:
            raise BadArgument(f"a context of {network.length} tokens holds no speech; leave context out")
        self._engine, self._tokenizer, self._bins = engine, tokenizer, network.encoder.bins
        self._frames, self._longest_prompt = 2 * network.encoder.length, network.length // 2
        self._tokens = SpeechTokens(pack, tokenizer, network.vocabulary)
        self.runner = SpeechRunner(engine, network, self._tokens, blueprint.parameters)
        settings = Config(pack.generation_config, "generation_config.json")
        self._first_times = max(settings.get("max_initial_timestamp_index", int, 50), 0) + 1
        self._no_speech = settings.get("no_speech_threshold", float, 0.6)
        self._least_logprob = settings.get("logprob_threshold", float, -1.0)
        self._most_compression = settings.get("compression_ratio_threshold", float, 2.4)

    async def transcribe(
        self, audio: object, language: object, translate: bool, prompt: object, temperature: float, progress: Progress
    ) -> Transcript:
        code, recording = self._tokens.checked_language(language, translate), Recording(audio)
        with about("prompt"):
            previous_text = self._tokens.previous_text(prompt, self._longest_prompt)
        if not (isinstance(temperature, numbers.Real) and 0 <= temperature <= 1):
            with about("temperature"):
                raise BadArgument(f"temperature must be a number from 0 to 1, not {temperature!r:.60}")
        self._engine.lock.check_open()
        async with aclosing(recording.blocks()) as blocks, aclosing(cut_windows(blocks, self._frames * HOP)) as windows:
            job = _Job(code, code is None, translate, previous_text, float(temperature), recording, windows)
            while await self._has_window(job):
                progress("transcribe", job.reached // SAMPLE_RATE, ceil_div(recording.length, SAMPLE_RATE))
                async with self._engine.lock.take():  # for one batch, so that other recordings take turns
                    await self._transcribe_batch(job)
        seconds = ceil_div(recording.length, SAMPLE_RATE)
        progress("transcribe", seconds, seconds)
        found = sorted(job.segments)
        segments = [Segment(a / SAMPLE_RATE, b / SAMPLE_RATE, self._text(own).strip(), own) for a, b, own in found]
        text = self._text([token for each in found for token in each.tokens]).strip()
        return Transcript(text, job.language if found else code, segments, recording.length / SAMPLE_RATE)

    async def _has_window(self, job: _Job) -> bool:
        while not job.waiting and (window := await anext(job.windows, None)):
            job.offer(window)
        return bool(job.waiting)

    async def _transcribe_batch(self, job: _Job) -> None:
        windows = await self._encode_batch(job)
        silent = await self._detect_silence(job, len(windows))
        assert job.language is not None
        prompt = job.previous_text + self._tokens.prompt(job.language, job.translate)
        picks = await self.runner.decode([True] * len(windows), prompt, self._first_times, job.temperature)
        speech = [not seems_silent or self._is_credible(own) for seems_silent, own in zip(silent, picks, strict=True)]
        for temperature in _TEMPERATURES:
            looping = [spoken and self._loops(own["token"].tolist()) for spoken, own in zip(speech, picks, strict=True)]
            if any(looping) and temperature > job.temperature:
                for seat, own in enumerate(await self.runner.decode(looping, prompt, self._first_times, temperature)):
                    if looping[seat] and self._is_credible(own):
                        picks[seat] = own
        for window, own, spoken in zip(windows, picks, speech, strict=True):
            if spoken:
                self._keep(job, window, own["token"].tolist())
        if not job.segments and job.detects:
            job.language = None
        self._engine.has_answered = True

    async def _encode_batch(self, job: _Job) -> list[Window]:
        """The GPU encodes each window while the next is being read."""
        windows: list[Window] = []
        usual_window = self._frames * HOP * 7 // 8  # A window ends somewhere in its last quarter.
        expected = len(job.waiting) + max(job.recording.length - job.waiting[-1].stop, 0) // usual_window
        while len(windows) < self.runner.seats and await self._has_window(job):
            self._engine.lock.check_open()
            self.runner.reserve(min(max(expected, len(windows) + 1), self.runner.seats))
            window = job.waiting.popleft()
            await self.runner.encode(len(windows), log_mel(window.samples, self._frames, self._bins))
            windows.append(window)
            await asyncio.sleep(0)  # Reading samples may never wait, and other tasks need their turn.
            job.reached = max(job.reached, window.stop)
        return windows

    async def _detect_silence(self, job: _Job, count: int) -> list[bool]:
        """Whether each window seems to the model to have no speech. If the job has no language, they vote on it."""
        logits = await self.runner.logits(count, 0, self._tokens.start)
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        silent = weights[:, self._tokens.no_speech] > self._no_speech * weights.sum(axis=1)
        if job.language is None:
            codes, tokens = zip(*self._tokens.languages.items(), strict=True)
            votes = (logits if silent.all() else logits[~silent])[:, tokens].argmax(axis=1)
            job.language = codes[Counter(votes.tolist()).most_common(1)[0][0]]
        return list(silent)

    def _keep(self, job: _Job, window: Window, tokens: list[int]) -> None:
        spans, resume = self._tokens.spans(tokens)
        length = len(window.samples)
        for start, end, own in spans:
            first, stop = start * _TIMESTAMP, length if end is None else min(end * _TIMESTAMP, length)
            is_runaway = end is None and self._loops(own)
            if self._text(own).strip() and not is_runaway and has_sound(window.samples[first:stop]):
                job.segments.append(_RawSegment(window.first + first, window.first + stop, own))
        if resume and len((rest := window.after(resume * _TIMESTAMP)).samples) >= _SHORTEST_REST:
            job.offer(rest)

    def _is_credible(self, picks: NDArray[Any]) -> bool:
        """Whether a text is likely and does not repeat itself. Both count, since a repetition is very likely."""
        return bool(picks["logprob"].mean() >= self._least_logprob) and not self._loops(picks["token"].tolist())

    def _loops(self, tokens: Sequence[int]) -> bool:
        text = self._text([token for token in tokens if token < self._tokens.end]).encode()
        return len(text) > self._most_compression * len(zlib.compress(text))

    def _text(self, tokens: Sequence[int]) -> str:
        return self._tokenizer.decode(tokens)
