"""Text as people save it."""

import codecs
from pathlib import Path

from pyweb.errors import BadArgument

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def decode_text(data: bytes, what: str) -> str:
    """UTF-8, or the encoding that a byte-order mark names, with plain line ends."""
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise BadArgument(f"{what} is not Unicode text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise BadArgument(f"{what} has NUL characters, so it is binary or unmarked UTF-16; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise BadArgument(f"cannot read {path} ({error.strerror}); name a text file") from error
    return decode_text(data, str(path))
