"""Sends a site's files. The page runs its model itself, whether or not there is an API beside it."""

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from pyweb.errors import BadArgument
from pyweb.server.api.failures import ApiError
from pyweb.server.policy import UNKNOWN_HOST, HostCheck
from pyweb.server.responses import ServedFile
from pyweb.server.runtime import ensure_runtime
from pyweb.server.site import Site, site_files
from pyweb.weights.pack import Pack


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
