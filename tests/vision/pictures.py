"""Files as cameras and editors save them, each with the RGB pixels that a viewer shows."""

import zlib

import numpy as np
from PIL import Image

from tools.common.pictures import encoded, texture

UPRIGHT = texture(24, 16)
SMOOTH = np.asarray(Image.fromarray(texture(3, 2)).resize((48, 32), Image.Resampling.BILINEAR))
GREY = UPRIGHT[..., 0]
# How a camera stores the upright picture, for each EXIF orientation.
STORED = {
    1: lambda a: a,
    2: lambda a: a[:, ::-1],
    3: lambda a: a[::-1, ::-1],
    4: lambda a: a[::-1],
    5: lambda a: a.swapaxes(0, 1),
    6: np.rot90,
    7: lambda a: a[::-1, ::-1].swapaxes(0, 1),
    8: lambda a: np.rot90(a, -1),
}


def turned(upright, orientation, format, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(np.ascontiguousarray(STORED[orientation](upright)), format, exif=exif, **options)


def chunk(kind, data):
    return len(data).to_bytes(4) + kind + data + zlib.crc32(kind + data).to_bytes(4)


def png(width, height, depth, colour_type, rows):
    """Pillow writes neither 16-bit colour nor a header with no pixels behind it."""
    header = width.to_bytes(4) + height.to_bytes(4) + bytes([depth, colour_type, 0, 0, 0])
    pixels = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", pixels) + chunk(b"IEND", b"")


def _over_white(colours, alpha):
    return np.round(colours * (alpha[..., None] / 255) + 255 - alpha[..., None])


def files():
    """Yields a name, the file, what a viewer shows, and how far a lossy format or rounding may take it from that."""
    for orientation in STORED:
        yield f"PNG turned {orientation}", turned(UPRIGHT, orientation, "PNG"), UPRIGHT, 0
    yield "JPEG turned", turned(SMOOTH, 6, "JPEG", quality=98, subsampling=0), SMOOTH, 6
    yield "progressive JPEG", turned(SMOOTH, 3, "JPEG", quality=98, subsampling=0, progressive=True), SMOOTH, 6
    yield "CMYK JPEG", encoded(Image.fromarray(SMOOTH).convert("CMYK"), "JPEG", quality=98), SMOOTH, 6
    yield "WebP turned", turned(UPRIGHT, 8, "WEBP", lossless=True), UPRIGHT, 0
    yield "lossless WebP", encoded(UPRIGHT, "WEBP", lossless=True), UPRIGHT, 0
    yield "lossy WebP", encoded(SMOOTH, "WEBP", quality=100), SMOOTH, 16
    yield "BMP", encoded(UPRIGHT, "BMP"), UPRIGHT, 0
    greys, alpha = np.dstack([GREY] * 3), texture(24, 16, 5)[..., 1]
    yield "grey", encoded(GREY), greys, 0
    yield "black and white", encoded(Image.fromarray(GREY > 99)), (greys > 99) * 255, 0
    yield "16-bit grey", encoded(GREY.astype(np.uint16) * 257), greys, 0
    yield "16-bit colour", png(24, 16, 16, 2, (UPRIGHT.astype(np.uint16) * 257).astype(">u2")), UPRIGHT, 0
    yield "transparent", encoded(np.dstack([UPRIGHT, alpha])), _over_white(UPRIGHT, alpha), 1
    yield "transparent grey", encoded(np.dstack([GREY, alpha])), _over_white(greys, alpha), 1
    palette = Image.fromarray(UPRIGHT).quantize(4)
    shown = _over_white(np.asarray(palette.convert("RGB")), (np.asarray(palette) != 2) * 255)
    yield "transparent palette", encoded(palette, transparency=2), shown, 0
    frames = {"save_all": True, "append_images": [palette.rotate(180)], "optimize": False, "comment": "a" * 300}
    yield "animated GIF", encoded(palette, "GIF", transparency=2, **frames), shown, 0


def untidy_files():
    """More of those, which viewers show and Pillow alone refuses."""
    plain, large = encoded(UPRIGHT), b"name\0\0" + zlib.compress(b" " * 3_000_000)
    yield "large profile", plain[:33] + chunk(b"iCCP", large) + plain[33:], UPRIGHT, 0
    yield "large text at the end", plain[:-12] + chunk(b"zTXt", large) + plain[-12:], UPRIGHT, 0
    yield "edited text", plain[:33] + chunk(b"tEXt", b"a\0old").replace(b"old", b"new") + plain[33:], UPRIGHT, 0
    for progressive in False, True:
        photo = turned(SMOOTH, 6, "JPEG", quality=98, subsampling=0, progressive=progressive)
        yield f"no end marker, {progressive=}", photo[:-2], SMOOTH, 6
    yield "damaged profile", photo[:2] + b"\xff\xe2\0\x0eICC_PROFILE\0" + photo[2:], SMOOTH, 6
