"""Reads text files and streams in any Unicode encoding and with any line ends, as editors and shells save them."""

import io
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from pyweb.errors import BadArgument

MAX_FILE_BYTES = 128 << 20
_SKIP_CHARACTERS = 1 << 16
"""The rest of a line that is too long is skipped in pieces this small, since allocating large ones is slow."""
_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|meta|script|!--|\?xml)", re.IGNORECASE)


def read_text(path: Path, max_bytes: int = MAX_FILE_BYTES) -> str:
    try:
        # Only a folder is expanded, since a file's name may begin with a tilde, as Word's `~$notes.txt` does.
        with Path(os.path.expanduser(Path(path).parent), Path(path).name).open("rb") as file:  # noqa: PTH111
            return read_stream(file, str(path), max_bytes)
    except OSError as error:
        raise BadArgument(f"cannot read {path} ({error.strerror}); name a text file") from error


def read_stream(stream: BinaryIO, what: str, max_bytes: int) -> str:
    """Reads no further than the limit, since a stream may never end. `what` names it in errors."""
    data = bytearray()
    while chunk := stream.read(1 << 20):
        data += chunk
        if len(data) > max_bytes:
            raise BadArgument(f"{what} is over {max_bytes >> 20} MiB; give a part of it")
    return decode_text(data, what)


def decode_text(data: bytes | bytearray, what: str) -> str:
    """Decodes UTF-8, or the encoding that a byte-order mark names, and makes every line end a line feed."""
    try:
        text = data.decode(encoding := json.detect_encoding(data)).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        offset = error.start + len(data) - len(error.object)  # The decoder does not count UTF-8's byte-order mark.
        raise BadArgument(f"{what} is not Unicode text (see byte {offset}); save it as UTF-8") from None
    if "\0" in text or encoding.endswith(("-le", "-be")):  # Those encodings are mere guesses from a NUL byte.
        raise BadArgument(f"{what} has NUL characters, so it is binary or unmarked UTF-16; save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def stream_lines(path: Path, max_characters: int) -> Iterator[str]:
    """The lines of a file of any size, without their ends, and each cut to that length.

    Bytes that are not UTF-8 become surrogates, so that they spoil only their own line.
    """
    try:
        with path.open("rb") as file:
            if (encoding := json.detect_encoding(file.peek(4))).endswith(("-le", "-be")):
                raise BadArgument(f"{path} has NUL characters, so it is binary or unmarked UTF-16; save it as UTF-8")
            text = io.TextIOWrapper(file, encoding, "surrogateescape" if "utf-8" in encoding else "strict")
            while line := text.readline(max_characters):
                yield line.removesuffix("\n")
                while line and not line.endswith("\n"):
                    line = text.readline(_SKIP_CHARACTERS)
    except OSError as error:
        raise BadArgument(f"cannot read {path} ({error.strerror}); name a text file") from error
    except UnicodeDecodeError:
        raise BadArgument(f"{path} is not whole {encoding.upper()} text; save it as UTF-8") from None


def is_web_page(beginning: bytes) -> bool:
    """Captive portals and single-page sites answer any address with HTML and status 200."""
    return _WEB_PAGE.match(beginning) is not None
