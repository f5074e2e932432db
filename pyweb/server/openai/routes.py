"""The paths under /v1.

Who may use the API.

Carries a job's output to its client, for as long as the client is there.
"""

import asyncio
import hashlib
import hmac
from collections.abc import Awaitable, Callable, Collection

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from pyweb.server.openai.completions import chat, complete
from pyweb.server.openai.embeddings import embed
from pyweb.server.openai.errors import ApiError, as_api_error
from pyweb.server.openai.protocol import Json, parse_body, read_body
from pyweb.server.openai.runner import Catalog, Emit, Job, Runner, shutting_down


def guarded(app: ASGIApp, origins: Collection[str], key: str | None) -> ASGIApp:
    """CORS goes outside the key's check, since a preflight has no key and a page must be able to read a 401."""
    shared = CORSMiddleware(
        app if key is None else _KeyCheck(app, key),
        allow_origins=origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),  # OpenAI's clients send a dozen of their own.
        allow_private_network=True,
        expose_headers=("Retry-After",),
    )
    return _OriginCheck(shared, origins)


class _OriginCheck:
    """CORS alone would keep a foreign page from reading the answer, but not from setting the GPU to work."""

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._app, self._origins = app, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app, headers = self._app, Headers(scope=scope)
        # Either scheme, since a proxy may be the one that speaks https.
        own = [f"{scheme}://{headers.get('Host')}" for scheme in ("http", "https")]
        if (origin := headers.get("Origin")) not in (None, *own, *self._origins) and "*" not in self._origins:
            message = f"Pages from {origin!r:.100} may not use this API; name their origin with --allow-origin."
            app = ApiError(403, "origin_not_allowed", message).response()
        await app(scope, receive, send)


class _KeyCheck:
    def __init__(self, app: ASGIApp, key: str) -> None:
        self._app, self._digest = app, _digest(key)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        scheme, _, key = Headers(scope=scope).get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not hmac.compare_digest(_digest(key.strip()), self._digest):
            message = "The API key is missing or wrong; send the server's, as `Authorization: Bearer KEY`."
            app = ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"}).response()
        await app(scope, receive, send)


def _digest(key: str) -> bytes:
    """Digests are compared, so that the time does not even tell the key's length."""
    return hashlib.sha256(key.encode()).digest()


_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Or nginx holds the events back.
]


class Relay(Response):
    """Nothing is sent before there is a first event or an outcome, so that an early error has its own status."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With the body read, all that is left to receive is word that the client has gone.
        gone = asyncio.ensure_future(receive())
        gone.add_done_callback(lambda _: self._job.outcome.cancel())
        try:
            if (first := await self._job.events.get()) is not None:
                await self._stream(first, send)
            elif failure := self._failure():
                await failure.response()(scope, receive, send)
            else:
                await Response(self._job.outcome.result(), media_type="application/json")(scope, receive, send)
        finally:
            gone.cancel()

    async def _stream(self, event: str | None, send: Send) -> None:
        async def send_event(data: str, more: bool) -> None:
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        while event is not None:
            await send_event(event, more=True)
            await asyncio.sleep(0)  # A backlog must not keep the loop from other clients, or from a lost connection.
            event = await self._job.events.get()
        failure = self._failure()
        await send_event(failure.json() if failure else "[DONE]", more=False)

    def _failure(self) -> ApiError | None:
        if self._job.outcome.cancelled():
            return shutting_down()  # The only other cause leaves nobody to tell.
        error = self._job.outcome.exception()
        return as_api_error(error) if error else None


Answer = Callable[[Json, Catalog, Emit], Awaitable[str | None]]

_ANSWERS: dict[str, Answer] = {"/v1/chat/completions": chat, "/v1/completions": complete, "/v1/embeddings": embed}


def create_api(runner: Runner, origins: Collection[str] = (), key: str | None = None) -> ASGIApp:
    catalog = runner.catalog

    async def list_models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [offer.listing() for offer in catalog.values()]})

    async def show_model(request: Request) -> Response:
        return JSONResponse(catalog.find(request.path_params["name"]).listing())

    def queued(path: str, answer: Answer) -> Route:
        async def endpoint(request: Request) -> Response:
            data = await read_body(request)  # First, so that a slow upload holds no place in the queue.

            async def work(emit: Emit) -> str | None:
                return await answer(parse_body(data), catalog, emit)

            return Relay(runner.start(work))

        return Route(path, endpoint, methods=["POST"])

    routes = [Route("/v1/models", list_models), Route("/v1/models/{name:path}", show_model)]
    app = Starlette(
        routes=routes + [queued(path, answer) for path, answer in _ANSWERS.items()],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _refuse),
    )
    app.router.redirect_slashes = False
    return guarded(app, origins, key)


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException(status_code=405, headers={"Allow": methods}):
            message = f"This path does not take {request.method}; use {methods}."
            error = ApiError(405, "method_not_allowed", message, headers={"Allow": methods})
        case HTTPException():
            message = f"There is no {request.scope['path']!r:.100}; use one of /v1/models, {', '.join(_ANSWERS)}."
            error = ApiError(404, "unknown_url", message)
        case ClientDisconnect():
            error = ApiError(400, "invalid_json", "The body was cut short; send it again.")
    return as_api_error(error).response()
