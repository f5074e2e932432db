"""Cuts a recording at its pauses into windows, which can then be transcribed side by side."""

from collections.abc import AsyncGenerator, AsyncIterable
from typing import NamedTuple

import numpy as np

from pyweb.host.protocols import SAMPLE_RATE
from pyweb.weights.formats import Floats

_FRAME = SAMPLE_RATE // 50
"""Loudness is measured over 20 ms, which is also the unit of Whisper's timestamps."""
_PAUSE_FRAMES = 15
"""A pause is looked for over 0.3 s, so that a stop within a word is not taken for one."""
_SILENT_POWER = 1e-7
"""70 dB below full scale."""
_LONGEST_LEAD_FRAMES = 50
"""Whisper must begin its first segment within a second, so a longer silence before it is skipped."""
_STEADY_RATIO = 2.0
"""A sound is steady if its loudest 0.1 s has at most this many times the power of its quieter ones."""
_VOWEL_STRIDE = 8
"""Averaging this many samples keeps what is below 1 kHz, where vowels stand out even from hiss as loud as they are."""


class Window(NamedTuple):
    first: int
    """The index of its first sample in the recording."""
    samples: Floats

    @property
    def stop(self) -> int:
        return self.first + len(self.samples)

    def after(self, count: int) -> "Window":
        return Window(self.first + count, self.samples[count:])


async def cut_windows(blocks: AsyncIterable[Floats], longest: int) -> AsyncGenerator[Window, None]:
    """Windows of at most `longest` samples, each of which ends at the quietest moment of its last quarter."""
    held = Window(0, np.zeros(0, np.float32))
    async for block in blocks:
        held = _without_leading_silence(Window(held.first, np.concatenate([held.samples, block])))
        while len(held.samples) > longest:
            cut = _pause(held.samples[:longest])
            yield Window(held.first, held.samples[:cut])
            held = _without_leading_silence(held.after(cut))
    yield held


def has_sound(samples: Floats) -> bool:
    """Whether it could hold speech. Whisper invents text for silence, hiss and hum, and is often sure of it."""
    return not (_is_silent(samples) or (_is_steady(samples, 1) and _is_steady(samples, _VOWEL_STRIDE)))


def _is_silent(samples: Floats) -> bool:
    return not (_powers(samples) > _SILENT_POWER).any()


def _is_steady(samples: Floats, stride: int) -> bool:
    averaged = samples[: len(samples) // stride * stride].reshape(-1, stride).mean(axis=1) if stride > 1 else samples
    # Taking differences filters out low rumble, whose power varies enough to pass for speech.
    powers = _powers(np.diff(averaged), 5 * _FRAME // stride)
    return len(powers) >= 5 and bool(powers.max() <= _STEADY_RATIO * np.quantile(powers, 0.2))


def _powers(samples: Floats, frame: int = _FRAME) -> Floats:
    """The power of each whole frame, without any constant offset."""
    powers: Floats = samples[: len(samples) // frame * frame].reshape(-1, frame).var(axis=1)
    return powers


def _without_leading_silence(window: Window) -> Window:
    # Nearly every window has sound in its first second, and then the rest need not be measured.
    if not _is_silent(window.samples[: _LONGEST_LEAD_FRAMES * _FRAME]):
        return window
    silent = int(np.append(_powers(window.samples) > _SILENT_POWER, True).argmax())
    return window.after((silent - _PAUSE_FRAMES) * _FRAME) if silent >= _LONGEST_LEAD_FRAMES else window


def _pause(samples: Floats) -> int:
    first = len(samples) * 3 // 4 // _FRAME
    powers = _powers(samples[first * _FRAME :])
    # Silent frames count as equal, so that the latest of several pauses is taken.
    sums = np.convolve(np.maximum(powers, _SILENT_POWER).astype(np.float64), np.ones(_PAUSE_FRAMES), "valid")
    return (first + len(sums) - 1 - int(sums[::-1].argmin()) + min(_PAUSE_FRAMES, len(powers)) // 2) * _FRAME
