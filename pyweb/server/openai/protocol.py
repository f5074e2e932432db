"""The API's requests, as Pydantic models. Each of OpenAI's parameters is supported, `Ignored` or `Refused`."""

import json
import math
import re
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails

from pyweb.nn.ops.sampler import MAX_LOGPROBS
from pyweb.server.openai.errors import ApiError, invalid, unsupported

Json = dict[str, Any]
Count = Annotated[int, Field(ge=1)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Ignored = Annotated[Any, "ignored"]
"""A parameter that no answer depends on, so any value is accepted."""
Refused = Annotated[Any, "refused"]
"""A parameter that would change the result and is not implemented. Only its default value is accepted."""

_MAX_DEPTH = 64
_TOO_DEEP = f"is nested more than {_MAX_DEPTH} deep; flatten it"
_SURROGATE = re.compile("[\ud800-\udfff]")
_TOKEN_ID = re.compile("0|[1-9][0-9]{0,9}")
# A chat template would silently drop these fields of a message.
_REFUSED_IN_MESSAGES = {
    "audio": "give its transcript as content",
    "function_call": "use tool_calls",
    "refusal": "give its text as content",
}
# The value to ask for, by the type of Pydantic's error.
_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "an object",
    "float_type": "a number",
    "greater_than_equal": "at least {ge}",
    "int_type": "a whole number",
    "less_than_equal": "at most {le}",
    "list_type": "a list",
    "literal_error": "{expected}",
    "model_type": "an object",
    "string_type": "a string",
    "too_long": "at most {max_length} items",
    "too_short": "at least {min_length} item",
}


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _as_texts(value: object, info: ValidationInfo) -> object:
    if isinstance(value, list) and any(type(item) in (int, list) for item in value):
        raise unsupported(str(info.field_name), "send text, since a client's token ids are seldom this model's")
    return _as_list(value)


class Parameters(pydantic.BaseModel, strict=True, extra="forbid"):
    """A JSON object of a request. Validators raise `ApiError`, which Pydantic lets through with its own code."""

    @classmethod
    def from_body(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(parse_body(data))
        except pydantic.ValidationError as error:
            # An unknown name comes first, because a misspelt parameter is also a missing one.
            raise _refusal(min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @field_validator("*")
    @classmethod
    def _check_refused(cls, value: object, info: ValidationInfo) -> object:
        field = cls.model_fields[name := str(info.field_name)]
        # In Python 1 == True, but in JSON a number is never a boolean.
        is_default = value == field.default and isinstance(value, bool) == isinstance(field.default, bool)
        if "refused" in field.metadata and not is_default:
            raise unsupported(name, f"leave it out, or set it to {json.dumps(field.default)}")
        return value


class StreamOptions(Parameters):
    include_usage: bool = False
    include_obfuscation: Ignored = None


class JsonSchema(Parameters):
    json_schema: Json | None = Field(default=None, alias="schema")  # `schema` is a method of Pydantic's models.
    strict: Any = None  # A schema is always enforced.
    name: Ignored = None
    description: Ignored = None


class ResponseFormat(Parameters):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema = JsonSchema()


class SamplingParams(Parameters):
    """The settings that go to the model as they are. It checks their ranges. The last four are not OpenAI's."""

    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[int, Any] | None = None
    seed: int | None = None
    # Every token is checked against every stop string while other clients wait, so there are few.
    stop: Annotated[list[str], Field(max_length=64), BeforeValidator(_as_list)] = []
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    speculate: bool | None = None

    @field_validator("temperature", "top_p", "seed", "top_k", "min_p", "repetition_penalty", mode="before")
    @classmethod
    def _empty_list_is_unset(cls, value: object) -> object:
        return None if value == [] else value

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _keys_are_token_ids(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        for key in given:
            if not _TOKEN_ID.fullmatch(key):
                raise invalid("logit_bias", f'has the key {json.dumps(key):.60}; give token ids, as in {{"42": -100}}')
        return {int(key): bias for key, bias in given.items()}

    def sampling(self) -> Json:
        return {name: getattr(self, name) for name in SamplingParams.model_fields}


class GenerationRequest(SamplingParams):
    model: str
    max_tokens: Count | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    user: Ignored = None
    n: Refused = 1


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[str], Field(min_length=1, max_length=64), BeforeValidator(_as_texts)]
    max_tokens: Count = 16  # This is OpenAI's default, and a plain continuation seldom ends by itself.
    logprobs: Alternatives | None = None
    best_of: Refused = 1
    echo: Refused = False
    suffix: Refused = ""


class ChatCompletionRequest(GenerationRequest):
    """The library checks the contents of `messages`, `tools`, `tool_choice` and a schema."""

    messages: Annotated[list[Any], Field(min_length=1)]
    continue_final_message: bool = False
    logprobs: bool = False
    max_completion_tokens: Count | None = None
    parallel_tool_calls: bool = True
    reasoning_effort: Any = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    thinking: bool | None = None
    tool_choice: Any = None
    tools: list[Any] | None = None
    top_logprobs: Alternatives = 0
    metadata: Ignored = None
    prediction: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Ignored = None
    service_tier: Ignored = None
    audio: Refused = None
    function_call: Refused = "none"
    functions: Refused = []
    modalities: Refused = ["text"]
    moderation: Refused = None
    store: Refused = False
    verbosity: Refused = "medium"
    web_search_options: Refused = None

    @field_validator("response_format", mode="before")
    @classmethod
    def _check_form(cls, given: object) -> object:
        match given:
            case {"type": "text" | "json_object", **others} if all(value is None for value in others.values()):
                return given
            case {"type": "json_schema", "json_schema": dict(), **others} if not others:
                return given
        forms = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}}'
        raise invalid("response_format", f"has an unknown form; give {forms}")

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for index, message in enumerate(self.messages):
            for name, way_out in _REFUSED_IN_MESSAGES.items():
                if isinstance(message, dict) and message.get(name):
                    raise unsupported(f"messages[{index}].{name}", way_out)
        if self.response_format.type != "text" and self.stop:
            raise unsupported("stop", "it could cut the JSON short, so leave it or response_format out")
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise invalid("max_tokens", "and max_completion_tokens differ; give one of them")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs; set that to true, or leave this out")
        if self.reasoning_effort not in (None, "none"):
            raise unsupported("reasoning_effort", 'reasoning is only on or off, so leave it out or set it to "none"')
        if self.reasoning_effort and self.thinking:
            raise invalid("thinking", 'is true and reasoning_effort is "none"; give one of them')
        return self

    def settings(self) -> Json:
        """The keywords for `Model.stream`."""
        schema = self.response_format.json_schema.json_schema
        if schema is None and self.response_format.type != "text":
            schema = {"type": "object"}
        continuing = {"continue_message": True} if self.continue_final_message else {}
        return {
            **self.sampling(),
            **continuing,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "thinking": False if self.reasoning_effort else self.thinking,
            "schema": schema,
            "tools": self.tools,
            "tool_choice": self.tool_choice,
        }


