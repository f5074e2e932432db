"""Checks the size that an MP4's index claims. FFmpeg takes about 36 bytes for each packet before it reads any."""

import io
from typing import BinaryIO

from pyweb.host.protocols import Undecodable

_CONTAINERS = {b"moov", b"trak", b"mdia", b"minf", b"stbl", b"moof", b"traf"}
_COUNT_OFFSETS = {b"stsz": 8, b"stz2": 8, b"trun": 4}
"""The boxes that list packets, and where in each one's body their number is."""
_ALWAYS_ALLOWED = 1_000_000
"""A file that was cut short still has its whole index. This many packets are six hours of AAC."""


def check_index(file: BinaryIO) -> None:
    """Refuses an MP4 that claims more packets than it has bytes. A file of another format has no boxes, and passes."""
    size, position, packets = file.seek(0, io.SEEK_END), 0, 0
    while position + 8 <= size:
        file.seek(position)
        length, kind = int.from_bytes(file.read(4)), file.read(4)
        if length == 1:  # The real length follows, in 64 bits.
            length = int.from_bytes(file.read(8))
        body = file.tell()
        if kind in _COUNT_OFFSETS:
            file.seek(body + _COUNT_OFFSETS[kind])
            packets += int.from_bytes(file.read(4))
        # A length of 0 means the rest of the file.
        position = body if kind in _CONTAINERS else max(body, position + (length or size))
    if packets > max(size, _ALWAYS_ALLOWED):
        raise Undecodable(f"its index claims {packets:,} packets in {size:,} bytes")
    file.seek(0)
