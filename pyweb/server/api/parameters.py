"""What becomes of each of OpenAI's parameters. None that would change the result is passed over."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from pyweb.errors import BadArgument, ContextOverflow, Unsupported
from pyweb.server.api.body import Json
from pyweb.server.api.failures import ApiError, as_api_error, invalid, unsupported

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
