"""Decodes and resamples audio with FFmpeg, through PyAV, a block at a time."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, Iterator
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from pyweb.errors import Unsupported
from pyweb.host.native import mp4
from pyweb.host.protocols import SAMPLE_RATE, Undecodable

if TYPE_CHECKING:
    import av

_LOG = logging.getLogger("pyweb")
_BLOCK_BYTES = 10 * SAMPLE_RATE * 4
_RATES = range(1000, 768_001)
_OPTIONS = {
    # FFmpeg also reads playlists, which would let a file make it open other files and URLs.
    "format_whitelist": "wav,flac,mp3,ogg,mp4,webm",
    "protocol_whitelist": "none",
    # While it opens a file, it would otherwise decode a frame of any video or cover art.
    "codec_whitelist": "aac,alac,flac,mp3float,opus,vorbis",
}


async def decode_audio(file: BinaryIO) -> AsyncGenerator[tuple[bytes, int], None]:
    blocks = _blocks(file)
    while block := await asyncio.to_thread(next, blocks, None):
        yield block


def _blocks(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    try:
        import av
    except ImportError as error:
        raise Unsupported(f"audio files need PyAV ({error}); run: pip install 'pyweb[audio]'") from None
    try:
        mp4.check_index(file)
        with av.open(file, "r", container_options=_OPTIONS, metadata_errors="replace") as container:
            if not container.streams.audio:
                raise Undecodable("it has no sound")
            length, block = max(container.duration or 0, 0) * SAMPLE_RATE // av.time_base, bytearray()
            for frame in _resampled(_frames(container)):
                block += frame.to_ndarray().reshape(frame.samples, -1).mean(axis=1, dtype=np.float32).tobytes()
                if len(block) >= _BLOCK_BYTES:
                    yield bytes(block), length
                    block.clear()
            yield bytes(block), length
    except (av.FFmpegError, OSError, ValueError) as error:
        raise Undecodable(getattr(error, "strerror", None) or str(error)) from None


def _frames(container: "av.container.InputContainer") -> Iterator["av.AudioFrame"]:
    """Skips damaged packets, as a player does. A file that was cut short or joined to another has some."""
    import av

    good = damaged = 0
    for packet in container.demux(container.streams.audio[0]):
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            damaged += 1
            continue
        good += len(frames)
        yield from frames
    if damaged > good or (not good and (container.duration or 0) > av.time_base // 10):
        raise Undecodable("most of it does not decode")
    if damaged:
        _LOG.warning("The audio has %d damaged packet(s) of %d, which were skipped.", damaged, damaged + good)


def _resampled(frames: Iterator["av.AudioFrame"]) -> Iterator["av.AudioFrame"]:
    """The rate and the channels may change where two files were joined."""
    import av

    for (rate, *_), alike in itertools.groupby(frames, lambda each: (each.rate, each.layout.name, each.format.name)):
        if rate not in _RATES:
            raise Undecodable(f"its rate of {rate:,} Hz is not from {_RATES[0]:,} to {_RATES[-1]:,}")
        resampler = av.AudioResampler("flt", rate=SAMPLE_RATE)
        for frame in itertools.chain(alike, [None]):
            yield from resampler.resample(frame)