class EmbeddingRequest(Parameters):
    model: str
    input: Annotated[list[str], Field(min_length=1, max_length=2048), BeforeValidator(_as_texts)]
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"
    kind: Literal["query", "document"] = "document"
    user: Ignored = None


def _as_text(document: object) -> object:
    return document["text"] if isinstance(document, dict) and set(document) == {"text"} else document


class RerankRequest(Parameters):
    """OpenAI has no such route. This is the request that Cohere, Jina and vLLM share."""

    model: str
    query: str
    documents: Annotated[list[Annotated[str, BeforeValidator(_as_text)]], Field(min_length=1, max_length=2048)]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True
    truncation: bool = True
    user: Ignored = None
    priority: Ignored = None
    max_chunks_per_doc: Refused = 1
    max_tokens_per_doc: Refused = None
    rank_fields: Refused = ["text"]
    truncate_prompt_tokens: Refused = -1


def _refusal(error: ErrorDetails) -> ApiError:
    """One of Pydantic's errors as the API's. A wrong item of a list is reported under the list's name."""
    param = ".".join(part[:60] for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        return ApiError(400, "unknown_parameter", f"there is no parameter {param!r}; leave it out", param)
    if error["type"] == "missing":
        return ApiError(400, "missing_required_parameter", f"{param} is missing; add it", param)
    expected = _EXPECTED.get(error["type"], "another value").format_map(error.get("ctx", {}))
    return invalid(param, f"cannot take {json.dumps(error['input']):.60}; give {expected}")


def parse_body(data: bytes) -> Json:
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
    _check_json(body, _MAX_DEPTH)
    return body


def _check_json(value: object, depth_left: int) -> None:
    """Refuses lone surrogates, NaN and deep nesting, which `json.loads` accepts and later code would fail on."""
    match value:
        case str() if found := _SURROGATE.search(value):
            raise _malformed(f"has a lone surrogate, U+{ord(found[0]):04X}; send whole characters")
        case float() if not math.isfinite(value):
            raise _malformed(f"has the number {value}; send finite ones")
        case list() | dict():
            if not depth_left:
                raise _malformed(_TOO_DEEP)
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                _check_json(item, depth_left - 1)


def _malformed(problem: str) -> ApiError:
    return ApiError(400, "invalid_json", f"the body {problem}")
