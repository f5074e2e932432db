"""/v1/responses: a chat's reply as a list of items, which are its reasoning, its text and its calls."""

import itertools
import json
import secrets
import time

from pyweb.results import Event, Reply, ToolCall, openai_call
from pyweb.server.openai.catalog import Catalog
from pyweb.server.openai.errors import ApiError, api_errors
from pyweb.server.openai.grammars import compiled
from pyweb.server.openai.logprobs import ResponseLogprobs
from pyweb.server.openai.parameters import Json
from pyweb.server.openai.responses_protocol import ResponseRequest
from pyweb.server.openai.runner import Emit

_ECHOED = {"instructions", "max_output_tokens", "metadata", "model", "parallel_tool_calls", "temperature", "top_p"}


async def respond(body: bytes, catalog: Catalog, emit: Emit) -> str | None:
    request = ResponseRequest.from_body(body)
    served = await catalog.generator(request.model)
    writer = _ItemWriter(request, emit)
    reasoning_tokens = 0

    def on_event(event: Event) -> None:
        nonlocal reasoning_tokens
        taken = logprobs.take()
        if event.tool_call:
            writer.call(event.tool_call)
        elif event.kind == "reasoning":
            writer.reasoning(event.text)
            reasoning_tokens = stream._tokens_read
        else:
            writer.text(event.text, taken["content"] if taken else [])

    with api_errors("input", schema="text.format"):
        async with compiled(served.model, settings := request.settings()):
            stream = served.model.stream(request.messages(), **settings)
        logprobs = ResponseLogprobs(served, stream)
        reply = await served.read(stream, on_event, request.parallel_tool_calls)
    response = writer.finish(reply, reasoning_tokens)
    return None if request.stream else json.dumps(response)


def error_event(error: ApiError, sequence_number: int) -> Json:
    """The last event of a stream that fails. OpenAI documents flat fields, and its client raises for nested ones."""
    body = error.body()
    return {**body["error"], **body, "type": "error", "sequence_number": sequence_number}


class _ItemWriter:
    """Builds a response item by item, and if it is streamed, emits the events of each change."""

    def __init__(self, request: ResponseRequest, emit: Emit) -> None:
        self._emit, self._streams, self._numbers = emit, request.stream, itertools.count()
        self._items: list[Json] = []
        self._part: Json | None = None
        """The one part of the last item, while that still grows."""
        self._response = {
            "id": _new_id("resp"),
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._items,
            "usage": None,
            "tools": request.tools,
            "tool_choice": request.tool_choice or "auto",
            "text": request.text.model_dump(by_alias=True, exclude_none=True),
            "reasoning": {"effort": request.reasoning.effort, "summary": None},
            **request.model_dump(include=_ECHOED),
        }

    def reasoning(self, delta: str) -> None:
        part = self._open({"type": "reasoning", "summary": []}, "rs", {"type": "reasoning_text"})
        part["text"] += delta
        self._part_event("reasoning_text.delta", delta=delta)

    def text(self, delta: str, logprobs: list[Json]) -> None:
        empty = {"type": "output_text", "annotations": [], "logprobs": []}
        part = self._open({"type": "message", "role": "assistant"}, "msg", empty)
        part["text"] += delta
        part["logprobs"] += logprobs
        self._part_event("output_text.delta", delta=delta, logprobs=[*map(_without_bytes, logprobs)])

    def call(self, call: ToolCall) -> None:
        arguments = openai_call(call)["function"]["arguments"]
        item = self._add({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": ""}, "fc")
        item["arguments"] = arguments
        self._item_event("function_call_arguments.delta", item_id=item["id"], delta=arguments)
        self._item_event("function_call_arguments.done", item_id=item["id"], arguments=arguments)
        self._end_item("completed")

    def finish(self, reply: Reply, reasoning_tokens: int) -> Json:
        status, usage = "incomplete" if reply.finish_reason == "length" else "completed", reply.usage
        if status == "completed" and not (
            reply.text or reply.tool_calls
        ):  # Clients expect a message, even an empty one.
            self.text("", [])
        self._begin()
        self._close(status)
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }
        self._event(status, response=self._response)
        return self._response

    def _begin(self) -> None:
        """The first events wait for the first token, so that a failed prefill can still set the HTTP status."""
        if not self._items:
            self._event("created", response=self._response)
            self._event("in_progress", response=self._response)

    def _add(self, item: Json, id_prefix: str) -> Json:
        self._begin()
        self._close("completed")
        self._items.append({"id": _new_id(id_prefix), "status": "in_progress", **item})
        self._item_event("output_item.added", item=self._items[-1])
        return self._items[-1]

    def _open(self, item: Json, id_prefix: str, part: Json) -> Json:
        """The part that is growing, if it has this type, or else that of a new item."""
        if self._part is None or self._part["type"] != part["type"]:
            content = self._add(item | {"content": []}, id_prefix)["content"]
            self._part = part | {"text": ""}
            content.append(self._part)
            self._part_event("content_part.added", part=self._part)
        return self._part

    def _close(self, status: str) -> None:
        if (part := self._part) is not None:
            logprobs = {"logprobs": [*map(_without_bytes, part["logprobs"])]} if "logprobs" in part else {}
            self._part_event(f"{part['type']}.done", text=part["text"], **logprobs)
            self._part_event("content_part.done", part=part)
            self._part = None
            self._end_item(status)

    def _end_item(self, status: str) -> None:
        self._items[-1]["status"] = status
        self._item_event("output_item.done", item=self._items[-1])

    def _part_event(self, name: str, **fields: object) -> None:
        self._item_event(name, item_id=self._items[-1]["id"], content_index=0, **fields)

    def _item_event(self, name: str, **fields: object) -> None:
        self._event(name, output_index=len(self._items) - 1, **fields)

    def _event(self, name: str, **fields: object) -> None:
        if self._streams:
            self._emit({"type": f"response.{name}", "sequence_number": next(self._numbers), **fields})


def _without_bytes(logprob: Json) -> Json:
    """Events have a shorter form of a log-probability than items do."""
    top = [{"token": each["token"], "logprob": each["logprob"]} for each in logprob["top_logprobs"]]
    return {"token": logprob["token"], "logprob": logprob["logprob"], "top_logprobs": top}


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"
