"""The limits on an image, and what its file's header says.

A browser tells an image's size only by decoding it, which is too late to refuse it, and cannot be done synchronously.
"""

import re
import struct
from contextlib import suppress
from typing import NamedTuple

from pyweb.errors import BadArgument, Error, Unsupported

MAX_PIXELS = 1 << 26
MAX_SIDE = 32_000
"""A browser's canvas, and a loop on a software adapter, can be little longer."""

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
    format = check_format(data, tuple(_READERS))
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


def without_exif(data: bytes) -> bytes:
    """Browsers differ in which formats' EXIF they obey, so they are shown none."""
    exif = read_header(data).exif
    if exif.stop and data.startswith(b"\x89PNG"):  # A chunk has a checksum, so it is cut out whole.
        return data[: exif.start - 8] + data[exif.stop + 4 :]
    return data[: exif.start] + bytes(len(data[exif])) + data[exif.stop :]


def _png(data: bytes) -> Header:
    header, at = Header(*struct.unpack_from(">II", data, 16)), 8
    while True:
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind in (b"eXIf", b"IDAT"):
            return header._replace(exif=slice(at + 8, at + 8 + length)) if kind == b"eXIf" else header
        at = min(at + 12 + length, len(data))


def _jpeg(data: bytes) -> Header:
    size, exif, at = None, slice(0, 0), 2
    while (found := _JPEG_MARKER.search(data, at)) and (marker := found[0][1]) != _JPEG_SCAN:
        (length,), body = struct.unpack_from(">H", data, found.end()), found.end() + 2
        at = found.end() + length
        if marker in _JPEG_FRAMES:
            size = struct.unpack_from(">HH", data, body + 1)
        elif marker == _JPEG_EXIF and data.startswith(_EXIF, body, at) and not exif.stop:
            exif = slice(body, at)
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
    at = 12
    while at + 8 <= len(data):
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


_READERS = {"PNG": _png, "JPEG": _jpeg, "WebP": _webp, "GIF": _gif, "BMP": _bmp}
