"""Runs the API's models on a thread of their own, so that templates, tokenizers and masks never block the server."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

from pyweb.errors import BadArgument, Error, InvalidReply, Unsupported
from pyweb.host.native.loop import LoopThread
from pyweb.loader import load
from pyweb.model import Model
from pyweb.nn.step import MAX_SEQUENCES
from pyweb.results import Event, Progress, Reply, no_progress
from pyweb.server.openai.errors import ApiError, invalid, is_device_failure
from pyweb.server.openai.metrics import Meter
from pyweb.server.openai.parameters import Json
from pyweb.stream import Stream
from pyweb.text.tokenizer import token_bytes
from pyweb.weights.pack import Pack
from pyweb.weights.pooling import Pooling

_LOG = logging.getLogger("pyweb")
MAX_JOBS = 2 * MAX_SEQUENCES
"""The most requests, running or waiting: enough to fill a step, and as many again to take their places."""

Emit = Callable[[Json], None]
Handler = Callable[[bytes, "Catalog", Emit], Coroutine[Any, Any, str | None]]
"""Answers a request's body: it emits each event of a stream, or returns the JSON of a whole answer."""


@dataclass(frozen=True)
class ServedModel:
    name: str
    model: Model
    pooling: Pooling | None
    meter: Meter
    transcribes: bool = False
    created: int = field(default_factory=lambda: int(time.time()))

    @cached_property
    def token_bytes(self) -> list[bytes] | None:
        """Each token's bytes, by id, or None if the tokenizer's decoder does not give a token bytes of its own."""
        try:
            return token_bytes(self.model.tokenizer)
        except Unsupported:
            return None

    async def read(self, stream: Stream, on_event: Callable[[Event], None], parallel_calls: bool = True) -> Reply:
        """Reads a stream to its end, or without `parallel_calls` to its first call, and counts its tokens."""
        counted = 0
        try:
            async with stream:
                async for event in stream.events():
                    self.meter.add_generated(stream.completion_tokens - counted)
                    counted = stream.completion_tokens
                    on_event(event)
                    if event.tool_call and not parallel_calls:
                        stream.cancel()
        finally:
            reply = stream.reply
            assert reply is not None
            self.meter.add_generated(max(reply.usage.completion_tokens - counted, 0))
            self.meter.prompt_tokens += reply.usage.prompt_tokens
            self.meter.cached_tokens += reply.usage.cached_tokens
        if reply.tool_calls and not parallel_calls:
            reply = replace(reply, finish_reason="tool_calls")
            if fault := stream._request.fault(reply):  # A cancelled stream does not check its reply.
                raise InvalidReply(f"{fault}; ask again", reply)
        return reply

    async def is_lost(self) -> bool:
        """Whether its device is lost, or it was closed for a reload that then failed."""
        if not self.model.closed:
            with suppress(Error):
                await self.model._engine.workspace.synchronize()
                return False
        return True

    def listing(self) -> dict[str, object]:
        return {"id": self.name, "object": "model", "created": self.created, "owned_by": "pyweb"}


class Catalog(dict[str, ServedModel]):
    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}
        """Other names for the models, such as the paths that they were loaded from."""

    def find(self, name: str) -> ServedModel:
        name = name if name in self else self.aliases.get(name, name)
        if name not in self:
            message = f"there is no model {name!r:.100} here; use one of {', '.join(self)}"
            raise ApiError(404, "model_not_found", message, "model")
        return self[name]

    def generator(self, name: str) -> ServedModel:
        if pooling := (served := self.find(name)).pooling:
            task, route = ("reranks", "rerank") if pooling.reranker else ("embeds", "embeddings")
            raise invalid("model", f"{name} only {task}; send it to /v1/{route}")
        if served.transcribes:
            raise invalid("model", f"{name} only transcribes; send it to /v1/audio/transcriptions")
        return served


class Job(NamedTuple):
    """A request under way, as the server's loop sees it."""

    events: asyncio.Queue[str | None]
    """Server-sent events, then None. The queue has no bound, so the model never waits for a slow client."""
    outcome: asyncio.Future[str | None]
    """The handler's result. Cancelling this future stops the handler."""


