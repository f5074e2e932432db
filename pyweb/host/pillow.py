"""Images through Pillow, which is optional. It decodes files natively, and a script in a tab may have it too."""

import io
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pyweb.errors import Error, Unsupported
from pyweb.host.image_files import (
    MAX_PIXELS,
    PORTABLE_FORMATS,
    Size,
    check_format,
    check_size,
    damaged,
    orientation_of,
    read_header,
    too_large,
    without_metadata,
)

_FORMATS = (*PORTABLE_FORMATS, "TIFF", "AVIF")
_TURNS = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_270"}
_TURNS |= {7: "TRANSVERSE", 8: "ROTATE_90"}
"""What makes an image of each EXIF orientation upright."""


def is_image(given: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(given, sys.modules["PIL.Image"].Image)


def measure(data: bytes) -> Size:
    with _opened(data) as image:
        return check_size(image.width, image.height, _orientation(image))


def decode(data: bytes) -> bytes:
    with _opened(data) as image:
        return _pixels(image)


def from_image(image: Any) -> tuple[Size, bytes]:
    size = check_size(image.width, image.height, _orientation(image))
    with _reading(image.format or "image"):
        return size, _pixels(image)


@contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    format = check_format(data, _FORMATS)
    try:
        from PIL import Image
    except ImportError:
        raise Unsupported("decoding it needs Pillow; run `pip install 'pyweb[images]'`") from None
    exif = b""
    if format in PORTABLE_FORMATS:
        exif, data = data[read_header(data).exif], without_metadata(data)
    with _reading(format):
        try:
            with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
                image = Image.open(io.BytesIO(data), formats=[format.upper()])
        except Image.DecompressionBombError:
            raise too_large(f"over {2 * MAX_PIXELS:,}") from None
        if exif:
            image.info["exif"] = exif
        with image:
            yield image


@contextmanager
def _reading(format: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except Exception as error:  # Pillow's decoders raise many kinds.
        raise damaged(format) from error


def _orientation(image: Any) -> int:
    """`getexif` would decode a whole PNG. Pillow turns a TIFF upright by itself, and gives it no such record."""
    exif = image.info.get("exif")
    return orientation_of(exif) if isinstance(exif, bytes) else 1


def _pixels(image: Any) -> bytes:
    """The image as a viewer shows it: upright, in 8 bits, and over white."""
    from PIL import Image

    turn = _TURNS.get(_orientation(image))
    if image.mode in ("I", "F"):
        raise Unsupported("it has 32 bits a pixel, of no known range; convert it to 8 or 16 bits")
    if image.mode.startswith("I;16"):  # Pillow's own conversion would make all but the darkest greys white.
        grey = np.asarray(image)
        image = Image.fromarray(np.where(grey == image.info.get("transparency"), 255, grey >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode != "RGB":
        image = image.convert("RGB")
    if turn:
        image = image.transpose(Image.Transpose[turn])
    return bytes(image.tobytes("raw", "RGBX" if image.mode == "RGB" else "RGBA"))
