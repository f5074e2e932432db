"""The limits on an image, what its file's header says, and the file without its metadata.

A browser tells an image's size only by decoding it, which is too late to refuse it, and cannot be done synchronously.
"""

import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from pyweb.errors import BadArgument, Error, Unsupported

MAX_PIXELS = 1 << 26
MAX_SIDE = 32_000
"""A browser's canvas, and a loop on a software adapter, can be little longer."""
_MAX_PARTS = 100_000
"""Of a file's chunks, segments or blocks, each of which costs a turn of a loop in Python."""
PORTABLE_FORMATS = ("PNG", "JPEG", "WebP", "GIF", "BMP")

_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftypavi[fs]",
    "HEIC": rb"....ftyp(he[iv].|m[is]f1)",
    "JPEG XL": rb"\xff\x0a|....JXL ",
    "PDF": rb"%PDF",
    "SVG": rb"(\xef\xbb\xbf)?\s*(<[?!].{0,999})?<svg",
}
_JPEG_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")
_JPEG_FRAMES = {*range(0xC0, 0xD0)} - {0xC4, 0xC8, 0xCC}
_JPEG_SCAN, _JPEG_EXIF = 0xDA, 0xE1
_JPEG_END = b"\xff\xd9"
_JPEG_METADATA = {*range(0xE0, 0xF0), 0xFE}
_JPEG_COLOUR_SPACE = re.compile(rb"\xff(\xe0..JFIF|\xee..Adobe).{7}", re.DOTALL)
_PNG_PICTURE = (b"IHDR", b"PLTE", b"tRNS", b"IDAT")
_PNG_END = b"\0\0\0\0IEND\xaeB`\x82"
_GIF_EXTENSION, _GIF_TRANSPARENCY = b"!", b"!\xf9"
_EXIF = b"Exif\0\0"
ORIENTATION_TAG = 0x0112


class Size(NamedTuple):
    width: int
    height: int


class Header(NamedTuple):
    width: int
    height: int
    exif: slice = slice(0, 0)
    """Where the file has its EXIF record."""


def check_size(width: int, height: int, orientation: int = 1) -> Size:
    """The size when the image is upright. EXIF's orientations from 5 on exchange its sides."""
    if min(width, height) < 1:
        raise BadArgument("it has no pixels; use another image")
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise too_large(f"{width:,} × {height:,}")
    return Size(height, width) if orientation >= 5 else Size(width, height)


def too_large(pixels: str) -> Error:
    return BadArgument(
        f"it has {pixels} pixels, and the limit is {MAX_PIXELS:,}, or {MAX_SIDE:,} a side; scale it down"
    )


def damaged(format: str) -> Error:
    return BadArgument(f"it is a damaged or unfinished {format} file; save it again")


def check_format(data: bytes, readable: tuple[str, ...]) -> str:
    format = next((name for name, start in _SIGNATURES.items() if re.match(start, data[:2048], re.DOTALL)), None)
    if format is None or format not in readable:
        found = f"its format is {format}" if format else "it is in no known format of images"
        raise Unsupported(f"{found}; save it as {', '.join(readable[:-1])} or {readable[-1]}")
    return format


def read_header(data: bytes) -> Header:
    format = check_format(data, PORTABLE_FORMATS)
    try:
        return _READERS[format](data)
    except struct.error:
        raise damaged(format) from None


def orientation_of(exif: bytes) -> int:
    """From 1, which is upright, to 8. Viewers show an image with a damaged record as it is stored."""
    tiff = exif.removeprefix(_EXIF)
    order = "<" if tiff.startswith(b"II") else ">"
    with suppress(struct.error, OverflowError):
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        for entry in range(*struct.unpack_from(order + "H", tiff, directory)):
            tag, kind, _, value = struct.unpack_from(order + "HHI4s", tiff, directory + 2 + 12 * entry)
            orientation: int = struct.unpack_from(order + ("I" if kind == 4 else "H"), value)[0]
            if tag == ORIENTATION_TAG and 1 <= orientation <= 8:
                return orientation
    return 1


def without_metadata(data: bytes) -> bytes:
    """Pillow refuses metadata that is large or damaged, and browsers differ in which formats' EXIF they obey."""
    exif = read_header(data).exif
    match check_format(data, PORTABLE_FORMATS):
        case "PNG":
            return b"".join(
                [data[:8], *(data[part] for kind, part in _png_chunks(data) if kind in _PNG_PICTURE), _PNG_END]
            )
        case "JPEG":
            kept = (
                data[part]
                for marker, part in _jpeg_segments(data)
                if marker not in _JPEG_METADATA or _JPEG_COLOUR_SPACE.match(data, part.start, part.stop)
            )
            return b"".join([data[:2], *kept])
        case "GIF":
            return b"".join(_gif_picture(data))
    return data[: exif.start] + bytes(len(data[exif])) + data[exif.stop :]


