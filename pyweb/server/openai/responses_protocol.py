"""The request of /v1/responses, and its translation into the messages and settings of a chat."""
# ruff: noqa: RUF012 (Pydantic copies a default)

import json
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from pyweb.server.openai.errors import ApiError, invalid, unsupported
from pyweb.server.openai.parameters import Ignored, Json, Parameters, Refused
from pyweb.server.openai.protocol import ConversationRequest, Count, Effort, JsonSchema

_FUNCTION_KEYS = "name", "description", "parameters", "strict"


class Reasoning(Parameters):
    effort: Effort | None = None
    summary: Ignored = None  # The reasoning is given whole.
    generate_summary: Ignored = None
    context: Refused = "auto"
    experimental: Refused = None
    mode: Refused = "standard"


class TextFormat(JsonSchema):
    type: Literal["text", "json_object", "json_schema"]


class Text(Parameters):
    format: TextFormat = TextFormat(type="text")
    verbosity: Refused = "medium"


class ResponseRequest(ConversationRequest):
    input: Annotated[list[Any], Field(min_length=1)]
    include: list[str] = []
    instructions: str | None = None
    max_output_tokens: Count | None = None
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    access_programs: Ignored = None
    background_options: Ignored = None
    image: Ignored = None
    max_tool_calls: Ignored = None  # It counts only calls of OpenAI's built-in tools.
    storage_routing: Ignored = None
    background: Refused = False
    context_management: Refused = []
    conversation: Refused = None
    previous_response_id: Refused = None
    prompt: Refused = None
    truncation: Refused = "disabled"

    @field_validator("input", mode="before")
    @classmethod
    def _list_items(cls, given: object) -> object:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("previous_response_id", "conversation", mode="before")
    @classmethod
    def _refuse_state(cls, given: object, info: ValidationInfo) -> object:
        raise _stateless(str(info.field_name))

    def messages(self) -> list[Json]:
        """The items as a chat's messages. The reasoning, text and calls of one turn are one message there."""
        messages: list[Json] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self.input):
            message = _message(item, f"input[{index}]")
            if (
                messages
                and messages[-1]["role"] == message["role"] == "assistant"
                and _same_turn(messages[-1], message)
            ):
                calls = [*messages[-1].get("tool_calls", ()), *message.get("tool_calls", ())]
                messages[-1] |= message | ({"tool_calls": calls} if calls else {})
            else:
                messages.append(message)
        return messages

    def settings(self) -> Json:
        """The keywords for `Model.stream`."""
        format = self.text.format
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return {
            **self.sampling(),
            **self._reasoning(self.reasoning.effort),
            **self._constraints(format.type, format, [*map(_nested, self.tools)], _nested(self.tool_choice)),
            "logprobs": self.top_logprobs if wants_logprobs else None,
            "max_tokens": self.max_output_tokens,
        }


def _message(item: Any, where: str) -> Json:
    match item:
        case {"type": "function_call", "name": name}:
            function = {"name": name, "arguments": item.get("arguments")}
            return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": function}]}
        case {"type": "function_call_output"}:
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
        case {"type": "reasoning"}:
            return {
                "role": "assistant",
                "reasoning_content": _thought(item.get("content") or item.get("summary"), where),
            }
        case {"role": role, "content": content} if item.get("type") in (None, "message"):
            return {"role": role, "content": content}
        case {"id": _} if item.get("type") in (None, "item_reference") and "role" not in item:
            raise _stateless(where)
        case {"type": str(kind)} if kind not in ("message", "function_call"):
            raise unsupported(where, f"its type is {json.dumps(kind):.60}, so send it as a message or leave it out")
    raise invalid(
        where, "has an unknown form; give a message with a role and content, a function's call, or its output"
    )


def _thought(parts: Any, where: str) -> str:
    try:
        return "\n\n".join(part["text"] for part in parts or ())
    except (KeyError, TypeError):
        raise invalid(where, "has reasoning in an unknown form; give a list of parts, each with its text") from None


def _same_turn(earlier: Json, later: Json) -> bool:
    """A turn has at most one text, and one piece of reasoning, which comes first."""
    return "reasoning_content" not in later and not (earlier.get("content") and "content" in later)


def _nested(given: Any) -> object:
    """A tool, or a choice of tools, in the chat route's form, which nests what this route's has side by side."""
    match given:
        case {"type": "function", "name": _}:
            function = {key: given[key] for key in _FUNCTION_KEYS if given.get(key) is not None}
            return {"type": "function", "function": function}
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*map(_nested, tools)]}}
    return given


def _stateless(param: str) -> ApiError:
    message = f"{param} refers to a stored response, but this server is stateless; send the whole conversation as input"
    return ApiError(400, "unsupported_parameter", message, param)