class Runner:
    def __init__(self) -> None:
        self.catalog = Catalog()
        self.jobs: set[Job] = set()
        self._stopped = self._device_failed = False
        self._loop = LoopThread("pyweb-api")
        self._loaders: dict[str, Callable[..., Coroutine[Any, Any, Model]]] = {}
        self._recovery: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._recovery:
            self._recovery.cancel()
        self._loop.run(self._close())
        self._loop.close()

    def load(
        self,
        pack: Pack,
        device: str,
        context: int | None,
        attention: str,
        kv_cache: str = "f16",
        progress: Progress = no_progress,
        kv_cache_tokens: int | None = None,
        exact: bool = False,
    ) -> None:
        if pack.name in self.catalog:
            raise BadArgument(f"two models are named {pack.name}, and clients choose by name; serve one of them")
        self._loaders[pack.name] = partial(
            load,
            pack.folder.location,
            device=device,
            context=context,
            attention=attention,
            kv_cache=kv_cache,
            exact=exact,
            kv_cache_tokens=kv_cache_tokens if pack.generates else None,
        )
        model = self._loop.run(self._loaders[pack.name](progress=progress))
        self.catalog[pack.name] = ServedModel(pack.name, model, pack.pooling, Meter(model), pack.transcribes)

    def submit(self, handler: Handler, body: bytes, emit: Emit) -> Future[str | None]:
        """Runs a request on the models' thread, with no limit on how many. Any thread may call this."""
        return self._loop.submit(handler(body, self.catalog, emit))

    def start(self, handler: Handler, body: bytes) -> Job:
        """Queues a request. Like `stop`, this must be called on the server's event loop."""
        if self._stopped:
            raise shutting_down()
        if len(self.jobs) >= MAX_JOBS:
            message = f"the queue is full, with {MAX_JOBS} requests; try again shortly"
            raise ApiError(429, "queue_full", message, headers={"Retry-After": "2"})
        server_loop, events = asyncio.get_running_loop(), asyncio.Queue[str | None]()

        def emit(event: Json) -> None:
            with suppress(RuntimeError):  # The server's loop has closed.
                server_loop.call_soon_threadsafe(events.put_nowait, server_sent(event))

        def finish(outcome: asyncio.Future[str | None]) -> None:
            if not outcome.cancelled() and is_device_failure(outcome.exception()):
                self._device_failed = True
                self._recover()
            self.jobs.remove(job)
            events.put_nowait(None)

        async def answer(recovery: Future[None] | None) -> str | None:
            if recovery:
                await asyncio.shield(asyncio.wrap_future(recovery))
            return await handler(body, self.catalog, emit)

        job = Job(events, asyncio.wrap_future(self._loop.submit(answer(self._recover()))))
        job.outcome.add_done_callback(finish)
        self.jobs.add(job)
        return job

    def check_health(self) -> None:
        if self._stopped:
            raise shutting_down()
        if self._recover():
            raise ApiError(503, "device_error", "the device failed, and has not recovered yet; try again shortly")

    def stop(self) -> None:
        """Cancels every request, and refuses new ones."""
        self._stopped = True
        for job in self.jobs:
            job.outcome.cancel()

    def _recover(self) -> Future[None] | None:
        """After a failure of the device, starts `_reload_lost_models` unless it is running, and returns that work."""
        if self._device_failed and (self._recovery is None or self._recovery.done()):
            self._recovery = self._loop.submit(self._reload_lost_models())
        return self._recovery if self._device_failed else None

    async def _reload_lost_models(self) -> None:
        for name, served in self.catalog.items():
            if await served.is_lost():
                _LOG.warning("The device of %s was lost, so the model is loaded again.", name)
                await served.model.close()
                self.catalog[name] = replace(served, model=await self._loaders[name]())
                served.meter.watch(self.catalog[name].model)
        self._device_failed = False

    async def _close(self) -> None:
        for served in self.catalog.values():
            await served.model.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def server_sent(event: Json) -> str:
    """Only the Responses API's events have a type, which is also their name."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "the server is shutting down; try again when it is back")
