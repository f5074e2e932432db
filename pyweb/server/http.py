"""The HTTP server: its ASGI application, its socket, and running it until Ctrl-C."""

import asyncio
import errno
import ipaddress
import os
import re
import socket
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from pyweb.errors import BadArgument
from pyweb.server.openai.errors import ApiError
from pyweb.server.runtime import ensure_runtime
from pyweb.server.security import HostCheck
from pyweb.server.site import Files, Site, site_files
from pyweb.server.static_files import FileTable
from pyweb.weights.pack import Pack

_UNKNOWN_HOST = "this server does not answer to that name; start it with --allow-host NAME"
_GRACE_SECONDS = 2


def create_app(
    site: Site | Sequence[Pack],
    runtime: Path | None = None,
    *,
    hosts: Collection[str] = (),
    origins: Collection[str] = (),
    api: ASGIApp | None = None,
) -> Starlette:
    """The application that serves `site`, at localhost, any IP address and the names in `hosts`.

    Pages from `origins` may read its files. `api` gets its paths and every POST, and applies its own rules.
    `app.state.replace_site(site)` serves another site from then on, and may be called from any thread.
    """
    runtime = runtime or ensure_runtime()
    named_by_hash = re.compile(r"runtime/.*|packs/.*/[0-9a-f]{64}\.safetensors")
    table = FileTable(
        _served_files(site if isinstance(site, Site) else Site(site), runtime, api), immutable=named_by_hash
    )

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        yield
        table.delete_copies()  # Python runs no finalizer after SIGTERM.

    middleware = []
    if api:
        refusal = ApiError(400, "host_not_allowed", _UNKNOWN_HOST).response()  # OpenAI's clients show only JSON errors.
        middleware.append(Middleware(_ApiDispatch, api=HostCheck(api, hosts, refusal)))
    middleware.append(Middleware(HostCheck, names=hosts, refusal=PlainTextResponse(_UNKNOWN_HOST, status_code=400)))
    if origins:
        cors: dict[str, Any] = {"allow_methods": ("GET", "HEAD"), "allow_headers": ("Range",)}
        middleware.append(Middleware(CORSMiddleware, allow_origins=origins, allow_private_network=True, **cors))
    app = Starlette(routes=[Route("/{path:path}", table.respond)], middleware=middleware, lifespan=lifespan)
    app.state.replace_site = lambda site: table.replace(_served_files(site, runtime, api))
    return app


def _served_files(site: Site, runtime: Path, api: ASGIApp | None) -> Files:
    files = site_files(site, runtime)
    for path, file in files.items():
        if api and _is_api_path(f"/{path}"):
            raise BadArgument(f"--include would publish {path}, but --api needs /v1, /health and /metrics; rename it")
        if isinstance(file, Path) and not path.startswith(("packs/", "runtime/")):
            files[path] = file.read_bytes()  # It must still match its hash in site.json after pyweb is upgraded.
    return files


def _is_api_path(path: str) -> bool:
    return f"{path}/".startswith("/v1/") or path in ("/health", "/metrics")


class _ApiDispatch:
    """Hands the API its requests. A `Mount` would put the API behind the files' CORS rules."""

    def __init__(self, app: ASGIApp, api: ASGIApp) -> None:
        self._app, self._api = app, api

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A POST outside /v1 comes from a client with the wrong base URL, and the API's 404 tells it so.
        is_api = scope["type"] == "http" and (_is_api_path(scope["path"]) or scope["method"] == "POST")
        await (self._api if is_api else self._app)(scope, receive, send)


def serve_until_stopped(
    app: ASGIApp, listener: socket.socket, cert: Path | None, key: Path | None, on_stop: Callable[[], None] | None
) -> None:
    """Serves until Ctrl-C. `on_stop` runs on the server's loop, while open responses can still send an error."""

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            if on_stop:
                on_stop()
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, self.hang_up)
            await super().shutdown(sockets)

        def hang_up(self) -> None:
            """Drops the connections, so that responses end quietly. uvicorn would cancel them and log tracebacks."""
            for connection in list(self.server_state.connections):
                connection.transport.abort()

    config = uvicorn.Config(
        app, log_level="warning", timeout_graceful_shutdown=2 * _GRACE_SECONDS, ssl_certfile=cert, ssl_keyfile=key
    )
    with suppress(KeyboardInterrupt):
        Server(config).run([listener])


def listen(host: str, port: int) -> socket.socket:
    if not 0 <= port <= 65535:
        raise BadArgument(f"--port is {port}; choose one from 0 to 65535")
    family, address = _resolve(host, port)
    try:
        listener = socket.create_server(address, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise BadArgument(f"port {port} is in use; choose another with --port, or 0 for any free one") from error
        cause = os.strerror(error.errno) if error.errno else error
        raise BadArgument(f"cannot listen on {host}, port {port}: {cause}; choose another --host or --port") from error
    # Without TCP_NODELAY each small response waits 40 ms. asyncio does not set it for a socket made this way.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(_resolve(host, 0)[1][0]).is_loopback


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise BadArgument(f"--host {host!r} is not a known address; give one of this machine's") from error
    return family, address
