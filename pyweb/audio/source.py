"""Reads what a caller gives as audio, a block of samples at a time."""

import io
import os
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from pathlib import Path
from typing import BinaryIO, Protocol, runtime_checkable

import numpy as np

from pyweb import host
from pyweb.errors import BadArgument, Unsupported
from pyweb.host.protocols import SAMPLE_RATE, Undecodable
from pyweb.weights.formats import Floats

_BLOCK = 10 * SAMPLE_RATE
_LOUDEST = 100.0
"""Decoders overshoot 1 a little. Samples beyond this are integers that were not scaled."""
_FORMATS = {
    "WAV": rb"(RIFF|RF64)....WAVE",
    "FLAC": rb"fLaC",
    "Ogg": rb"OggS",
    "MP3": rb"ID3|\xff[\xe2\xe3\xf2\xf3\xfa\xfb]",
    "MP4 (M4A, MOV or 3GP)": rb"....ftyp",
    "WebM or Matroska": rb"\x1a\x45\xdf\xa3",
}
_OTHER_FORMATS = {
    "AAC": rb"\xff[\xf0\xf1\xf8\xf9]",
    "WMA": rb"\x30\x26\xb2\x75",
    "AMR": rb"#!AMR",
    "AVI": rb"RIFF....AVI ",
    "AC-3": rb"\x0b\x77",
    "WavPack": rb"wvpk",
    "AIFF": rb"FORM....AIF",
    "CAF": rb"caff",
    "MIDI": rb"MThd",
}


@runtime_checkable
class _File(Protocol):
    """A `pyweb.File`."""

    @property
    def name(self) -> str: ...

    @property
    def data(self) -> bytes: ...


Audio = bytes | bytearray | memoryview | str | os.PathLike[str] | _File | Floats


class Recording:
    """Mono samples at 16 kHz. `length` is their number, as far as it is known: it is 0 until the first block."""

    def __init__(self, audio: object) -> None:
        self._audio, self._name, self.length = audio, "the audio", 0

    async def blocks(self) -> AsyncGenerator[Floats, None]:
        count = 0
        source = self._sliced(self._audio) if isinstance(self._audio, np.ndarray) else self._decoded()
        async with aclosing(source):
            async for block in source:
                if not np.abs(block).max(initial=0) <= _LOUDEST:
                    raise BadArgument(f"{self._name} has samples far outside -1 to 1, or NaN; scale it to that range")
                count += len(block)
                self.length = max(self.length, count)
                yield block
        self.length = count

    async def _sliced(self, samples: Floats) -> AsyncGenerator[Floats, None]:
        if samples.ndim != 1 or samples.dtype.kind != "f":
            found = f"the audio is {samples.dtype} {list(samples.shape)}"
            raise BadArgument(f"{found}; give one channel of floats from -1 to 1 at 16 kHz, or an encoded file")
        self.length = len(samples)
        for first in range(0, len(samples), _BLOCK):
            yield samples[first : first + _BLOCK].astype(np.float32)

    async def _decoded(self) -> AsyncGenerator[Floats, None]:
        with self._open() as file:
            head = file.read(16)
            file.seek(0)
            try:
                async with aclosing(host.decode_audio(file)) as blocks:
                    async for block, self.length in blocks:
                        yield np.frombuffer(block, np.float32)
            except Undecodable as error:
                raise _refusal(self._name, head, str(error)) from None

    def _open(self) -> BinaryIO:
        match self._audio:
            case bytes() | bytearray() | memoryview() as data:
                return io.BytesIO(data)
            case str() | os.PathLike() as path:
                self._name = f"{os.fspath(path):.200}"
                return _open_path(Path(path))
            case _File(name=name, data=bytes(data)):
                self._name = f"{name:.200}" or self._name
                return io.BytesIO(data)
        raise BadArgument(f"audio must be bytes, a path, a pyweb.File or an array of samples, not {self._audio!r:.60}")


def _open_path(path: Path) -> BinaryIO:
    try:
        if path.is_file():  # A pipe could not be read twice, and opening one may wait for ever.
            return path.open("rb")
        reason = "it is no plain file" if path.exists() else "there is no such file"
    except OSError as error:
        reason = str(error.strerror)
    raise BadArgument(f"cannot read {path!s:.200} ({reason}); name a recording's file")


def _refusal(name: str, head: bytes, reason: str) -> BadArgument | Unsupported:
    formats = (_FORMATS | _OTHER_FORMATS).items()
    found = next((format for format, magic in formats if re.match(magic, head, re.DOTALL)), None)
    way_out = "convert it, as with `ffmpeg -i FILE out.flac`"
    if found in _FORMATS:
        return BadArgument(f"{name} is {found}, but it is damaged or has an unusual codec ({reason}); {way_out}")
    if found:
        return Unsupported(f"{name} is {found}, which pyweb does not decode here; {way_out}")
    cause = "is in no audio format that pyweb knows" if head else "is empty"
    return BadArgument(f"{name} {cause}; give a WAV, FLAC, MP3, Ogg, M4A or WebM file")
