"""Whisper's front end: the log-mel spectrogram of a window of sound."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pyweb.host.protocols import SAMPLE_RATE
from pyweb.weights.formats import Floats

HOP = 160
"""Samples from one frame of the spectrogram to the next."""
_FFT = 400
_HANN = np.hanning(_FFT + 1)[:-1].astype(np.float32)
_FRAMES_AT_ONCE = 64
"""Few enough to stay in a core's cache."""
_FLOOR = -10
_DECADES = 8
"""The spectrogram's range in powers of ten: values more than 80 dB below a window's peak are raised to that level."""


def log_mel(samples: Floats, frames: int, bins: int) -> Floats:
    """`[frames, bins]`. If the samples do not fill the frames, they are padded with zeros."""
    padded = np.pad(np.pad(samples, (0, frames * HOP - len(samples))), _FFT // 2, "reflect")
    windows = sliding_window_view(padded, _FFT)[::HOP][:frames]
    logs = np.full((frames, bins), _FLOOR, np.float32)
    for first in range(0, min(frames, (len(samples) + _FFT) // HOP), _FRAMES_AT_ONCE):
        own = slice(first, first + _FRAMES_AT_ONCE)
        spectrum = np.fft.rfft(windows[own] * _HANN)
        logs[own] = np.log10(np.maximum((spectrum.real**2 + spectrum.imag**2) @ _filters(bins), 10.0**_FLOOR))
    scaled: Floats = (np.maximum(logs, logs.max() - _DECADES) + 4) / 4
    return scaled


@functools.cache
def _filters(bins: int) -> Floats:
    """`[frequency, bin]`: triangles of equal area on Slaney's mel scale, linear up to 1 kHz and logarithmic above."""
    knee, per_mel = 15, np.log(6.4) / 27
    mels = np.linspace(0, knee + np.log(SAMPLE_RATE / 2 / 1000) / per_mel, bins + 2)
    edges = 1000 * np.where(mels < knee, mels / knee, np.exp(per_mel * (mels - knee)))
    low, middle, high, hertz = edges[:-2], edges[1:-1], edges[2:], np.fft.rfftfreq(_FFT, 1 / SAMPLE_RATE)[:, None]
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    filters: Floats = (triangles * 2 / (high - low)).astype(np.float32)
    return filters
