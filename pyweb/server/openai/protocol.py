"""The API's requests, as Pydantic models. Each of OpenAI's parameters is supported, `Ignored` or `Refused`."""
# ruff: noqa: RUF012 (Pydantic copies a default)

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from pyweb.nn.ops.sampler import MAX_LOGPROBS
from pyweb.server.openai.errors import ApiError, invalid, unsupported
from pyweb.server.openai.parameters import Ignored, Json, Parameters, Refused

MAX_CHOICES = 128
"""The most answers to one request."""

Count = Annotated[int, Field(ge=1)]
Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_TOKEN_ID = re.compile("0|[1-9][0-9]{0,9}")
# A chat template would silently drop these fields of a message.
_REFUSED_IN_MESSAGES = {"audio": "give its transcript as content", "function_call": "use tool_calls"}


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _are_token_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int and 0 <= item < 2**31 for item in value)


class Request(Parameters):
    """What every route takes. Those after `user` are Ollama's, llama.cpp's and vLLM's."""

    model: str
    user: Ignored = None
    keep_alive: Ignored = None
    cache_prompt: Ignored = None
    priority: Ignored = None
    request_id: Ignored = None


class ModelsQuery(Parameters, extra="ignore"):
    """The query of /v1/models. Other names are let through, since clients add their own, such as `api-version`."""

    after: str | None = None
    limit: Annotated[Count, Field(strict=False)] | None = None  # A query has only text.
    order: Literal["asc", "desc"] | None = None


class StreamOptions(Parameters):
    include_usage: bool = False
    include_obfuscation: Ignored = None


class JsonSchema(Parameters):
    json_schema: Json | None = Field(default=None, alias="schema")  # `schema` is a method of Pydantic's models.
    strict: bool | None = None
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


class StructuredOutputs(Parameters):
    """vLLM's way to constrain an answer."""

    json_schema: Json | None = Field(default=None, alias="json")
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None


class GenerationRequest(Request, SamplingParams):
    enforce: Literal["all", "supported"] | None = None
    regex: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    structured_outputs: StructuredOutputs = StructuredOutputs()

    def _structure(self, schema: Json | None = None, strict: bool = True) -> Json:
        """The settings that constrain the answer, given the route's own `schema`, if any."""
        outputs = self.structured_outputs
        choices = outputs.choice and "|".join(map(re.escape, outputs.choice))
        given: list[tuple[str, object]] = [("schema", schema), ("schema", outputs.json_schema)]
        given += (("regex", each) for each in (self.regex, outputs.regex, choices))
        if len(given := [(name, value) for name, value in given if value is not None]) > 1:
            param = "structured_outputs" if self.regex is None else "regex"
            raise invalid(param, "is not the only constraint on the answer; give one of them")
        return {**dict(given), "enforce": self.enforce or ("all" if strict else "supported")}


class CompletionRequest(GenerationRequest):
    prompt: Annotated[list[Any], Field(min_length=1, max_length=64)]
    """Each is a text, or a list of this model's token ids."""
    max_tokens: Annotated[int, Field(ge=0)] = 16  # This is OpenAI's default, and a continuation seldom ends by itself.
    n: Choices = 1
    echo: bool = False
    logprobs: Alternatives | None = None
    best_of: Refused = 1
    suffix: Refused = ""

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, given: object) -> object:
        prompts = given if isinstance(given, list) and not _are_token_ids(given) else [given]
        if not all(isinstance(prompt, str) or _are_token_ids(prompt) for prompt in prompts):
            raise invalid("prompt", "has an unknown form; give a text or a list of token ids, or a list of those")
        return prompts

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        if (choices := self.n * len(self.prompt)) > MAX_CHOICES:
            raise invalid("n", f"asks for {choices} answers over all prompts; ask for at most {MAX_CHOICES}")
        return self

    def settings(self) -> Json:
        """The keywords for `Model.stream`. A stream for no tokens is checked as for one, and never read."""
        own = {"raw": True, "max_tokens": self.max_tokens or 1, "logprobs": self.logprobs}
        return self.sampling() | self._structure() | own


