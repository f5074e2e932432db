"""Sends a table of files. Starlette handles ranges and conditional requests."""

import gzip
import logging
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, RedirectResponse, Response
from starlette.staticfiles import StaticFiles

from pyweb.host.native.files import sha256_hex
from pyweb.server.security import content_security_policy
from pyweb.server.site import read_file

_LOG = logging.getLogger("pyweb")
_REMOVED = "was deleted while the server ran, as by `pyweb cache remove`; start the server again"
# The answers of `mimetypes` depend on the system, and a browser refuses a module or wasm of the wrong type.
_COMPRESSED_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".json": "application/json",
    ".md": "text/markdown",
    ".mjs": "text/javascript",
    ".py": "text/plain",
    ".svg": "image/svg+xml",
    ".txt": "text/plain",
    ".wasm": "application/wasm",
}
MEDIA_TYPES = _COMPRESSED_TYPES | {
    ".gif": "image/gif",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".pdf": "application/pdf",
    ".png": "image/png",
    ".webp": "image/webp",
    ".woff2": "font/woff2",
}
_LARGEST_COMPRESSED = 64 << 20
_IMMUTABLE = "public, max-age=31536000, immutable"
_GZIP_ACCEPTED = re.compile(r"(^|,)\s*gzip\s*(;\s*q=[0.]*[1-9]|,|$)", re.IGNORECASE)


class _Entry(NamedTuple):
    file: Path | bytes
    sha256: str
    """Empty for a file on the disk, which may change."""


class FileTable:
    """Serves `files` by path, and nothing else. Browsers may cache for ever the paths that match `immutable`.

    `FileResponse` sends only from disk, so in-memory files and gzipped copies are written to a temporary folder on
    first use. `GZipMiddleware` would compress the wasm again for each visitor, and give both encodings one ETag.
    """

    def __init__(self, files: Mapping[str, Path | bytes], immutable: re.Pattern[str]) -> None:
        self._immutable = immutable
        self._lock = threading.Lock()
        self._has_warned = False
        self._folder: Path | None = None
        self._entries: dict[str, _Entry] = {}
        self.replace(files)

    def replace(self, files: Mapping[str, Path | bytes]) -> None:
        """Serves `files` from now on, and deletes the temporary copies of those that are gone."""
        before = self._entries
        self._entries = {
            path: _Entry(file, sha256_hex(file) if isinstance(file, bytes) else "") for path, file in files.items()
        }
        if self._folder:
            for sha256 in {each.sha256 for each in before.values()} - {each.sha256 for each in self._entries.values()}:
                for zipped in False, True:
                    with suppress(OSError):
                        (self._folder / _etag(sha256, zipped)).unlink()

    def respond(self, request: Request) -> Response:
        """The endpoint for a route with a `path` parameter. It reads the disk, so Starlette runs it on a thread."""
        path = request.path_params["path"]
        if not path or path.endswith("/"):
            path += "index.html"
        elif f"{path}/index.html" in self._entries:
            # As on a static host, so that the page's relative links work. A proxy may have stripped a prefix.
            query = request.scope["query_string"].decode("latin-1")
            folder = f"./{quote(path.rpartition('/')[2])}/{'?' if query else ''}{query}"
            return RedirectResponse(folder, 301, {"Cache-Control": "no-cache"})
        if entry := self._entries.get(path):
            try:
                return self._file_response(path, entry, request.headers)
            except FileNotFoundError:
                if not self._has_warned:
                    self._has_warned = True
                    _LOG.warning("%s %s.", path, _REMOVED)
                return PlainTextResponse(f"This file {_REMOVED}.", status_code=404)
        return PlainTextResponse("Not found", status_code=404)

    def delete_copies(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _file_response(self, path: str, entry: _Entry, asked: Headers) -> Response:
        file, suffix = entry.file, PurePosixPath(path).suffix.lower()
        if isinstance(file, bytes):
            version, size = entry.sha256, len(file)
        else:
            stat = file.stat()
            version = sha256_hex(f"{stat.st_ino} {stat.st_ctime_ns} {stat.st_mtime_ns} {stat.st_size}".encode())
            size = stat.st_size
        compressible = suffix in _COMPRESSED_TYPES and size <= _LARGEST_COMPRESSED
        # A download resumes at an offset into the uncompressed file, so a range is never compressed.
        zipped = compressible and "Range" not in asked and _GZIP_ACCEPTED.search(asked.get("Accept-Encoding", ""))
        etag = _etag(version, bool(zipped))
        headers = {
            "Cache-Control": _IMMUTABLE if self._immutable.fullmatch(path) else "no-cache",
            "Content-Security-Policy": content_security_policy(read_file(file) if suffix == ".html" else b""),
            "ETag": f'"{etag}"',
            "X-Content-Type-Options": "nosniff",
        }
        if compressible:
            headers["Vary"] = "Accept-Encoding"
        if StaticFiles().is_not_modified(Headers(headers), asked):
            return Response(status_code=304, headers=headers)
        if zipped:
            headers["Content-Encoding"] = "gzip"
            source = self._copy(etag, lambda: gzip.compress(read_file(file), compresslevel=6, mtime=0))
        else:
            source = file if isinstance(file, Path) else self._copy(etag, lambda: read_file(file))
        return FileResponse(source, headers=headers, media_type=MEDIA_TYPES.get(suffix, "application/octet-stream"))

    def _copy(self, name: str, content: Callable[[], bytes]) -> Path:
        """A temporary file that holds `content()`. It is written again if the system has cleared it away."""
        with self._lock:
            if not (self._folder and self._folder.is_dir()):
                self._folder = Path(tempfile.mkdtemp(prefix="pyweb-site-"))
                # A server that runs no lifespan never calls `delete_copies`.
                weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
            copy, draft = self._folder / name, self._folder / "draft"
            if not copy.exists():
                draft.write_bytes(content())  # A full disk must not leave half a file under the final name.
                draft.replace(copy)
            return copy


def _etag(version: str, zipped: bool) -> str:
    return version[:32] + ("-gzip" if zipped else "")
