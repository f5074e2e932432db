"""The paths under /v1."""

from collections.abc import Awaitable, Callable, Collection

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from pyweb.server.api.access import guarded
from pyweb.server.api.body import Json, parse_body, read_body
from pyweb.server.api.catalog import Catalog
from pyweb.server.api.chat import chat
from pyweb.server.api.completions import complete
from pyweb.server.api.embeddings import embed
from pyweb.server.api.failures import ApiError, as_api_error
from pyweb.server.api.relay import Relay
from pyweb.server.api.runner import Emit, Runner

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
