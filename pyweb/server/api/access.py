"""Who may use the API."""

import hashlib
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from pyweb.server.api.failures import ApiError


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
