"""A stand-in for the Hugging Face Hub on loopback, as a browser sees it.

Like the Hub, it lists a commit's files, redirects small ones to a relative URL and weights to another origin, allows
every site and exposes a few headers, and answers 401 for a missing, private or gated model. The other origin serves
ranges and refuses preflight requests, as the Hub's has been reported to.
"""

import asyncio
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, RedirectResponse, Response, StreamingResponse
from starlette.routing import Route

from pyweb.server.chromium import hosted

TOKEN = "hf_made_up"
_SMALL_FILES = "/api/resolve-cache/models"
_EXPOSED = ("Accept-Ranges", "Content-Range", "ETag", "RateLimit", "X-Error-Code", "X-Repo-Commit")


class Asked(NamedTuple):
    url: str
    range: range | None
    authorization: str | None


class Hub:
    url: str
    cdn: str
    """The other origin. It serves any published file at `{commit}/{name}`, so it can stand for a static host too."""

    def __init__(self) -> None:
        self.commits: dict[str, Path] = {}
        self.branches: dict[str, str] = {}
        self.gated: set[str] = set()
        self.requests: list[Asked] = []
        self.fault = lambda asked: None
        """Spoils a request of the other origin: gives None, a response, "cut", "hang", or "whole" to ignore Range."""

    def publish(self, name: str, folder: Path) -> str:
        """Makes the folder the model's newest commit, and returns that."""
        commit = self.branches[name] = hashlib.sha1(f"{name} {len(self.commits)}".encode()).hexdigest()
        self.commits[commit] = folder
        return commit

    @contextmanager
    def running(self) -> Iterator["Hub"]:
        cors = partial(Middleware, CORSMiddleware, allow_origins=["*"], allow_headers=["*"], expose_headers=_EXPOSED)
        hub = [
            Route("/api/models/{owner}/{model}", self._listing),
            Route("/api/models/{owner}/{model}/revision/{revision}", self._listing),
            Route(_SMALL_FILES + "/{owner}/{model}/{revision}/{file:path}", self._resolve),
            Route("/{owner}/{model}/resolve/{revision}/{file:path}", self._resolve),
        ]
        cdn = [Route("/{commit}/{file:path}", self._content)]
        with (
            hosted(Starlette(routes=hub, middleware=[cors()])) as self.url,
            hosted(Starlette(routes=cdn, middleware=[cors(allow_methods=())])) as self.cdn,
        ):
            yield self

    def _record(self, request: Request) -> Asked:
        first, _, last = request.headers.get("Range", "").removeprefix("bytes=").partition("-")
        wanted = range(int(first), int(last) + 1) if last else None
        self.requests.append(Asked(str(request.url), wanted, request.headers.get("Authorization")))
        return self.requests[-1]

    def _commit(self, request: Request) -> str | Response:
        asked, fields = self._record(request), request.path_params
        name, revision = f"{fields['owner']}/{fields['model']}", fields.get("revision", "main")
        if name not in self.branches:
            return _error(401, "RepoNotFound")
        if name in self.gated and "file" in fields and asked.authorization != f"Bearer {TOKEN}":
            return _error(401, "GatedRepo")
        commit = self.branches[name] if revision == "main" else revision
        return commit if commit in self.commits else _error(404, "RevisionNotFound")

    async def _listing(self, request: Request) -> Response:
        if not isinstance(commit := self._commit(request), str):
            return commit
        folder, with_sizes = self.commits[commit], "blobs" in request.query_params
        files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        siblings = [
            {"rfilename": name} | ({"size": path.stat().st_size} if with_sizes else {}) for name, path in files.items()
        ]
        return JSONResponse(
            {"id": "{owner}/{model}".format(**request.path_params), "sha": commit, "siblings": siblings}
        )

    async def _resolve(self, request: Request) -> Response:
        if not isinstance(commit := self._commit(request), str):
            return commit
        if not (path := self.commits[commit] / (file := request.path_params["file"])).is_file():
            return _error(404, "EntryNotFound")
        headers = {"X-Repo-Commit": commit}
        if request.url.path.startswith(_SMALL_FILES):
            return FileResponse(path, headers=headers)
        if path.suffix not in (".safetensors", ".gguf"):
            name = "{owner}/{model}".format(**request.path_params)
            return RedirectResponse(f"{_SMALL_FILES}/{name}/{commit}/{quote(file)}", 307, headers)
        headers |= {"X-Linked-Size": str(path.stat().st_size), "X-Linked-Etag": commit}
        return RedirectResponse(f"{self.cdn}{commit}/{quote(file)}?signature=1", 302, headers)

    async def _content(self, request: Request) -> Response:
        asked, fields = self._record(request), request.path_params
        if not (path := self.commits[fields["commit"]] / fields["file"]).is_file():
            return Response(status_code=404)
        match fault := self.fault(asked):
            case Response():
                return fault
            case "whole":
                return Response(
                    path.read_bytes(), headers={"ETag": FileResponse(path, stat_result=path.stat()).headers["ETag"]}
                )
            case "cut" | "hang":
                half = path.read_bytes()[asked.range.start :][: len(asked.range) // 2]
                body = _broken(half, seconds=0.3 if fault == "cut" else 60)
                return StreamingResponse(body, 206, {"Content-Length": str(len(asked.range))})
        return FileResponse(path)


async def _broken(beginning: bytes, seconds: float):
    yield beginning
    await asyncio.sleep(seconds)  # A browser drops what it has not yet handed to the page.
    raise ConnectionAbortedError


def _error(status: int, code: str) -> Response:
    return Response(status_code=status, headers={"X-Error-Code": code})
