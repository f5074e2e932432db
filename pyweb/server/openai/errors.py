"""Errors as OpenAI's clients expect them."""

import json
import logging
from collections.abc import Mapping

from starlette.responses import Response

from pyweb.errors import BadArgument, ContextOverflow, DeviceError, Error, Unsupported
from pyweb.text.chat import WAY_OUT

_LOG = logging.getLogger("pyweb")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_WAYS_OUT = {
    WAY_OUT: "format the prompt yourself and send it to /v1/completions",
    "with schema=": "with response_format",
    "load with a larger context": "serve with a larger --context",
    ", or ask to truncate": "",
}
"""The model's errors advise a caller in Python. This is what a client can do."""


class ApiError(Error):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers

    def json(self) -> str:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return json.dumps({"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}})

    def response(self) -> Response:
        return Response(self.json(), self.status, self.headers, "application/json")


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param} {problem}.", param)


def unsupported(param: str, way_out: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported as given; {way_out}.", param)


def as_api_error(error: BaseException, param: str | None = None) -> ApiError:
    """What is not the client's fault is also logged."""
    match error:
        case ApiError():
            return error
        case ContextOverflow():
            return ApiError(400, "context_length_exceeded", _for_clients(error), param)
        case BadArgument():
            return ApiError(400, "invalid_value", str(error), param)
        case Unsupported():
            return ApiError(400, "unsupported_value", _for_clients(error), param)
        case DeviceError():
            message = f"The server's device failed, and if that goes on the server must be restarted: {error}"
            _LOG.error("%s", message)
            return ApiError(500, "device_error", message)
    _LOG.error("A request failed with %r.", error, exc_info=error)
    return ApiError(500, "internal_error", f"The server failed with {type(error).__name__}; its log says more.")


def _for_clients(error: Error) -> str:
    message = str(error)
    for in_python, over_http in _WAYS_OUT.items():
        message = message.replace(in_python, over_http)
    return message
