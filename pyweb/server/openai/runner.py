"""The thread that the models live on. Templates, tokenizers and masks block its event loop, and not the server's.

The models that the API offers.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeVar

from pyweb.errors import BadArgument
from pyweb.loader import load
from pyweb.model import Model
from pyweb.results import Progress, no_progress
from pyweb.server.openai.errors import ApiError, invalid
from pyweb.server.openai.protocol import Json
from pyweb.weights.pack import Pack
from pyweb.weights.pooling import Pooling


@dataclass(frozen=True)
class ServedModel:
    name: str
    model: Model
    pooling: Pooling | None
    created: int = field(default_factory=lambda: int(time.time()))
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held for a whole request, which may take several of the model's own turns. It is granted in order."""

    def listing(self) -> Json:
        return {"id": self.name, "object": "model", "created": self.created, "owned_by": "pyweb"}


class Catalog(dict[str, ServedModel]):
    def find(self, name: object) -> ServedModel:
        if not isinstance(name, str):
            raise invalid("model", f"must be a string: one of {', '.join(self)}")
        if name not in self:
            message = f"There is no model {name!r:.100} here; use one of {', '.join(self)}."
            raise ApiError(404, "model_not_found", message, "model")
        return self[name]

    def generator(self, name: object) -> ServedModel:
        if (offer := self.find(name)).pooling:
            raise invalid("model", f"{name} only embeds; send it to /v1/embeddings")
        return offer


T = TypeVar("T")

Emit = Callable[[str], None]
Work = Callable[[Emit], Coroutine[Any, Any, str | None]]
"""Emits the JSON of each event of a streamed answer, or returns that of a whole one."""

PLACES = 64
"""For requests that are running or waiting."""
RETRY_SECONDS = 2


def shutting_down() -> ApiError:
    return ApiError(503, "shutting_down", "The server is shutting down; try again when it is back.")


class Job(NamedTuple):
    events: asyncio.Queue[str | None]
    """None comes last. There is no bound, so the work never waits for a slow reader."""
    outcome: asyncio.Future[str | None]
    """Cancelling it stops the work."""


class Runner:
    def __init__(self) -> None:
        self.catalog = Catalog()
        self.jobs: set[Job] = set()
        self._stopped = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="pyweb-api", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._wait(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def load(
        self, pack: Pack, device: str, context: int | None, attention: str, progress: Progress = no_progress
    ) -> None:
        if pack.name in self.catalog:
            raise BadArgument(f"Two models are named {pack.name}, and clients choose by name; serve one of them.")
        loading = load(pack.folder.location, device=device, context=context, attention=attention, progress=progress)
        self.catalog[pack.name] = ServedModel(pack.name, self._wait(loading), pack.pooling)

    def start(self, work: Work) -> Job:
        """Call it, and `stop`, on the server's loop."""
        if self._stopped:
            raise shutting_down()
        if len(self.jobs) >= PLACES:
            message = f"The queue is full, with {PLACES} requests; try again shortly."
            raise ApiError(429, "queue_full", message, headers={"Retry-After": str(RETRY_SECONDS)})
        server_loop, events = asyncio.get_running_loop(), asyncio.Queue[str | None]()

        def emit(event: str) -> None:
            with suppress(RuntimeError):  # The server's loop has closed.
                server_loop.call_soon_threadsafe(events.put_nowait, event)

        def finish(_: object) -> None:
            self.jobs.remove(job)
            events.put_nowait(None)

        job = Job(events, asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work(emit), self._loop)))
        job.outcome.add_done_callback(finish)
        self.jobs.add(job)
        return job

    def stop(self) -> None:
        """Ends every request, and takes no more."""
        self._stopped = True
        for job in self.jobs:
            job.outcome.cancel()

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the work must not go on unseen.

    async def _close(self) -> None:
        for offer in self.catalog.values():
            await offer.model.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)
