"""Checks the size that an MP4's index claims. FFmpeg takes about 36 bytes for each packet before it reads any."""

import io
import itertools
from collections.abc import Iterator
from typing import BinaryIO

from pyweb.host.protocols import Undecodable

_CONTAINERS = {b"moov", b"trak", b"mdia", b"minf", b"stbl", b"moof", b"traf"}
_ALWAYS_ALLOWED = 1_000_000
"""A file that was cut short still has its whole index. This many packets are six hours of AAC."""
_MAX_BOXES = 1_000_000
"""A recorder that writes a fragment every second makes this many in a day or two."""
_PCM_SAMPLES_A_PACKET = 1024
"""The index of uncompressed sound lists every sample, and FFmpeg joins about this many into a packet."""


def check_index(file: BinaryIO) -> None:
    """Refuses an MP4 that claims more packets than it has bytes. A file of another format has no boxes, and passes."""
    size = file.seek(0, io.SEEK_END)
    if (packets := sum(_claimed_packets(file, size))) > max(size, _ALWAYS_ALLOWED):
        raise Undecodable(f"its index claims {packets:,} packets in {size:,} bytes")
    file.seek(0)


def _claimed_packets(file: BinaryIO, size: int) -> Iterator[int]:
    """A number for each track, and for each run of a fragmented file."""
    listed, is_sound, is_pcm = 0, False, True
    for kind, body in itertools.chain(_boxes(file, size), [(b"trak", b"")]):
        if kind == b"trak":
            yield listed // _PCM_SAMPLES_A_PACKET if is_sound and is_pcm else listed
            listed, is_sound, is_pcm = 0, False, True
        elif kind == b"hdlr" and body[8:12] not in (b"url ", b"alis"):  # Those two say only where the data is.
            is_sound = body[8:12] == b"soun"
        elif kind == b"stts":  # Uncompressed sound has one run of samples, which each last one tick.
            is_pcm &= int.from_bytes(body[4:8]) == int.from_bytes(body[12:16]) == 1
        elif kind in (b"stsz", b"stz2"):
            listed += int.from_bytes(body[8:12])
        elif kind == b"trun":
            yield int.from_bytes(body[4:8])


def _boxes(file: BinaryIO, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Each box's kind, and the first 16 bytes of its body."""
    position = 0
    for _ in range(_MAX_BOXES + 1):
        if position + 8 > size:
            return
        file.seek(position)
        length, kind = int.from_bytes(file.read(4)), file.read(4)
        if length == 1:  # The real length follows, in 64 bits.
            length = int.from_bytes(file.read(8))
        body = file.tell()
        yield kind, file.read(16)
        # A length of 0 means the rest of the file.
        position = body if kind in _CONTAINERS else max(body, position + (length or size))
    raise Undecodable(f"it has over {_MAX_BOXES:,} boxes")
