"""What becomes of each of OpenAI's parameters. None that would change the result is passed over.

A request's bytes, and the JSON object in them.
"""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from starlette.requests import Request

from pyweb.errors import BadArgument, ContextOverflow, Unsupported
from pyweb.server.openai.errors import ApiError, as_api_error, invalid, unsupported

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


T = TypeVar("T")

SAMPLING = ("temperature", "top_p", "seed", "stop", "top_k", "min_p", "repetition_penalty")
"""These go to the model as they are. The last three are not OpenAI's."""

_CALLED = {"response_format": "schema", "tools": "schema|tools", "messages": r"messages\[", "prompt": "the prompt"}
"""What the model's messages call them."""
_KINDS = {bool: "true or false", int: "a whole number", str: "a string", list: "a list", dict: "an object"}


@dataclass(frozen=True)
class Parameters:
    required: tuple[str, ...]
    supported: tuple[str, ...]
    harmless: tuple[str, ...]
    """Taken and ignored, since no answer depends on them."""
    refused: Mapping[str, object]
    """Each with the one value that asks for nothing, and so is taken."""

    def check(self, given: Json, prefix: str = "") -> None:
        for name, value in given.items():
            if value is None or name in (*self.required, *self.supported, *self.harmless):
                continue
            param = prefix + name[:60]
            if name not in self.refused:
                raise ApiError(400, "unknown_parameter", f"There is no parameter {param!r}; leave it out.", param)
            neutral = self.refused[name]
            if value != neutral or isinstance(value, bool) != isinstance(neutral, bool):
                raise unsupported(param, f"leave it out, or set it to {json.dumps(neutral)}")
        for param in (prefix + name for name in self.required if given.get(name) is None):
            raise ApiError(400, "missing_required_parameter", f"{param} is missing; add it.", param)


_GENERATING = ("max_tokens", "stream", "stream_options", *SAMPLING)
_OTHER_SAMPLING = {"n": 1, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}}

CHAT = Parameters(
    required=("model", "messages"),
    supported=(
        *_GENERATING,
        "max_completion_tokens",
        "parallel_tool_calls",
        "reasoning_effort",
        "response_format",
        "thinking",
        "tool_choice",
        "tools",
    ),
    harmless=(
        "metadata",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "user",
    ),
    refused={
        **_OTHER_SAMPLING,
        "audio": None,
        "function_call": "none",
        "functions": [],
        "logprobs": False,
        "modalities": ["text"],
        "moderation": None,
        "store": False,
        "top_logprobs": 0,
        "verbosity": "medium",
        "web_search_options": None,
    },
)
COMPLETIONS = Parameters(
    required=("model", "prompt"),
    supported=_GENERATING,
    harmless=("user",),
    refused={**_OTHER_SAMPLING, "best_of": 1, "echo": False, "logprobs": None, "suffix": ""},
)
EMBEDDINGS = Parameters(("model", "input"), ("dimensions", "encoding_format", "kind"), ("user",), {})
STREAM_OPTIONS = Parameters((), ("include_usage",), ("include_obfuscation",), {})
JSON_SCHEMA = Parameters((), ("schema", "strict"), ("name", "description"), {})


def typed(given: Json, name: str, kind: type[T], prefix: str = "") -> T | None:
    value = given.get(name)
    if value is not None and type(value) is not kind:
        raise invalid(prefix + name, f"must be {_KINDS[kind]}, not {json.dumps(value):.60}")
    return value


def count(given: Json, name: str) -> int | None:
    if (value := typed(given, name, int)) is not None and value < 1:
        raise invalid(name, f"must be at least 1, not {value!s:.60}")
    return value


def texts(given: Json, name: str, most: int) -> list[str]:
    items: list[Any] = given[name] if isinstance(given[name], list) else [given[name]]
    if isinstance(given[name], list) and any(type(item) in (int, list) for item in items):
        raise unsupported(name, "send text, since a client's token ids are seldom this model's")
    if not all(isinstance(item, str) for item in items) or not 1 <= len(items) <= most:
        raise invalid(name, f"must be a string, or a list of 1 to {most} strings")
    return items


@contextmanager
def blaming(given: Json, text: str) -> Iterator[None]:
    """Gives the model's refusals their `param`: `text` if that is too long, or else what the message is about."""
    try:
        yield
    except ContextOverflow as error:
        raise as_api_error(error, text) from None
    except (BadArgument, Unsupported) as error:
        raise as_api_error(error, _subject(str(error), given)) from None


def _subject(message: str, given: Json) -> str | None:
    if (first_word := re.split(r"\W", message.lstrip("`"))[0]) in given:
        return first_word
    suspects = [name for name, words in _CALLED.items() if name in given and re.search(words, message)]
    return suspects[0] if len(suspects) == 1 else None
