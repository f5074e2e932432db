"""/v1/completions: continues texts as they are, with no chat template.

What chat and plain completions share: sampler settings, and the envelope around their choices.

From a chat request's parameters to the model's settings.

/v1/chat/completions.
"""

import json
import secrets
import time
from collections.abc import Sequence

from pyweb.results import Event, Reply
from pyweb.server.openai.errors import invalid, unsupported
from pyweb.server.openai.protocol import (
    CHAT,
    COMPLETIONS,
    JSON_SCHEMA,
    SAMPLING,
    STREAM_OPTIONS,
    Json,
    blaming,
    count,
    texts,
    typed,
)
from pyweb.server.openai.runner import Catalog, Emit

MOST_STOPS = 64


def sampling(body: Json) -> Json:
    # Each token is checked against each stop, while other clients wait.
    if isinstance(body.get("stop"), list) and len(body["stop"]) > MOST_STOPS:
        raise invalid("stop", f"may hold at most {MOST_STOPS} strings")
    return {name: body[name] for name in SAMPLING if body.get(name, []) != []}


class Envelope:
    """Takes an answer both in pieces and whole, and passes on the form that the client asked for."""

    def __init__(self, body: Json, emit: Emit, id_prefix: str, whole_kind: str, piece_kind: str) -> None:
        options = typed(body, "stream_options", dict) or {}
        STREAM_OPTIONS.check(options, "stream_options.")
        self._ends_with_usage = typed(options, "include_usage", bool, "stream_options.")
        self._streams = typed(body, "stream", bool)
        self._emit = emit
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": piece_kind if self._streams else whole_kind,
            "created": int(time.time()),
            "model": body["model"],
        }

    def piece(self, piece: Json) -> None:
        if self._streams:
            self._emit(
                json.dumps(self._head | {"choices": [piece]} | ({"usage": None} if self._ends_with_usage else {}))
            )

    def whole(self, choices: list[Json], replies: Sequence[Reply]) -> str | None:
        if not self._streams:
            return json.dumps(self._head | {"choices": choices, "usage": _usage(replies)})
        if self._ends_with_usage:
            self._emit(json.dumps(self._head | {"choices": [], "usage": _usage(replies)}))
        return None


def choice(index: int, finish_reason: str | None, **content: object) -> Json:
    return {"index": index, **content, "logprobs": None, "finish_reason": finish_reason}


def _usage(replies: Sequence[Reply]) -> Json:
    prompt = sum(reply.usage.prompt_tokens for reply in replies)
    completion = sum(reply.usage.completion_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(reply.usage.cached_tokens for reply in replies)},
    }


_ANY_OBJECT = {"type": "object"}
# A template would drop these without a word.
_UNREAD_IN_MESSAGES = {
    "audio": "give its transcript as content",
    "function_call": "use tool_calls",
    "refusal": "give its text as content",
}


def chat_messages(body: Json) -> list[Json]:
    if not (messages := typed(body, "messages", list)):
        raise invalid("messages", "is empty; give at least one")
    for index, message in enumerate(messages):
        for name, way_out in _UNREAD_IN_MESSAGES.items():
            if isinstance(message, dict) and message.get(name):
                raise unsupported(f"messages[{index}].{name}", way_out)
    return messages


def chat_settings(body: Json) -> Json:
    if (schema := _schema(body)) is not None and body.get("stop"):
        raise unsupported("stop", "it could cut the JSON short, so leave it or response_format out")
    return sampling(body) | {
        "max_tokens": _max_tokens(body),
        "thinking": _thinking(body),
        "schema": schema,
        "tools": typed(body, "tools", list),
        "tool_choice": body.get("tool_choice"),
    }


def _max_tokens(body: Json) -> int | None:
    old, new = count(body, "max_tokens"), count(body, "max_completion_tokens")
    if old and new and old != new:
        raise invalid("max_tokens", "and max_completion_tokens differ; give one of them")
    return new or old


def _thinking(body: Json) -> bool | None:
    thinking = typed(body, "thinking", bool)
    if "reasoning_effort" not in body:
        return thinking
    if body["reasoning_effort"] != "none":
        raise unsupported("reasoning_effort", 'reasoning is only on or off, so leave it out or set it to "none"')
    if thinking:
        raise invalid("thinking", 'is true and reasoning_effort is "none"; give one of them')
    return False


def _schema(body: Json) -> Json | None:
    match body.get("response_format"):
        case None:
            return None
        case {"type": "text" | "json_object" as kind, **others} if all(value is None for value in others.values()):
            return _ANY_OBJECT if kind == "json_object" else None
        case {"type": "json_schema", "json_schema": dict(described), **others} if not others:
            prefix = "response_format.json_schema."
            JSON_SCHEMA.check(described, prefix)
            schema = typed(described, "schema", dict, prefix)
            return _ANY_OBJECT if schema is None else schema
    forms = '{"type": "text"}, {"type": "json_object"} or {"type": "json_schema", "json_schema": {"schema": ...}}'
    raise invalid("response_format", f"must be {forms}")


async def chat(body: Json, catalog: Catalog, emit: Emit) -> str | None:
    CHAT.check(body)
    offer = catalog.generator(body["model"])
    envelope = Envelope(body, emit, "chatcmpl", "chat.completion", "chat.completion.chunk")
    one_call_only = typed(body, "parallel_tool_calls", bool) is False
    with blaming(body, "messages"):
        stream = offer.model.stream(chat_messages(body), **chat_settings(body))

    # The role waits for the first token, so that a prefill that fails still gets a status of its own.
    opening, calls = [{"role": "assistant", "content": ""}], 0

    def send(delta: Json, finish_reason: str | None = None) -> None:
        if opening:
            envelope.piece(choice(0, None, delta=opening.pop()))
        envelope.piece(choice(0, finish_reason, delta=delta))

    async with offer.turn, stream:
        async for event in stream.events():
            send(_delta(event, calls))
            calls += event.kind == "tool_call"
            if calls and one_call_only:
                stream.cancel()
    assert stream.reply is not None
    finish_reason = "tool_calls" if calls and one_call_only else stream.reply.finish_reason
    send({}, finish_reason)
    return envelope.whole([choice(0, finish_reason, message=stream.reply.message)], [stream.reply])


def _delta(event: Event, calls_before: int) -> Json:
    if call := event.tool_call:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        return {"tool_calls": [{"index": calls_before, "id": call.id, "type": "function", "function": function}]}
    return {"reasoning_content" if event.kind == "reasoning" else "content": event.text}


MOST_PROMPTS = 64
DEFAULT_MAX_TOKENS = 16
"""OpenAI's. A plain continuation seldom ends by itself."""


async def complete(body: Json, catalog: Catalog, emit: Emit) -> str | None:
    COMPLETIONS.check(body)
    offer = catalog.generator(body["model"])
    envelope = Envelope(body, emit, "cmpl", "text_completion", "text_completion")
    settings: Json = sampling(body) | {"raw": True, "max_tokens": count(body, "max_tokens") or DEFAULT_MAX_TOKENS}
    with blaming(body, "prompt"):
        streams = [offer.model.stream(prompt, **settings) for prompt in texts(body, "prompt", MOST_PROMPTS)]

    replies = []
    async with offer.turn:
        for index, stream in enumerate(streams):
            async with stream:
                async for text in stream:
                    envelope.piece(choice(index, None, text=text))
            assert stream.reply is not None
            replies.append(stream.reply)
            envelope.piece(choice(index, stream.reply.finish_reason, text=""))
    choices = [choice(index, reply.finish_reason, text=reply.text) for index, reply in enumerate(replies)]
    return envelope.whole(choices, replies)
