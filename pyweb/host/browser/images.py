"""Images through the browser's decoder. Their pixels stay in a JavaScript array, off the Python heap."""

import js
from pyodide.ffi import JsException, to_js

from pyweb.errors import BadArgument
from pyweb.host.browser.fetch import ArrayBlob
from pyweb.host.image_files import Size, check_size, orientation_of, read_header, without_metadata

_TURNS = {1: (1, 0, 0, 1), 2: (-1, 0, 0, 1), 3: (-1, 0, 0, -1), 4: (1, 0, 0, -1)}
_TURNS |= {5: (0, 1, 1, 0), 6: (0, 1, -1, 0), 7: (0, -1, -1, 0), 8: (0, -1, 1, 0)}
"""The matrix that makes an image of each EXIF orientation upright."""


def measure(data: bytes) -> Size:
    header = read_header(data)
    return check_size(header.width, header.height, orientation_of(data[header.exif]))


async def decode(data: bytes) -> ArrayBlob:
    """The image as a viewer shows it. As in Pillow, and so in Transformers, a colour profile is not applied."""
    header, (width, height) = read_header(data), measure(data)
    try:
        bitmap = await js.createImageBitmap(js.Blob.new(to_js([without_metadata(data)])), colorSpaceConversion="none")
    except JsException:
        raise BadArgument("the browser cannot decode it, so it may be damaged; save it again") from None
    try:
        canvas = js.OffscreenCanvas.new(width, height).getContext("2d", willReadFrequently=True)
        canvas.fillStyle = "white"
        canvas.fillRect(0, 0, width, height)
        a, b, c, d = _TURNS[orientation_of(data[header.exif])]
        canvas.setTransform(a, b, c, d, width * (a + c < 0), height * (b + d < 0))
        canvas.drawImage(bitmap, 0, 0)
        return ArrayBlob(js.Uint8Array.new(canvas.getImageData(0, 0, width, height).data.buffer))
    except JsException:
        raise BadArgument("this browser has no room for its pixels; scale it down") from None
    finally:
        bitmap.close()


def as_blob(data: bytes) -> ArrayBlob:
    return ArrayBlob(to_js(data))
