"""Runs the server until Ctrl-C, and ends it without a traceback whatever its clients are doing.

One file over HTTP: its type, ETag, ranges and compression.

Sends a site's files. The page runs its model itself, whether or not there is an API beside it.

The socket that a server listens on.
"""

import asyncio
import contextlib
import errno
import gzip
import hashlib
import ipaddress
import os
import re
import socket
import threading
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from pyweb.errors import BadArgument
from pyweb.server.openai.errors import ApiError
from pyweb.server.runtime import ensure_runtime
from pyweb.server.security import UNKNOWN_HOST, HostCheck, content_security_policy
from pyweb.server.site import Site, site_files
from pyweb.weights.pack import Pack

# Not `mimetypes`, whose answers depend on the system: a browser refuses a module or wasm of the wrong type.
COMPRESSED_TYPES = {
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
MEDIA_TYPES = COMPRESSED_TYPES | {
    ".gif": "image/gif",
    ".jpeg": "image/jpeg",
    ".jpg": "image/jpeg",
    ".pdf": "application/pdf",
    ".png": "image/png",
    ".webp": "image/webp",
    ".woff2": "font/woff2",
}
LARGEST_COMPRESSED = 64 << 20
PIECE_BYTES = 64 << 10
FOR_EVER = "public, max-age=31536000, immutable"


class ServedFile:
    def __init__(self, path: str, content: Path | bytes, *, immutable: bool) -> None:
        """`immutable` promises that `path` will never name other bytes."""
        suffix = PurePosixPath(path).suffix.lower()
        self._content = content
        self._type = MEDIA_TYPES.get(suffix, "application/octet-stream")
        self._compresses = suffix in COMPRESSED_TYPES
        self._caching = FOR_EVER if immutable else "no-cache"
        self._hash = _short_hash(content) if isinstance(content, bytes) else ""
        self._compressing = threading.Lock()
        self._compressed = ("", b"")

    def respond(self, request: Request) -> Response:
        """It reads the disk, so it belongs on a thread. Raises `OSError` if the file is gone."""
        version, size = self._version()
        zipped = self._compresses and size <= LARGEST_COMPRESSED and _takes_gzip(request)
        headers = {
            "Cache-Control": self._caching,
            "Content-Security-Policy": content_security_policy(self._read() if self._type == "text/html" else b""),
            "ETag": f'"{version}-gzip"' if zipped else f'"{version}"',
            "X-Content-Type-Options": "nosniff",
        }
        if self._compresses:
            headers["Vary"] = "Accept-Encoding"
        if {headers["ETag"], "*"} & set(re.findall(r'"[^"]*"|\*', request.headers.get("If-None-Match", ""))):
            return Response(status_code=304, headers=headers)
        if zipped:
            return self._stream(self._gzip(version), headers | {"Content-Encoding": "gzip"})
        if isinstance(self._content, bytes):
            return self._stream_range(self._content, request, headers | {"Accept-Ranges": "bytes"})
        return FileResponse(self._content, headers=headers, media_type=self._type)

    def _version(self) -> tuple[str, int]:
        if isinstance(self._content, bytes):
            return self._hash, len(self._content)
        stat = self._content.stat()
        return _short_hash(f"{stat.st_ino} {stat.st_ctime_ns} {stat.st_mtime_ns} {stat.st_size}".encode()), stat.st_size

    def _read(self) -> bytes:
        return self._content if isinstance(self._content, bytes) else self._content.read_bytes()

    def _gzip(self, version: str) -> bytes:
        with self._compressing:  # A crowd of first visitors shares one copy.
            if self._compressed[0] != version:
                self._compressed = version, gzip.compress(self._read(), compresslevel=6, mtime=0)
            return self._compressed[1]

    def _stream_range(self, body: bytes, request: Request, headers: dict[str, str]) -> Response:
        """What `FileResponse` does for a path. HTTP lets a server answer any other form of range with the whole."""
        asked = re.fullmatch(r"bytes=([0-9]{1,18})-([0-9]{0,18})", request.headers.get("Range", ""))
        if not asked or request.headers.get("If-Range", headers["ETag"]) != headers["ETag"]:
            return self._stream(body, headers)
        first, last = int(asked[1]), min(int(asked[2] or len(body)), len(body) - 1)
        if first > last:
            return Response(status_code=416, headers={"Content-Range": f"bytes */{len(body)}"})
        headers["Content-Range"] = f"bytes {first}-{last}/{len(body)}"
        return self._stream(memoryview(body)[first : last + 1], headers, status=206)

    def _stream(self, body: bytes | memoryview, headers: dict[str, str], status: int = 200) -> Response:
        # Sent whole, a body would be copied into the buffer of every slow client's socket.
        async def pieces() -> AsyncIterator[bytes]:
            for start in range(0, len(body), PIECE_BYTES):
                yield bytes(body[start : start + PIECE_BYTES])

        return StreamingResponse(pieces(), status, headers | {"Content-Length": str(len(body))}, self._type)


def _short_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def _takes_gzip(request: Request) -> bool:
    """A range counts the file's own bytes, so it is never compressed."""
    offers = re.sub(r"[ \t]", "", request.headers.get("Accept-Encoding", "")).lower().split(",")
    return "Range" not in request.headers and any(re.fullmatch(r"gzip(;q=(?![0.]*$).*)?", offer) for offer in offers)


def create_app(
    site: Site | Sequence[Pack],
    runtime: Path | None = None,
    *,
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    api: ASGIApp | None = None,
) -> Starlette:
    """It answers to localhost, any address and the names in `hosts`. Pages from `origins` may read its files.

    `api` gets all that is under /v1 and every POST, and applies its own rules of access.
    """
    runtime = runtime or ensure_runtime()
    named_by_hash = re.compile(rf"runtime/{re.escape(runtime.name)}/.*|packs/.*/[0-9a-f]{{64}}\.safetensors")
    files = {}
    for path, content in site_files(site if isinstance(site, Site) else Site(site), runtime).items():
        if api and _is_api_path(f"/{path}"):
            raise BadArgument(f"--include would publish {path}, but --api needs /v1 for itself; rename it.")
        if isinstance(content, Path) and not path.startswith(("packs/", "runtime/")):
            content = content.read_bytes()  # An upgrade of pyweb must not change a running site under its site.json.
        files[path] = ServedFile(path, content, immutable=bool(named_by_hash.fullmatch(path)))

    def send(request: Request) -> Response:
        if file := files.get(request.path_params["path"] or "index.html"):
            with suppress(FileNotFoundError):
                return file.respond(request)
        return PlainTextResponse("Not found", status_code=404)

    middleware = []
    if api:
        refusal = ApiError(400, "host_not_allowed", UNKNOWN_HOST).response()  # OpenAI's clients show only JSON errors.
        middleware.append(Middleware(_Divert, api=HostCheck(api, hosts, refusal)))
    middleware.append(Middleware(HostCheck, names=hosts, refusal=PlainTextResponse(UNKNOWN_HOST, status_code=400)))
    if origins:
        middleware.append(
            Middleware(
                CORSMiddleware,
                allow_origins=origins,
                allow_methods=("GET", "HEAD"),
                allow_headers=("Range",),
                allow_private_network=True,
            )
        )
    return Starlette(routes=[Route("/{path:path}", send)], middleware=middleware)


def _is_api_path(path: str) -> bool:
    return f"{path}/".startswith("/v1/")


class _Divert:
    """Not a `Mount`, which would put the API behind the files' CORS rules."""

    def __init__(self, app: ASGIApp, api: ASGIApp) -> None:
        self._app, self._api = app, api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # No file takes a POST. It comes from a client whose base URL lacks /v1, and the API's 404 tells it so.
        diverted = scope["type"] == "http" and (_is_api_path(scope["path"]) or scope["method"] == "POST")
        await (self._api if diverted else self._app)(scope, receive, send)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise BadArgument(f"--host {host!r} is not a known address; give one of this machine's.") from error
    return family, address


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(_resolve(host, 0)[1][0]).is_loopback


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise BadArgument(f"--port is {port}; choose one from 0 to 65535.")
    family, address = _resolve(host, port)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise BadArgument(f"Port {port} is in use; choose another with --port, or 0 for any free one.") from error
        cause = os.strerror(error.errno) if error.errno else error
        raise BadArgument(f"Cannot listen on {host}, port {port}: {cause}; choose another --host or --port.") from error
    # Connections inherit it. asyncio leaves it off for such a socket, and each small response then waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


GRACE_SECONDS = 2


def serve_until_stopped(
    app: ASGIApp, listener: socket.socket, cert: Path | None, key: Path | None, on_stop: Callable[[], None] | None
) -> None:
    """`on_stop` is called on the server's loop, while responses can still say why they end."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            if on_stop:
                on_stop()
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self.hang_up)
            await super().shutdown(sockets)

        def hang_up(self) -> None:
            """A response whose client has gone ends by itself. One that uvicorn cancels is logged as a crash."""
            for connection in list(self.server_state.connections):
                connection.transport.abort()

    config = uvicorn.Config(
        app, log_level="warning", timeout_graceful_shutdown=2 * GRACE_SECONDS, ssl_certfile=cert, ssl_keyfile=key
    )
    with contextlib.suppress(KeyboardInterrupt):
        Server(config).run([listener])
