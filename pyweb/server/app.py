"""Sends a site's files, and nothing else. The page runs its model itself."""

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

from pyweb.server.policy import HostCheck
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
) -> Starlette:
    """It answers to localhost, any address and the names in `hosts`. Pages from `origins` may read its files."""
    runtime = runtime or ensure_runtime()
    named_by_hash = re.compile(rf"runtime/{re.escape(runtime.name)}/.*|packs/.*/[0-9a-f]{{64}}\.safetensors")
    files = {}
    for path, content in site_files(site if isinstance(site, Site) else Site(site), runtime).items():
        if isinstance(content, Path) and not path.startswith(("packs/", "runtime/")):
            content = content.read_bytes()  # An upgrade of pyweb must not change a running site under its site.json.
        files[path] = ServedFile(path, content, immutable=bool(named_by_hash.fullmatch(path)))

    def send(request: Request) -> Response:
        if file := files.get(request.path_params["path"] or "index.html"):
            with suppress(FileNotFoundError):
                return file.respond(request)
        return PlainTextResponse("Not found", status_code=404)

    middleware = [Middleware(HostCheck, names=hosts)]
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
