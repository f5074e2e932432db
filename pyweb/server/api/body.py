"""A request's bytes, and the JSON object in them."""

import json
import math
import re
from typing import Any

from starlette.requests import Request

from pyweb.server.api.failures import ApiError

Json = dict[str, Any]

MOST_BYTES = 4 << 20
MOST_DEPTH = 64

_SURROGATE = re.compile("[\ud800-\udfff]")
_TOO_DEEP = f"is nested more than {MOST_DEPTH} deep; flatten it"


async def read_body(request: Request) -> bytes:
    too_large = ApiError(413, "request_too_large", f"The body is over {MOST_BYTES >> 20} MiB; send less at a time.")
    if int(request.headers.get("Content-Length", 0)) > MOST_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MOST_BYTES:
            raise too_large
    return bytes(body)


def parse_body(data: bytes) -> Json:
    """Without the parameters that are null, which means the same as leaving them out."""
    try:
        body = json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise _malformed(f"is not UTF-8 at byte {error.start}; send it in that encoding, uncompressed") from None
    except json.JSONDecodeError as error:
        raise _malformed(f"is not JSON ({error}); send a JSON object") from None
    except ValueError:
        raise _malformed("has a number with thousands of digits; send a smaller one") from None
    except RecursionError:
        raise _malformed(_TOO_DEEP) from None
    if not isinstance(body, dict):
        raise _malformed("is JSON but not an object; send the parameters by name")
    _check(body, MOST_DEPTH)
    return {name: value for name, value in body.items() if value is not None}


def _check(value: object, depth_left: int) -> None:
    """Refuses what Python's parser lets through, but nothing after it can use."""
    match value:
        case str() if found := _SURROGATE.search(value):
            raise _malformed(f"has a lone surrogate, U+{ord(found[0]):04X}; send whole characters")
        case float() if not math.isfinite(value):
            raise _malformed(f"has the number {value}; send finite ones")
        case list() | dict():
            if not depth_left:
                raise _malformed(_TOO_DEEP)
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                _check(item, depth_left - 1)


def _malformed(problem: str) -> ApiError:
    return ApiError(400, "invalid_json", f"The body {problem}.")
