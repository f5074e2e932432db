"""Errors in the form that OpenAI's clients expect: a status, a `code`, and the `param` that is at fault."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from starlette.responses import Response

from pyweb.engine.scheduler import NOT_FINITE_MESSAGE
from pyweb.errors import BadArgument, ContextOverflow, DeviceError, Error, InvalidReply, Unsupported

_LOG = logging.getLogger("pyweb")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
# An error's subject is the name of its parameter, except for these.
_PARAMS: dict[str | None, str | None] = {
    "schema": "response_format",
    "chat_template": None,
    "continue_message": "continue_final_message",
}
# For these subjects, the library's way out names a Python keyword that a client over HTTP does not have.
_WAYS_OUT: dict[str | None, str] = {
    "chat_template": "format the prompt yourself and send it to /v1/completions, or serve another model",
    "context": "shorten the prompt or serve with a larger --context",
    "documents": "split it, or leave truncation out",
    "input": "split it, or set truncate to true",
}


class ApiError(Error):
    def __init__(
        self, status: int, code: str, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers
        self.details: dict[str, Any] = {}

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code} | self.details}

    def response(self) -> Response:
        return Response(json.dumps(self.body()), self.status, self.headers, "application/json")


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, "invalid_value", f"{param} {problem}", param)


def unsupported(param: str, way_out: str) -> ApiError:
    return ApiError(400, "unsupported_parameter", f"{param} is not supported as given; {way_out}", param)


@contextmanager
def api_errors(prompt_param: str, **params: str) -> Iterator[None]:
    """Gives the library's refusals their `param`.

    `prompt_param` holds this route's text, and `params` are its own names for the library's settings.
    """
    try:
        yield
    except (BadArgument, ContextOverflow, Unsupported) as error:
        if error._subject == "prompt" or isinstance(error, ContextOverflow):
            raise as_api_error(error, prompt_param) from None
        error.args = (str(error).replace("continue_message", "continue_final_message"),)
        raise as_api_error(error, (_PARAMS | params).get(error._subject, error._subject)) from None


def is_device_failure(error: BaseException | None) -> bool:
    """Whether the next request will probably fail too. Logits that are not finite belong to one request."""
    return isinstance(error, DeviceError) and str(error) != NOT_FINITE_MESSAGE


def as_api_error(error: BaseException, param: str | None = None) -> ApiError:
    """Chooses an error's status and code, and logs it if it is not the client's fault."""
    match error:
        case ApiError():
            return error
        case BadArgument():
            return ApiError(400, "invalid_value", str(error), param)
        case ContextOverflow() | Unsupported():
            code = "context_length_exceeded" if isinstance(error, ContextOverflow) else "unsupported_value"
            cause, way_out = str(error).rsplit("; ", 1)[0], _WAYS_OUT.get(error._subject)
            return ApiError(400, code, f"{cause}; {way_out}" if way_out else str(error), param)
        case InvalidReply():
            refusal = ApiError(422, "invalid_reply", str(error))
            refusal.details["reply"] = error.reply.message
            return refusal
        case DeviceError():
            message = f"the server's device failed ({error}); restart the server if that goes on"
            _LOG.error("%s", message)
            return ApiError(500, "device_error", message)
    _LOG.error("A request failed with %r.", error, exc_info=error)
    return ApiError(500, "internal_error", f"the server failed with {type(error).__name__}; see its log")
