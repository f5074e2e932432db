"""The models that the API serves, by name. One whose device is lost is loaded again."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property

from pyweb.errors import Error, InvalidReply, Unsupported
from pyweb.model import Model
from pyweb.results import Event, Reply
from pyweb.server.openai.errors import ApiError, invalid
from pyweb.server.openai.metrics import Meter
from pyweb.server.openai.protocol import ModelsQuery
from pyweb.stream import Stream
from pyweb.text.tokenizer import token_bytes
from pyweb.weights.pooling import Pooling

_LOG = logging.getLogger("pyweb")


@dataclass(frozen=True)
class ServedModel:
    name: str
    model: Model
    pooling: Pooling | None
    meter: Meter
    transcribes: bool
    load_again: Callable[[], Awaitable[Model]]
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
    """Its coroutines run on the models' thread."""

    def __init__(self) -> None:
        self.aliases: dict[str, str] = {}
        """Other names for the models, such as the paths that they were loaded from."""
        self.suspects: set[str] = set()
        """The models that have not been seen to work since a device failed."""
        self.recoveries: dict[str, asyncio.Task[None]] = {}

    def find(self, name: str) -> ServedModel:
        name = name if name in self else self.aliases.get(name, name)
        if name not in self:
            message = f"there is no model {name!r:.100} here; use one of {', '.join(self)}"
            raise ApiError(404, "model_not_found", message, "model")
        return self[name]

    def listing(self, query: ModelsQuery) -> dict[str, object]:
        """One page of the models. With no `order` they come in the order in which they were served."""
        names = list(self)
        if query.order:
            names.sort(key=lambda name: (self[name].created, name), reverse=query.order == "desc")
        if query.after is not None:
            if query.after not in self:
                raise invalid("after", f"names no model here; use one of {', '.join(self)}")
            names = names[names.index(query.after) + 1 :]
        page = names[: query.limit]
        ends = {"first_id": page[0], "last_id": page[-1]} if page else {}
        return {"object": "list", "data": [self[name].listing() for name in page], "has_more": page != names} | ends

    async def ready(self, name: str) -> ServedModel:
        """The model for a request. After a device failure this waits for that model's recovery, and for no other's."""
        if (served := self.find(name)).name in self.suspects:
            await asyncio.shield(self._recovery(served.name))
        return self[served.name]

    async def generator(self, name: str) -> ServedModel:
        if pooling := (served := await self.ready(name)).pooling:
            task, route = ("reranks", "rerank") if pooling.reranker else ("embeds", "embeddings")
            raise invalid("model", f"{name} only {task}; send it to /v1/{route}")
        if served.transcribes:
            raise invalid("model", f"{name} only transcribes; send it to /v1/audio/transcriptions")
        return served

    async def start_recoveries(self) -> None:
        for name in self.suspects:
            self._recovery(name)

    def _recovery(self, name: str) -> asyncio.Task[None]:
        if name not in self.recoveries or self.recoveries[name].done():
            self.recoveries[name] = asyncio.ensure_future(self._reload_if_lost(name))
            # Nobody may be waiting. The next request tries again and reports the error, so asyncio need not log it.
            self.recoveries[name].add_done_callback(lambda task: task.cancelled() or task.exception())
        return self.recoveries[name]

    async def _reload_if_lost(self, name: str) -> None:
        if await (served := self[name]).is_lost():
            _LOG.warning("The device of %s was lost, so the model is loaded again.", name)
            await served.model.close()
            self[name] = replace(served, model=await served.load_again())
            served.meter.watch(self[name].model)
        self.suspects.discard(name)
