"""Sends a site's files, and nothing else. The page runs its model itself."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from pyweb.server.runtime import ensure_runtime
from pyweb.server.site import Site, site_files
from pyweb.weights.pack import Pack

# Not `mimetypes`, whose answers depend on the system: a browser refuses a module or wasm of the wrong type.
MEDIA_TYPES = {
    ".css": "text/css",
    ".html": "text/html",
    ".js": "text/javascript",
    ".json": "application/json",
    ".mjs": "text/javascript",
    ".svg": "image/svg+xml",
    ".wasm": "application/wasm",
}
HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; script-src 'self' 'wasm-unsafe-eval'; base-uri 'none'",
    "X-Content-Type-Options": "nosniff",
}


def create_app(packs: Sequence[Pack], *, context: int | None = None) -> Starlette:
    """The page, the browser runtime and `packs`, which the page loads with `context`."""
    files = site_files(Site(packs, context), ensure_runtime())

    async def send(request: Request) -> Response:
        path = request.path_params["path"] or "index.html"
        file = files.get(path)
        media_type = MEDIA_TYPES.get(PurePosixPath(path).suffix, "application/octet-stream")
        if isinstance(file, bytes):
            return Response(file, headers=HEADERS, media_type=media_type)
        if isinstance(file, Path) and file.is_file():
            return FileResponse(file, headers=HEADERS, media_type=media_type)
        return PlainTextResponse("Not found", status_code=404, headers=HEADERS)

    return Starlette(routes=[Route("/{path:path}", send)])
