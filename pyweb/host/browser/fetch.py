"""Files under a URL. Their bytes stay in JavaScript arrays, off the Python heap."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urljoin, urlsplit

from pyodide.ffi import JsException, create_proxy

from pyweb.errors import LoadError
from pyweb.host.browser.scripts import import_script, site

_log = logging.getLogger(__name__)
_warn = create_proxy(lambda text: _log.warning("%s", text))


@dataclass(frozen=True)
class ArrayBlob:
    handle: Any
    """A `Uint8Array`."""

    @property
    def size(self) -> int:
        return int(self.handle.byteLength)

    def slice(self, start: int, stop: int) -> "ArrayBlob":
        return ArrayBlob(self.handle.subarray(start, stop))

    def read(self) -> bytes:
        return bytes(self.handle.to_bytes())


class UrlFolder:
    def __init__(self, location: str) -> None:
        """A relative `location` starts from the site's root."""
        url = urlsplit(urljoin(site().root, location))
        self._url = url._replace(path=url.path.rstrip("/") + "/")

    @property
    def location(self) -> str:
        return self._url.geturl()

    async def fetch(
        self, name: str, *, sha256: str | None = None, on_bytes: Callable[[int], object] | None = None
    ) -> ArrayBlob:
        (await import_script("warnings.js")).setLastListener(_warn)
        script = await import_script("packs.js")
        while True:
            try:
                return ArrayBlob(await script.readFile(self.location, name, sha256, on_bytes))
            except JsException as error:
                # Cancelling another load of this pack aborts the download that both share, so this one asks again.
                if error.name != "AbortError":
                    raise LoadError(error.message) from None


async def stop_downloads(location: str) -> None:
    (await import_script("packs.js")).stopDownloads(location)
