"""/v1/chat/completions, and /v1/completions, which continues texts with no chat template."""

import asyncio
import json
import secrets
import time
from collections.abc import Sequence

from pyweb.nn.step import MAX_SEQUENCES
from pyweb.results import Reply, openai_call
from pyweb.server.openai.errors import api_errors
from pyweb.server.openai.logprobs import ChatLogprobs, CompletionLogprobs
from pyweb.server.openai.protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest, Json
from pyweb.server.openai.runner import Catalog, Emit
from pyweb.stream import Stream


async def chat(body: bytes, catalog: Catalog, emit: Emit) -> str | None:
    request = ChatCompletionRequest.from_body(body)
    served = catalog.generator(request.model)
    writer = _ResponseWriter(request, emit, "chatcmpl", "chat.completion", "chat.completion.chunk")
    with api_errors("messages"):
        stream = served.model.stream(request.messages, **request.settings())
    logprobs = ChatLogprobs(served, stream)

    # The chunk with the role waits for the first token, so that a failed prefill can still set the HTTP status.
    opening, calls = [{"role": "assistant", "content": ""}], 0

    def send(delta: Json, finish_reason: str | None = None) -> None:
        if not request.stream:
            return
        if opening:
            writer.chunk(_choice(0, None, None, delta=opening.pop()))
        writer.chunk(_choice(0, finish_reason, logprobs.take(), delta=delta))

    async with stream:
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
    return writer.finish([_choice(0, finish_reason, logprobs.take(), message=stream.reply.message)], [stream.reply])


async def complete(body: bytes, catalog: Catalog, emit: Emit) -> str | None:
    request = CompletionRequest.from_body(body)
    served = catalog.generator(request.model)
    writer = _ResponseWriter(request, emit, "cmpl", "text_completion", "text_completion")
    settings: Json = request.sampling() | {"raw": True, "max_tokens": request.max_tokens, "logprobs": request.logprobs}
    with api_errors("prompt"):
        streams = [served.model.stream(prompt, **settings) for prompt in request.prompt]

    # No more are queued than a step holds, so that a later request gets the first place that comes free.
    places = asyncio.Semaphore(MAX_SEQUENCES)

    async def answer(index: int, stream: Stream) -> tuple[Json, Reply]:
        logprobs = CompletionLogprobs(served, stream, request.prompt[index])
        async with places, stream:
            async for text in stream:
                if request.stream:
                    writer.chunk(_choice(index, None, logprobs.take(), text=text))
        reply = stream.reply
        assert reply is not None
        choice = _choice(index, reply.finish_reason, logprobs.take(), text="" if request.stream else reply.text)
        writer.chunk(choice)
        return choice, reply

    tasks = [asyncio.ensure_future(answer(index, stream)) for index, stream in enumerate(streams)]
    try:
        answers = await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return writer.finish([choice for choice, _ in answers], [reply for _, reply in answers])


class _ResponseWriter:
    """Writes an answer in chunks or whole, as the client asked, and ignores what it is given of the other form."""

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


def _choice(index: int, finish_reason: str | None, logprobs: Json | None, **content: object) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _usage(replies: Sequence[Reply]) -> Json:
    prompt = sum(reply.usage.prompt_tokens for reply in replies)
    completion = sum(reply.usage.completion_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(reply.usage.cached_tokens for reply in replies)},
    }
