"""Text as people save it."""

import codecs
import os
from pathlib import Path
from typing import BinaryIO

from pyweb.errors import BadArgument

MOST_FILE_BYTES = 128 << 20
_CHUNK_BYTES = 1 << 20
# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path, most_bytes: int = MOST_FILE_BYTES) -> str:
    try:
        # `Path.expanduser` would fail on a name such as Word's `~$notes.txt`.
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111
            return read_stream(file, str(path), most_bytes)
    except OSError as error:
        raise BadArgument(f"cannot read {path} ({error.strerror}); name a text file") from error


def read_stream(stream: BinaryIO, what: str, most_bytes: int) -> str:
    """It may never end, so it is read no further than the limit."""
    data = bytearray()
    while chunk := stream.read(_CHUNK_BYTES):
        data += chunk
        if len(data) > most_bytes:
            raise BadArgument(f"{what} is over {most_bytes >> 20} MiB; give a part of it")
    return decode_text(data, what)


def decode_text(data: bytes | bytearray, what: str) -> str:
    """UTF-8, or the encoding that a byte-order mark names, with plain line ends."""
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        raise BadArgument(f"{what} is not Unicode text (see byte {error.start}); save it as UTF-8") from None
    if "\0" in text:
        raise BadArgument(f"{what} has NUL characters, so it is binary or unmarked UTF-16; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")
