"""Folders on a disk or under a URL, and where pyweb keeps what it has converted and fetched."""

import asyncio
import hashlib
import http.client
import mmap
import os
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from pyweb.errors import LoadError
from pyweb.host.protocols import Folder, MemoryBlob
from pyweb.version import __version__

ATTEMPTS = 3
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
LONGEST_PAUSE_SECONDS = 10
TIMEOUT_SECONDS = 20
LARGEST_DOWNLOAD = 256 << 20
"""A download is held in memory. No file of a pack comes near this."""

_WEB_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|meta|script|!--|\?xml)", re.IGNORECASE)

OnBytes = Callable[[int], object] | None


class Unreachable(LoadError):
    """No server answered, so a cached copy is as good as it gets."""


class WebPage(LoadError):
    def __init__(self, url: str) -> None:
        super().__init__(f"{url} is a web page, not a model file. Check the address, or sign in to the network.")


def cache_root() -> Path:
    """Holds `packs/` and `runtime/`. It may not exist yet."""
    moved = os.environ.get("PYWEB_CACHE")
    return Path(moved).expanduser().absolute() if moved else platformdirs.user_cache_path("pyweb", appauthor=False)


def sha256_hex(content: bytes | bytearray | Path) -> str:
    """The SHA-256 hash of some bytes or of a file, in hexadecimal."""
    if isinstance(content, Path):
        with content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(content).hexdigest()


def native_folder(location: str) -> Folder:
    if location.lower().startswith(("http://", "https://")):
        return WebFolder(location.rstrip("/") + "/")
    return DiskFolder(location)


def map_file(path: Path) -> MemoryBlob:
    """The mapping lasts as long as the blob or any slice of it."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:  # An empty file cannot be mapped.
                return MemoryBlob(memoryview(b""))
            return MemoryBlob(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    except OSError as error:
        raise LoadError(f"Cannot read {path}: {error.strerror}.") from error


@dataclass(frozen=True)
class DiskFolder:
    location: str

    async def fetch(self, name: str, *, sha256: str | None = None, on_bytes: OnBytes = None) -> MemoryBlob:
        blob = map_file(Path(self.location, name))
        if on_bytes:
            on_bytes(blob.size)
        return blob


@dataclass(frozen=True)
class WebFolder:
    location: str
    """Ends in a slash."""

    async def fetch(self, name: str, *, sha256: str | None = None, on_bytes: OnBytes = None) -> MemoryBlob:
        loop = asyncio.get_running_loop()
        relay: OnBytes = (lambda done: loop.call_soon_threadsafe(on_bytes, done)) if on_bytes else None
        return await asyncio.to_thread(self.download, name, sha256=sha256, on_bytes=relay)

    def download(self, name: str, *, sha256: str | None = None, on_bytes: OnBytes = None) -> MemoryBlob:
        """`fetch`, blocking. A cut transfer resumes, a corrupt one starts again, and a busy server gets a pause."""
        url = self.location + urllib.parse.quote(name)
        data = bytearray()
        failures = longest = 0
        while failures < ATTEMPTS:
            try:
                _receive(url, data, on_bytes)
            except urllib.error.HTTPError as error:
                answer = f"{url} answered with HTTP status {error.code}."
                if error.code < 500 and error.code not in BUSY_STATUSES:
                    raise LoadError(f"{answer} Check the address.") from error
                failure: LoadError = Unreachable(f"{answer} Try again later.")
                if not waited_out(error.code, error.headers.get("Retry-After", ""), failures):
                    raise failure from error
            except (ValueError, http.client.InvalidURL) as error:
                raise LoadError(f"{url!r} is not a valid URL. Check the address.") from error
            except (OSError, http.client.HTTPException) as error:
                reason = getattr(error, "reason", error)
                failure = Unreachable(f"Cannot fetch {url}: {reason}. Check the address and the network.")
                if len(data) > longest:  # A transfer that still gains ground is worth pursuing.
                    longest = len(data)
                    continue
            else:
                if sha256 is None or hashlib.sha256(data).hexdigest() == sha256:
                    return MemoryBlob(memoryview(data))
                failure = LoadError(f"{url} does not match its SHA-256 hash. The server's copy must be replaced.")
                data.clear()
            failures += 1
        raise failure


def waited_out(status: int, retry_after: str, failures: int) -> bool:
    """Pauses for a busy server, unless it has had its attempts or asks for too long."""
    pause = float(retry_after) if retry_after.isdecimal() else 2**failures
    if status not in BUSY_STATUSES or failures + 1 >= ATTEMPTS or pause > LONGEST_PAUSE_SECONDS:
        return False
    time.sleep(pause)
    return True


def is_web_page(beginning: bytes) -> bool:
    """Captive portals and single-page sites answer any address with HTML and status 200."""
    return _WEB_PAGE.match(beginning) is not None


def _encoded(url: str) -> str:
    """As a browser sends an address that was typed with spaces or accents."""
    parts = urllib.parse.urlsplit(url)
    return parts._replace(path=urllib.parse.quote(parts.path, "%/:@!$&'()*+,;=")).geturl()


def _receive(url: str, data: bytearray, on_bytes: OnBytes) -> None:
    """Appends the rest of a file to `data`, which keeps what arrived if this raises."""
    headers = {"User-Agent": f"pyweb/{__version__}"} | ({"Range": f"bytes={len(data)}-"} if data else {})
    with urllib.request.urlopen(
        urllib.request.Request(_encoded(url), headers=headers), timeout=TIMEOUT_SECONDS
    ) as response:
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            data.clear()
        while chunk := response.read1(1 << 20):
            data += chunk
            if len(data) > LARGEST_DOWNLOAD:
                raise LoadError(f"{url} is over {LARGEST_DOWNLOAD >> 20} MiB, so no file of a pack. Check the address.")
            if on_bytes:
                on_bytes(len(data))
        if response.length:
            raise ConnectionError("the connection closed early")
    if is_web_page(bytes(data[:256])):
        raise WebPage(url)
