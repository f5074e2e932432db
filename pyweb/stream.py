"""`Stream`: a reply as it is generated."""

import asyncio
import json
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import NamedTuple, Self

from pyweb.engine.engine import Engine
from pyweb.engine.request import Request
from pyweb.results import Event, FinishReason, Reply, Usage

_PATIENCE = 0.25
"""Seconds that text may go unread before its stream releases the engine."""


class _Piece(NamedTuple):
    event: Event
    tokens_so_far: int
    made_at: float


class Stream:
    """A reply as it is generated, which `Model.stream` returns. Iterate over it for the pieces of its text.

    Leaving `async with` cancels it. A stream that is not read pauses, so that it holds up no other request, and reading
    it again continues the same answer.
    """

    def __init__(self, engine: Engine, request: Request) -> None:
        self._engine, self._request = engine, request
        self._tokens: list[int] = []
        self._unread: deque[_Piece] = deque()
        self._read: list[_Piece] = []
        self._finish_reason: FinishReason | None = None
        self._failure: Exception | None = None
        self._producer: asyncio.Task[None] | None = None
        self._news = asyncio.Event()
        self._cached_tokens, self._prefill_seconds, self._decode_seconds = 0, 0.0, 0.0

    @property
    def reply(self) -> Reply | None:
        """The whole reply, or None until the stream has been read to its end or cancelled."""
        if self._finish_reason is None or self._unread:
            return None
        counts = len(self._request.prompt), self._cached_tokens, len(self._tokens)
        usage = Usage(*counts, self._prefill_seconds, self._decode_seconds)
        text, reasoning = (
            "".join(each.event.text for each in self._read if each.event.kind == kind) for kind in ("text", "reasoning")
        )
        calls = [each.event.tool_call for each in self._read if each.event.tool_call]
        parsed = json.loads(text) if self._request.has_schema and self._finish_reason == "stop" else None
        return Reply(text, list(self._tokens), self._finish_reason, usage, reasoning, calls, parsed)

    @property
    def completion_tokens(self) -> int:
        """The number of tokens generated so far, read or not."""
        return len(self._tokens)

    def cancel(self) -> None:
        """Ends the stream now. `reply` then holds what has been read, with the finish reason "cancelled"."""
        if self.reply is None:
            self._finish_reason, self._failure = "cancelled", None
            self._unread.clear()
            del self._tokens[self._read[-1].tokens_so_far if self._read else 0 :]
            if self._producer:
                self._producer.cancel()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while event := await self._next_event():
            if event.kind == "text":
                return event.text
        raise StopAsyncIteration

    async def events(self) -> AsyncIterator[Event]:
        """Iterates over all of the reply as it comes: its reasoning, its text and its tool calls."""
        while event := await self._next_event():
            yield event

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.cancel()
        if self._producer and not self._producer.done():
            await asyncio.wait([self._producer])

    async def _next_event(self) -> Event | None:
        while not self._unread:
            if self._failure:
                raise self._failure
            if self._producer is None or self._producer.done():
                if self._finish_reason:
                    return None
                self._news = asyncio.Event()  # the previous event may belong to an event loop that has ended
                self._producer = asyncio.ensure_future(self._produce())
                self._producer.add_done_callback(lambda _: self._news.set())
            self._news.clear()
            await self._news.wait()
        self._read.append(self._unread.popleft())
        return self._read[-1].event

    async def _produce(self) -> None:
        try:
            async with self._engine.lock.take():
                await self._generate()
        except Exception as error:
            self._failure = error

    async def _generate(self) -> None:
        request, engine = self._request, self._engine
        prompt, outputs = request.prompt + self._tokens, range(len(self._tokens), request.max_tokens)
        if not self._tokens:
            self._cached_tokens = engine.prefix.reusable(prompt)
        clock = time.perf_counter()
        tokens = engine.generate(prompt, request.sampling, outputs, request.boundaries, request.matcher)
        async with aclosing(tokens):
            async for token in tokens:
                elapsed, clock = time.perf_counter() - clock, time.perf_counter()
                if self._tokens:
                    self._decode_seconds += elapsed
                else:
                    self._prefill_seconds = elapsed
                self._take(token)
                if self._finish_reason or (self._unread and clock - self._unread[0].made_at > _PATIENCE):
                    return
                engine.lock.check_open()

    def _take(self, token: int) -> None:
        request, output_parser, events = self._request, self._request.output_parser, []
        if token not in request.end_tokens:
            self._tokens.append(token)
            events += output_parser.push(token)
        ended = token in request.end_tokens or (request.matcher is not None and request.matcher.finished)
        if ended or output_parser.stopped or len(self._tokens) == request.max_tokens:
            events += output_parser.flush(cut_off=not ended)
            if ended or output_parser.stopped:
                self._finish_reason = "tool_calls" if output_parser.called else "stop"
            else:
                self._finish_reason = "length"
        if events:
            self._unread += (_Piece(event, len(self._tokens), time.perf_counter()) for event in events)
            self._news.set()
