"""The API's ASGI application: its routes, who may use them, and how an answer reaches its client."""

import asyncio
import hmac
import json
from collections.abc import AsyncGenerator, Collection
from functools import partial

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from pyweb.host.native.files import sha256_hex
from pyweb.server.openai import metrics
from pyweb.server.openai.catalog import Catalog
from pyweb.server.openai.completions import chat, complete
from pyweb.server.openai.embeddings import embed
from pyweb.server.openai.errors import ApiError, as_api_error
from pyweb.server.openai.protocol import ModelsQuery
from pyweb.server.openai.rerank import rerank
from pyweb.server.openai.responses import error_event, respond
from pyweb.server.openai.runner import Handler, Job, Runner, server_sent, shutting_down
from pyweb.server.openai.transcriptions import AUDIO_ROUTES, MAX_AUDIO_BYTES, read_form, transcribe

MAX_BYTES = 4 << 20
MAX_BYTES_WITH_IMAGES = 32 << 20

HANDLERS: dict[str, Handler] = {
    "/v1/chat/completions": chat,
    "/v1/responses": respond,
    "/v1/completions": complete,
    "/v1/embeddings": embed,
    "/v1/rerank": rerank,
}
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),  # Without this, nginx buffers the events.
]


def body_limit(catalog: Catalog) -> int:
    return MAX_BYTES_WITH_IMAGES if any(served.model._sees for served in catalog.values()) else MAX_BYTES


def create_api(runner: Runner, origins: Collection[str] = (), key: str | None = None) -> ASGIApp:
    async def list_models(request: Request) -> Response:
        query = ModelsQuery.from_body(json.dumps(dict(request.query_params)).encode())
        return JSONResponse(runner.catalog.listing(query))

    async def show_model(request: Request) -> Response:
        return JSONResponse(runner.catalog.find(request.path_params["name"]).listing())

    async def health(request: Request) -> Response:
        runner.check_health()
        return JSONResponse({"status": "ok"})

    async def report(request: Request) -> Response:
        meters = {name: served.meter for name, served in runner.catalog.items()}
        return Response("".join(metrics.exposition(len(runner.jobs), meters)), media_type=metrics.CONTENT_TYPE)

    def queued(path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            # The body is read first, so that a slow upload holds no place in the queue.
            body = await _read_body(request, body_limit(runner.catalog) if handler in (chat, respond) else MAX_BYTES)
            return _JobResponse(runner.start(handler, body), typed_events=handler is respond)

        return Route(path, endpoint, methods=["POST"])

    def audio(path: str, translate: bool) -> Route:
        async def endpoint(request: Request) -> Response:
            form, file = await read_form(request, _body_pieces(request, MAX_AUDIO_BYTES))
            return _JobResponse(runner.start(partial(transcribe, form, translate), file), media_type=form.media_type)

        return Route(path, endpoint, methods=["POST"])

    routes = [Route("/v1/models", list_models), Route("/v1/models/{name:path}", show_model)]
    routes += Route("/health", health), Route("/metrics", report)
    routes += [audio(path, translate) for path, translate in AUDIO_ROUTES.items()]
    app = Starlette(
        routes=routes + [queued(path, handler) for path, handler in HANDLERS.items()],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, ClientDisconnect), _error_response),
    )
    app.router.redirect_slashes = False
    # CORS wraps the key's check, since a preflight has no key and a page must be able to read a 401.
    with_cors = CORSMiddleware(
        app if key is None else _require_key(app, key),
        allow_origins=origins,
        allow_methods=("GET", "POST"),
        allow_headers=("*",),  # OpenAI's clients send a dozen headers of their own.
        allow_private_network=True,
        expose_headers=("Retry-After",),
    )
    return _require_origin(with_cors, origins)


def _require_origin(app: ASGIApp, origins: Collection[str]) -> ASGIApp:
    """CORS alone would keep a foreign page from reading the answer, but not from setting the GPU to work."""

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        # The site's own origin may have either scheme, since a proxy in front of this server may add https.
        own = [f"{scheme}://{headers.get('Host')}" for scheme in ("http", "https")]
        if (origin := headers.get("Origin")) in (None, *own, *origins) or "*" in origins:
            return await app(scope, receive, send)
        message = f"pages from {origin!r:.100} may not use this API; name their origin with --allow-origin"
        return await ApiError(403, "origin_not_allowed", message).response()(scope, receive, send)

    return checked


