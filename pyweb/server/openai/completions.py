"""/v1/chat/completions, and /v1/completions, which continues texts with no chat template."""

import json
import secrets
import time
from collections.abc import Sequence

from pyweb.results import Reply, openai_call
from pyweb.server.openai.errors import api_errors
from pyweb.server.openai.protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest, Json
from pyweb.server.openai.runner import Catalog, Emit


async def chat(body: bytes, catalog: Catalog, emit: Emit) -> str | None:
    request = ChatCompletionRequest.from_body(body)
    served = catalog.generator(request.model)
    writer = _ResponseWriter(request, emit, "chatcmpl", "chat.completion", "chat.completion.chunk")
    with api_errors("messages"):
        stream = served.model.stream(request.messages, **request.settings())

    # The chunk with the role waits for the first token, so that a failed prefill can still set the HTTP status.
    opening, calls = [{"role": "assistant", "content": ""}], 0

    def send(delta: Json, finish_reason: str | None = None) -> None:
        if opening:
            writer.chunk(_choice(0, None, delta=opening.pop()))
        writer.chunk(_choice(0, finish_reason, delta=delta))

    async with served.lock, stream:
        async for event in stream.events():
            if event.tool_call:
                send({"tool_calls": [{"index": calls, **openai_call(event.tool_call)}]})
                calls += 1
                if not request.parallel_tool_calls:
                    stream.cancel()
            else:
                send({"reasoning_content" if event.kind == "reasoning" else "content": event.text})
    assert stream.reply is not None
    finish_reason = "tool_calls" if calls and not request.parallel_tool_calls else stream.reply.finish_reason
    send({}, finish_reason)
    return writer.finish([_choice(0, finish_reason, message=stream.reply.message)], [stream.reply])


async def complete(body: bytes, catalog: Catalog, emit: Emit) -> str | None:
    request = CompletionRequest.from_body(body)
    served = catalog.generator(request.model)
    writer = _ResponseWriter(request, emit, "cmpl", "text_completion", "text_completion")
    settings: Json = request.sampling() | {"raw": True, "max_tokens": request.max_tokens}
    with api_errors("prompt"):
        streams = [served.model.stream(prompt, **settings) for prompt in request.prompt]

    replies = []
    async with served.lock:
        for index, stream in enumerate(streams):
            async with stream:
                async for text in stream:
                    writer.chunk(_choice(index, None, text=text))
            assert stream.reply is not None
            replies.append(stream.reply)
            writer.chunk(_choice(index, stream.reply.finish_reason, text=""))
    choices = [_choice(index, reply.finish_reason, text=reply.text) for index, reply in enumerate(replies)]
    return writer.finish(choices, replies)


class _ResponseWriter:
    """Is given an answer both in chunks and whole, and writes whichever form the client asked for."""

    def __init__(self, request: GenerationRequest, emit: Emit, id_prefix: str, kind: str, chunk_kind: str) -> None:
        self._emit, self._stream, self._include_usage = emit, request.stream, request.stream_options.include_usage
        self._head = {
            "id": f"{id_prefix}-{secrets.token_hex(12)}",
            "object": chunk_kind if request.stream else kind,
            "created": int(time.time()),
            "model": request.model,
        }

    def chunk(self, choice: Json) -> None:
        if self._stream:
            usage = {"usage": None} if self._include_usage else {}
            self._emit(json.dumps(self._head | {"choices": [choice]} | usage))

    def finish(self, choices: list[Json], replies: Sequence[Reply]) -> str | None:
        if not self._stream:
            return json.dumps(self._head | {"choices": choices, "usage": _usage(replies)})
        if self._include_usage:
            self._emit(json.dumps(self._head | {"choices": [], "usage": _usage(replies)}))
        return None


def _choice(index: int, finish_reason: str | None, **content: object) -> Json:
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