class ConversationRequest(GenerationRequest):
    """What the two routes that use the chat template share. The library checks messages, tools and schemas."""

    chat_template_kwargs: Json = {}
    parallel_tool_calls: bool = True
    thinking: bool | None = None
    tool_choice: Any = None
    tools: list[Any] = []
    top_logprobs: Alternatives = 0
    metadata: Ignored = None
    prompt_cache_key: Ignored = None
    prompt_cache_options: Ignored = None
    prompt_cache_retention: Ignored = None
    safety_identifier: Ignored = None
    service_tier: Ignored = None
    store: Ignored = None
    moderation: Refused = None

    def _reasoning(self, effort: Effort | None, **variables: object) -> Json:
        """The settings for the chat template. Any effort turns reasoning on, and some templates also have levels."""
        thinking = self.thinking if effort is None else effort != "none"
        if self.thinking not in (None, thinking):
            raise invalid("thinking", f'is {json.dumps(self.thinking)} and the effort is "{effort}"; give one of them')
        level = {"reasoning_effort": effort} if effort and thinking else {}
        return {"thinking": thinking, "chat_template_kwargs": level | self.chat_template_kwargs | variables}

    def _constraints(self, kind: str, described: JsonSchema, tools: list[Any], choice: object) -> Json:
        """The settings for a format of the type `kind`, and for tools in the chat route's form.

        Only if all of them are `strict` is a schema refused for what cannot be enforced. Otherwise that is validated.
        """
        schema = described.json_schema if kind == "json_schema" else None
        if schema is None and kind != "text":
            schema = {"type": "object"}
        strict = (schema is None or bool(described.strict)) and all(_function(tool).get("strict") for tool in tools)
        return self._structure(schema, strict) | _tool_settings(tools, choice)


def _tool_settings(tools: list[Any], choice: object) -> Json:
    """With `allowed_tools`, the model is shown only those. They are made strict, so that it can call no other."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(allowed)}}:
            names, known = ([_function(tool).get("name") for tool in each] for each in (allowed, tools))
            for name in names:
                if name is None or name not in known:
                    raise invalid("tool_choice", f"allows {name!r:.60}, which is not a function in tools; name one")
            kept = [tool for tool, name in zip(tools, known, strict=True) if name in names]
            tools, choice = [tool | {"function": tool["function"] | {"strict": True}} for tool in kept], mode
        case {"type": "allowed_tools"}:
            raise invalid("tool_choice", 'has allowed_tools in an unknown form; give its "mode" and its "tools"')
    return {"tools": tools, "tool_choice": choice}


def _function(tool: object) -> Json:
    match tool:
        case {"function": dict(function)}:
            return function
    return {}


class ChatCompletionRequest(ConversationRequest):
    messages: Annotated[list[Any], Field(min_length=1)]
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    logprobs: bool = False
    max_completion_tokens: Count | None = None
    max_tokens: Count | None = None
    n: Choices = 1
    reasoning_effort: Effort | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    prediction: Ignored = None
    audio: Refused = None
    function_call: Refused = "none"
    functions: Refused = []
    modalities: Refused = ["text"]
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
        if self.max_tokens and self.max_completion_tokens not in (None, self.max_tokens):
            raise invalid("max_tokens", "and max_completion_tokens differ; give one of them")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs; set that to true, or leave this out")
        if self.add_generation_prompt and self.continue_final_message:
            raise invalid("add_generation_prompt", "starts a new message; set it to false, or do not continue the last")
        return self

    def settings(self) -> Json:
        """The keywords for `Model.stream`."""
        format = self.response_format
        variables = {"add_generation_prompt": False} if self.add_generation_prompt is False else {}
        return {
            **self.sampling(),
            **self._reasoning(self.reasoning_effort, **variables),
            **self._constraints(format.type, format.json_schema, self.tools, self.tool_choice),
            "continue_message": self.continue_final_message,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "max_tokens": self.max_completion_tokens or self.max_tokens,
        }


class EmbeddingRequest(Request):
    input: Annotated[list[str], Field(min_length=1, max_length=2048)]
    dimensions: Count | None = None
    encoding_format: Literal["float", "base64"] = "float"
    kind: Literal["query", "document"] = "document"
    truncate: bool = False

    @field_validator("input", mode="before")
    @classmethod
    def _list_texts(cls, given: object) -> object:
        """Token ids are refused, since nothing tells this model's from those of OpenAI's, which LangChain sends."""
        if isinstance(given, list) and any(type(item) in (int, list) for item in given):
            way_out = "send text, as LangChain's OpenAIEmbeddings does with check_embedding_ctx_length=False"
            message = f"input has token ids, which may be another tokenizer's; {way_out}"
            raise ApiError(400, "unsupported_parameter", message, "input")
        return _as_list(given)


def _as_text(document: object) -> object:
    return document["text"] if isinstance(document, dict) and set(document) == {"text"} else document


class RerankRequest(Request):
    """OpenAI has no such route. This is the request that Cohere, Jina and vLLM share."""

    query: str
    documents: Annotated[list[Annotated[str, BeforeValidator(_as_text)]], Field(min_length=1, max_length=2048)]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True
    truncation: bool = True
    max_chunks_per_doc: Refused = 1
    max_tokens_per_doc: Refused = None
    rank_fields: Refused = ["text"]
    truncate_prompt_tokens: Refused = -1
