"""An image as a caller gives it. At first only its header is read, since one in the prefix cache needs no decoding."""

import base64
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from pyweb import host
from pyweb.errors import BadArgument, Unsupported
from pyweb.host import pillow
from pyweb.host.image_files import Size, check_size, completions, damaged
from pyweb.host.protocols import Blob

MAX_FILE_BYTES = 64 << 20


@dataclass(frozen=True, eq=False)
class Image:
    name: str
    """What an error calls it."""
    size: Size
    """Its size once it is upright."""
    data: bytes
    is_file: bool
    """Whether `data` is an encoded file. Otherwise it is what `pixels` returns."""

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.data).digest() + repr((self.size, self.is_file)).encode()

    async def pixels(self) -> Blob:
        """Four bytes a pixel, row after row: red, green, blue, and one that means nothing."""
        if not self.is_file:
            return host.as_blob(self.data)
        with naming_in_errors(self.name):
            pixels, *others = [await host.decode_image(each) for each in completions(self.data)]
            if any(other.read() != pixels.read() for other in others):
                raise damaged("JPEG")
        return pixels


def read_image(given: object, name: str) -> Image:
    """A string is never a path or an address, since it may come from a server's client."""
    with naming_in_errors(name):
        match given:
            case np.ndarray():
                return Image(name, *_from_array(given), is_file=False)
            case _ if pillow.is_image(given):
                return Image(name, *pillow.from_image(given), is_file=False)
        data = _file_bytes(given)
        if len(data) > MAX_FILE_BYTES:
            raise BadArgument(f"it has over {MAX_FILE_BYTES >> 20} MiB; scale it down, or save it as a JPEG")
        return Image(name, host.measure_image(data), data, is_file=True)


def _file_bytes(given: object) -> bytes:
    match given:
        case bytes() | bytearray() | memoryview():
            return bytes(given)
        case object(name=str(), data=bytes(data)):
            return data
        case os.PathLike():
            try:
                with Path(given).open("rb") as file:
                    return file.read(MAX_FILE_BYTES + 1)
            except OSError as error:
                raise BadArgument(f"it cannot be read ({error.strerror}); name an image file") from None
            except ValueError:
                raise BadArgument("its path has a character that no file's name can; name an image file") from None
        case str() if given[:5].lower() == "data:":
            return _from_data_url(given)
        case str():
            raise Unsupported(
                "it is a string but no data: URL, and pyweb fetches no address and opens no path that a string names; "
                "send the image itself, or in Python give a pathlib.Path"
            )
    kinds = "bytes, a Path, a pyweb.File, a Pillow image, an RGB array or a data: URL"
    raise BadArgument(f"it is of the type {type(given).__name__}; give {kinds}")


def _from_data_url(url: str) -> bytes:
    """The media type is not read, since clients often call every image a JPEG."""
    head, _, encoded = url.partition(",")
    try:
        if head.lower().endswith(";base64"):
            plain = "".join(unquote(encoded).split()).rstrip("=")
            return base64.b64decode(plain + "=" * (-len(plain) % 4), altchars=b"-_", validate=True)
    except ValueError:
        pass
    raise BadArgument("its data: URL is not in base64; write it as data:image/png;base64,...")


def _from_array(array: np.ndarray) -> tuple[Size, bytes]:
    if array.dtype != np.uint8 or array.ndim != 3 or array.shape[2] != 3:
        found = f"{array.dtype} {list(array.shape)}"
        raise BadArgument(f"it is an array of {found}; give uint8 [height, width, 3], in the order RGB")
    size = check_size(array.shape[1], array.shape[0])
    return size, np.pad(array, [(0, 0), (0, 0), (0, 1)]).tobytes()


@contextmanager
def naming_in_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (BadArgument, Unsupported) as error:
        named = type(error)(f"cannot use the image {name}: {error}")
        named._subject = "prompt"
        raise named from None
