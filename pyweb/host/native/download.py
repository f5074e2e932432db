"""Downloads from a URL into memory, with retries and resume. The Hub has its own client; see weights/hub.py."""

import asyncio
import http.client
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from dataclasses import dataclass

import truststore

from pyweb.errors import LoadError
from pyweb.host.native.files import OnBytes, Unreachable, WebPage, sha256_hex
from pyweb.host.protocols import MemoryBlob
from pyweb.host.text_io import is_web_page
from pyweb.version import __version__

ATTEMPTS = 3
SERVER_ERRORS = (500, 502, 503, 504)
BUSY_STATUSES = (408, 429, *SERVER_ERRORS)
LARGEST_DOWNLOAD = 256 << 20
_LONGEST_PAUSE_SECONDS = 10
_TIMEOUT_SECONDS = 20


def download(url: str, on_bytes: OnBytes = None) -> bytearray:
    """Fetches a whole file. A cut transfer resumes, and a busy server is asked again after a pause."""
    data = bytearray()
    failures = longest = 0
    while failures < ATTEMPTS:
        try:
            _receive(url, data, on_bytes)
            return data
        except urllib.error.HTTPError as error:
            answer = f"{url} answered with HTTP status {error.code}"
            if error.code < 500 and error.code not in BUSY_STATUSES:
                raise LoadError(f"{answer}; check the address") from error
            failure = Unreachable(f"{answer}; try again later")
            if error.code not in BUSY_STATUSES or not back_off(error.headers.get("Retry-After", ""), failures):
                raise failure from error
        except (ValueError, http.client.InvalidURL) as error:
            raise LoadError(f"{url!r} is not a valid URL; check the address") from error
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            failure = Unreachable(f"cannot fetch {url}: {reason}; check the address and the network")
            if len(data) > longest:  # An attempt that got further than any before does not count as a failure.
                longest = len(data)
                continue
        failures += 1
    raise failure


def back_off(retry_after: str, failures: int) -> bool:
    """Sleeps before a retry. Returns False at once if the attempts are used up or `Retry-After` is too long."""
    pause = float(retry_after) if retry_after.isdecimal() else 2**failures
    if worthwhile := failures + 1 < ATTEMPTS and pause <= _LONGEST_PAUSE_SECONDS:
        time.sleep(pause)
    return worthwhile


@dataclass(frozen=True)
class WebFolder:
    location: str
    """A URL that ends in a slash."""

    async def fetch(self, name: str, *, sha256: str | None = None, on_bytes: OnBytes = None) -> MemoryBlob:
        loop = asyncio.get_running_loop()
        relay: OnBytes = (lambda done: loop.call_soon_threadsafe(on_bytes, done)) if on_bytes else None
        return await asyncio.to_thread(self.fetch_blocking, name, sha256, relay)

    def fetch_blocking(self, name: str, sha256: str | None, on_bytes: OnBytes) -> MemoryBlob:
        """Downloads a file, and downloads it again if it arrives with the wrong hash."""
        url = self.location + urllib.parse.quote(name)
        for _ in range(ATTEMPTS):
            data = download(url, on_bytes)
            if is_web_page(bytes(data[:256])):
                raise WebPage(url)
            if sha256 is None or sha256_hex(data) == sha256:
                return MemoryBlob(memoryview(data))
        raise LoadError(f"{url} does not match its SHA-256 hash; replace the server's copy")


def _receive(url: str, data: bytearray, on_bytes: OnBytes) -> None:
    """Appends the rest of a file to `data`, which keeps what arrived if this raises."""
    parts = urllib.parse.urlsplit(url)  # Spaces and accents in the path are escaped, as a browser would do.
    escaped = parts._replace(path=urllib.parse.quote(parts.path, "%/:@!$&'()*+,;=")).geturl()
    headers = {"User-Agent": f"pyweb/{__version__}"} | ({"Range": f"bytes={len(data)}-"} if data else {})
    request, trusted = urllib.request.Request(escaped, headers=headers), truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS, context=trusted) as response:
        if response.status != http.HTTPStatus.PARTIAL_CONTENT:
            data.clear()
        while chunk := response.read1(1 << 20):
            data += chunk
            if len(data) > LARGEST_DOWNLOAD:
                raise LoadError(f"{url} is over {LARGEST_DOWNLOAD >> 20} MiB, so no file of a pack; check the address")
            if on_bytes:
                on_bytes(len(data))
        if response.length:
            raise ConnectionError("the connection closed early")
