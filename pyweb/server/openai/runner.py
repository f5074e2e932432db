"""Runs the API's models on a thread of their own, so that templates, tokenizers and masks never block the server."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Self

from pyweb.errors import BadArgument, DeviceError
from pyweb.host.native.loop import LoopThread
from pyweb.loader import load
from pyweb.nn.step import MAX_SEQUENCES
from pyweb.results import Progress, no_progress
from pyweb.server.openai.catalog import Catalog, ServedModel
from pyweb.server.openai.errors import ApiError, is_device_failure
from pyweb.server.openai.metrics import Meter
from pyweb.server.openai.parameters import Json
from pyweb.weights.pack import Pack

MAX_JOBS = 2 * MAX_SEQUENCES
"""The most requests, running or waiting: enough to fill a step, and as many again to take their places."""

Emit = Callable[[Json], None]
Handler = Callable[[bytes, Catalog, Emit], Coroutine[Any, Any, str | None]]
"""Answers a request's body: it emits each event of a stream, or returns the JSON of a whole answer."""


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
        self._stopped = False
        self._loop = LoopThread("pyweb-api")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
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
        loader = partial(
            load,
            pack.folder.location,
            device=device,
            context=context,
            attention=attention,
            kv_cache=kv_cache,
            exact=exact,
            kv_cache_tokens=kv_cache_tokens if pack.generates else None,
        )
        model = self._loop.run(loader(progress=progress))
        self.catalog[pack.name] = ServedModel(pack.name, model, pack.pooling, Meter(model), pack.transcribes, loader)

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
            self.jobs.remove(job)
            events.put_nowait(None)

        async def answer() -> str | None:
            try:
                return await handler(body, self.catalog, emit)
            except DeviceError as error:
                if is_device_failure(error):  # Models may share a GPU, so all of them are checked.
                    self.catalog.suspects.update(self.catalog)
                    await self.catalog.start_recoveries()
                raise

        job = Job(events, asyncio.wrap_future(self._loop.submit(answer())))
        job.outcome.add_done_callback(finish)
        self.jobs.add(job)
        return job

    def check_health(self) -> None:
        if self._stopped:
            raise shutting_down()
        if self.catalog.suspects:
            self._loop.submit(self.catalog.start_recoveries())
            raise ApiError(503, "device_error", "the device failed, and has not recovered yet; try again shortly")

    def stop(self) -> None:
        """Cancels every request, and refuses new ones."""
        self._stopped = True
        for job in self.jobs:
            job.outcome.cancel()

    async def _close(self) -> None:
        for recovery in self.catalog.recoveries.values():
            recovery.cancel()
        for served in self.catalog.values():
            await served.model.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)


def server_sent(event: Json) -> str:
    """Only the Responses API's events have a type, which is also their name."""
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "the server is shutting down; try again when it is back")
