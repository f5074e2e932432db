"""Decodes audio with libsndfile and resamples it with libsoxr, a block at a time."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from typing import BinaryIO

import numpy as np

from pyweb.errors import Unsupported
from pyweb.host.protocols import SAMPLE_RATE, Undecodable

_BLOCK_SECONDS = 10
_MAX_BLOCK_NUMBERS = 1 << 20
_RATES = range(1000, 768_001)
_UNKNOWN_FRAMES = 1 << 62
"""libsndfile gives more than this for a stream whose header has no length."""


async def decode_audio(file: BinaryIO) -> AsyncGenerator[tuple[bytes, int], None]:
    try:
        import soundfile
        import soxr
    except (ImportError, OSError) as error:
        raise Unsupported(f"audio files need more packages ({error}); run: pip install 'pyweb[audio]'") from None

    def read() -> tuple[bytes, bool]:
        with reading:
            block = sound.read(frames, "float32", always_2d=True)
        ended = len(block) == 0
        mono = block @ np.full(sound.channels, 1 / sound.channels, np.float32)
        return resampler.resample_chunk(mono, last=ended).tobytes(), ended

    reading = threading.Lock()
    try:
        sound = soundfile.SoundFile(file)
        try:
            if sound.samplerate not in _RATES:
                raise Undecodable(f"its rate of {sound.samplerate:,} Hz is not from {_RATES[0]:,} to {_RATES[-1]:,}")
            resampler = soxr.ResampleStream(sound.samplerate, SAMPLE_RATE, 1)
            frames = min(_BLOCK_SECONDS * sound.samplerate, _MAX_BLOCK_NUMBERS // sound.channels)
            length = sound.frames * SAMPLE_RATE // sound.samplerate if sound.frames < _UNKNOWN_FRAMES else 0
            ended = False
            while not ended:
                samples, ended = await asyncio.to_thread(read)
                yield samples, length
        finally:
            with reading:  # A cancelled read goes on in its thread, and closing under it would crash the process.
                sound.close()
    except soundfile.SoundFileError as error:
        raise Undecodable(getattr(error, "error_string", str(error)).rstrip(".")) from None