def completions(data: bytes) -> list[bytes]:
    """The file itself or, for a JPEG with no end marker, two endings of it, which look alike if it is whole."""
    if data.startswith(b"\xff\xd8") and data.rfind(_JPEG_END) < data.rfind(bytes([0xFF, _JPEG_SCAN])):
        return [data.removesuffix(b"\xff") + filler * 64 + _JPEG_END for filler in (b"\0", b"\xaa")]
    return [data]


def _within_limit() -> Iterator[int]:
    """The turns of a loop over a file's parts."""
    yield from range(_MAX_PARTS)
    raise BadArgument(f"its file is in over {_MAX_PARTS:,} pieces; save it again")


def _png_chunks(data: bytes) -> Iterator[tuple[bytes, slice]]:
    """Each chunk's type, and where it lies with its length and checksum."""
    at = 8
    for _ in _within_limit():
        if at + 8 > len(data) or (kind := data[at + 4 : at + 8]) == b"IEND":
            return
        yield kind, slice(at, at := min(at + 12 + int.from_bytes(data[at : at + 4]), len(data)))


def _png(data: bytes) -> Header:
    header = Header(*struct.unpack_from(">II", data, 16))
    for kind, part in _png_chunks(data) if data.startswith(b"\0\0\0\x0dIHDR", 8) else ():
        if kind in (b"eXIf", b"IDAT"):
            return header._replace(exif=slice(part.start + 8, part.stop - 4)) if kind == b"eXIf" else header
    raise damaged("PNG")


def _jpeg_segments(data: bytes) -> Iterator[tuple[int, slice]]:
    """Each segment's marker, and where it lies with that marker. The first scan stands for the rest of the file."""
    at = 2
    for _ in _within_limit():
        if not (found := _JPEG_MARKER.search(data, at)):
            return
        marker, body = found[0][1], found.end()
        at = len(data) if marker == _JPEG_SCAN else body + struct.unpack_from(">H", data, body)[0]
        yield marker, slice(found.start(), at)


def _jpeg(data: bytes) -> Header:
    size, exif = None, slice(0, 0)
    for marker, part in _jpeg_segments(data):
        body = part.start + 4
        if marker in _JPEG_FRAMES:
            size = struct.unpack_from(">HH", data, body + 1)
        elif marker == _JPEG_EXIF and data.startswith(_EXIF, body, part.stop) and not exif.stop:
            exif = slice(body, part.stop)
    if size is None:
        raise damaged("JPEG")
    return Header(size[1], size[0], exif)


def _webp(data: bytes) -> Header:
    if data[12:16] == b"VP8 ":
        width, height = struct.unpack_from("<HH", data, 26)
        return Header(width & 0x3FFF, height & 0x3FFF)
    if data[12:16] == b"VP8L":
        (bits,) = struct.unpack_from("<I", data, 21)
        return Header((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1)
    width, height = (int.from_bytes(side, "little") + 1 for side in struct.unpack_from("3s3s", data, 24))
    at, turns = 12, _within_limit()
    while at + 8 <= len(data):
        next(turns)
        kind, length = struct.unpack_from("<4sI", data, at)
        if kind == b"EXIF":
            return Header(width, height, slice(at + 8, at + 8 + length))
        at += 8 + length + length % 2
    return Header(width, height)


def _bmp(data: bytes) -> Header:
    width, height = struct.unpack_from("<HH" if data[14] == 12 else "<ii", data, 18)
    return Header(width, abs(height))  # A negative height says that the rows are stored from the top down.


def _gif(data: bytes) -> Header:
    return Header(*struct.unpack_from("<HH", data, 6))


def _gif_picture(data: bytes) -> Iterator[bytes]:
    """The file's parts, less those extensions before the first frame that say nothing of its pixels."""
    flags, turns = int.from_bytes(data[10:11]), _within_limit()
    at = 13 + (6 << (flags & 7) if flags & 0x80 else 0)  # A palette may follow the header.
    yield data[:at]
    while data.startswith(_GIF_EXTENSION, at):
        start, at, length = at, at + 2, None
        while length != 0:
            next(turns)
            length = int.from_bytes(data[at : at + 1])
            at += 1 + length
        if data.startswith(_GIF_TRANSPARENCY, start):
            yield data[start:at]
    yield data[at:]


_READERS = {"PNG": _png, "JPEG": _jpeg, "WebP": _webp, "GIF": _gif, "BMP": _bmp}