def _require_key(app: ASGIApp, key: str) -> ASGIApp:
    digest = sha256_hex(key.encode())  # Comparing digests keeps even the key's length from showing in the timing.

    async def checked(scope: Scope, receive: Receive, send: Send) -> None:
        scheme, _, given = Headers(scope=scope).get("Authorization", "").partition(" ")
        matches = scheme.lower() == "bearer" and hmac.compare_digest(sha256_hex(given.strip().encode()), digest)
        if matches or scope["path"] == "/health":  # A load balancer's probe has no key.
            return await app(scope, receive, send)
        message = "the API key is missing or wrong; send the server's, as `Authorization: Bearer KEY`"
        refusal = ApiError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
        return await refusal.response()(scope, receive, send)

    return checked


async def _read_body(request: Request, max_bytes: int) -> bytes:
    return b"".join([piece async for piece in _body_pieces(request, max_bytes)])


async def _body_pieces(request: Request, max_bytes: int) -> AsyncGenerator[bytes, None]:
    too_large = ApiError(413, "request_too_large", f"the body is over {max_bytes >> 20} MiB; send less at a time")
    if int(request.headers.get("Content-Length", 0)) > max_bytes:
        raise too_large
    size = 0
    async for piece in request.stream():
        if (size := size + len(piece)) > max_bytes:
            raise too_large
        yield piece


async def _error_response(request: Request, error: Exception) -> Response:
    match error:
        case HTTPException(status_code=405, headers={"Allow": methods}):
            message = f"this path does not take {request.method}; use {methods}"
            error = ApiError(405, "method_not_allowed", message, headers={"Allow": methods})
        case HTTPException():
            paths = ", ".join(["/v1/models", *HANDLERS, *AUDIO_ROUTES])
            message = f"there is no {request.scope['path']!r:.100}; use one of {paths}"
            error = ApiError(404, "unknown_url", message)
        case ClientDisconnect():
            error = ApiError(400, "invalid_json", "the body was cut short; send it again")
    return as_api_error(error).response()


class _JobResponse(Response):
    """Sends a job's output as JSON or as server-sent events, and cancels the job if the client disconnects.

    The headers wait for the first event or the outcome, so that an early error still sets the HTTP status.
    `typed_events` are the Responses API's, which are numbered and need no [DONE] after them.
    """

    def __init__(self, job: Job, typed_events: bool = False, media_type: str = "application/json") -> None:
        super().__init__(media_type=media_type)
        self._job, self._typed_events = job, typed_events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body has been read, so the only message left to receive is the client's disconnect.
        disconnect = asyncio.ensure_future(receive())
        disconnect.add_done_callback(lambda _: self._job.outcome.cancel())
        try:
            if (first := await self._job.events.get()) is not None:
                await self._stream(first, send)
            elif failure := self._failure():
                await failure.response()(scope, receive, send)
            else:
                await Response(self._job.outcome.result(), media_type=self.media_type)(scope, receive, send)
        finally:
            disconnect.cancel()

    async def _stream(self, event: str | None, send: Send) -> None:
        async def send_event(data: str, more: bool) -> None:
            await send({"type": "http.response.body", "body": data.encode(), "more_body": more})

        await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        sent = 0
        while event is not None:
            await send_event(event, more=True)
            sent += 1
            await asyncio.sleep(0)  # Even with a backlog, the loop must serve other clients and notice a disconnect.
            event = await self._job.events.get()
        if failure := self._failure():
            last = server_sent(error_event(failure, sent) if self._typed_events else failure.body())
        else:
            last = "" if self._typed_events else "data: [DONE]\n\n"
        await send_event(last, more=False)

    def _failure(self) -> ApiError | None:
        if self._job.outcome.cancelled():
            return shutting_down()  # A disconnect cancels the job too, but then nobody reads this error.
        error = self._job.outcome.exception()
        return as_api_error(error) if error else None
