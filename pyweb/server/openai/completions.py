"""/v1/chat/completions, and /v1/completions, which continues texts with no chat template."""

import asyncio
import itertools
import json
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from typing import Any

from pyweb.errors import about
from pyweb.nn.step import MAX_SEQUENCES
from pyweb.results import Event, Reply, openai_call
from pyweb.server.openai.catalog import Catalog
from pyweb.server.openai.errors import api_errors
from pyweb.server.openai.grammars import compiled
from pyweb.server.openai.logprobs import ChatLogprobs, CompletionLogprobs
from pyweb.server.openai.parameters import Json
from pyweb.server.openai.protocol import ChatCompletionRequest, CompletionRequest, GenerationRequest
from pyweb.server.openai.runner import Emit
from pyweb.stream import Stream

_Answer = tuple[Json, Reply]
"""One of an answer's `choices`, and the reply that it was written from."""


async def chat(body: bytes, catalog: Catalog, emit: Emit) -> str | None:
    request = ChatCompletionRequest.from_body(body)
    served = await catalog.generator(request.model)
    writer = _ResponseWriter(request, emit, "chatcmpl", "chat.completion", "chat.completion.chunk")
    # The chunks with the role wait for the first token, so that a failed prefill can still set the HTTP status.
    # They then go all at once, since OpenAI's client fails unless the choices begin in order.
    unopened = iter(range(request.n))

    async def answer(index: int, stream: Stream) -> _Answer:
        logprobs, calls = ChatLogprobs(served, stream), itertools.count()

        def send(delta: Json, finish_reason: str | None = None) -> None:
            if not request.stream:
                return
            for each in unopened:
                writer.chunk(_choice(each, None, None, delta={"role": "assistant", "content": ""}))
            writer.chunk(_choice(index, finish_reason, logprobs.take(), delta=delta))

        def on_event(event: Event) -> None:
            if event.tool_call:
                send({"tool_calls": [{"index": next(calls), **openai_call(event.tool_call)}]})
            else:
                send({"reasoning_content" if event.kind == "reasoning" else "content": event.text})

        reply = await served.read(stream, on_event, request.parallel_tool_calls)
        send({}, reply.finish_reason)
        return _choice(index, reply.finish_reason, logprobs.take(), message=reply.message), reply

    with api_errors("messages"):
        async with compiled(served.model, settings := request.settings()):
            streams = (served.model.stream(request.messages, **each) for each in _seeded(settings, request.n))
            return writer.finish(await _answer_all(streams, answer), request.n)


async def complete(body: bytes, catalog: Catalog, emit: Emit) -> str | None:
    request = CompletionRequest.from_body(body)
    served = await catalog.generator(request.model)
    writer = _ResponseWriter(request, emit, "cmpl", "text_completion", "text_completion")
    settings = request.settings()
    scoring = asyncio.Lock()  # A prompt's logits are large, so only one prompt has them at a time.
    with api_errors("prompt"), about("prompt"):
        texts = [each if isinstance(each, str) else served.model.tokenizer.decode(each) for each in request.prompt]

    def streams() -> Iterator[Stream]:
        model = served.model
        for given, text in zip(request.prompt, texts, strict=True):
            for each in _seeded(settings, request.n):
                yield model.stream(text, **each) if isinstance(given, str) else model._stream(text, given, each)

    async def answer(index: int, stream: Stream) -> _Answer:
        prompt = texts[index // request.n]
        logprobs = CompletionLogprobs(served, stream, prompt)
        if request.echo and request.logprobs is not None:
            async with scoring:
                await logprobs.score_prompt(request.logprobs)
        echo = prompt if request.echo else ""

        def send(text: str, finish_reason: str | None = None) -> None:
            nonlocal echo
            if request.stream:
                writer.chunk(_choice(index, finish_reason, logprobs.take(), text=echo + text))
                echo = ""

        if not request.max_tokens:
            stream.cancel()
        reply = await served.read(stream, lambda event: send(event.text))
        finish_reason = reply.finish_reason if request.max_tokens else "length"
        send("", finish_reason)
        return _choice(index, finish_reason, logprobs.take(), text=echo + reply.text), reply

    with api_errors("prompt", schema="structured_outputs"):
        async with compiled(served.model, settings):
            return writer.finish(await _answer_all(streams(), answer), request.n)


def _seeded(settings: Json, n: int) -> list[Any]:
    """The settings for each of `n` answers to one prompt, which would all be the same if they shared a seed."""
    seed = settings["seed"]
    return [settings | {"seed": None if seed is None else seed + index} for index in range(n)]


async def _answer_all(streams: Iterable[Stream], answer: Callable[[int, Stream], Awaitable[_Answer]]) -> list[_Answer]:
    """Makes every stream, which checks its prompt, and then runs them together."""
    checked = []
    for stream in streams:
        checked.append(stream)
        await asyncio.sleep(0)  # Other clients' replies go on between one prompt's template and the next.
    # At most a step's worth of streams run at once, so that another client's request gets the next free seat.
    places = asyncio.Semaphore(MAX_SEQUENCES)

    async def in_place(index: int, stream: Stream) -> _Answer:
        async with places:
            return await answer(index, stream)

    tasks = [asyncio.ensure_future(in_place(index, stream)) for index, stream in enumerate(checked)]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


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
            self._emit(self._head | {"choices": [choice]} | usage)

    def finish(self, answers: Sequence[_Answer], n: int) -> str | None:
        usage = _usage([reply for _, reply in answers], n)
        if not self._stream:
            return json.dumps(self._head | {"choices": [choice for choice, _ in answers], "usage": usage})
        if self._include_usage:
            self._emit(self._head | {"choices": [], "usage": usage})
        return None


def _choice(index: int, finish_reason: str | None, logprobs: Json | None, **content: object) -> Json:
    return {"index": index, **content, "logprobs": logprobs, "finish_reason": finish_reason}


def _usage(replies: Sequence[Reply], n: int) -> Json:
    """A prompt counts once, though it has `n` replies."""
    prompt = sum(reply.usage.prompt_tokens for reply in replies[::n])
    completion = sum(reply.usage.completion_tokens for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(reply.usage.cached_tokens for reply in replies[::n])},
    }
