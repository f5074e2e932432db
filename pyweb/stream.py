"""`Stream`: a reply as it is generated."""

import asyncio
import functools
import json
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from typing import NamedTuple, Self

from pyweb.engine.engine import Engine
from pyweb.engine.request import Request
from pyweb.errors import InvalidReply
from pyweb.results import Event, FinishReason, Reply, TokenLogprob, Usage, abridged
from pyweb.text.tokenizer import Tokenizer

_PATIENCE = 0.25
"""Seconds that text may go unread before its stream pauses."""


class _Piece(NamedTuple):
    event: Event
    tokens_so_far: int
    made_at: float


class Stream:
    """A reply as it is generated, which `Model.stream` returns. Iterate over it for the pieces of its text.

    Leaving `async with` cancels it. A stream that is not read pauses, so that it wastes no work, and reading
    it again continues the same answer.
    """

    def __init__(self, engine: Engine, request: Request, tokenizer: Tokenizer) -> None:
        self._engine, self._request, self._sequence, self._tokenizer = engine, request, request.sequence, tokenizer
        self._tokens: list[int] = []
        self._unread: deque[_Piece] = deque()
        self._read: list[_Piece] = []
        self._finish_reason: FinishReason | None = None
        self._failure: Exception | None = None
        self._producer: asyncio.Task[None] | None = None
        self._news = asyncio.Event()
        self._prefill_seconds = self._decode_seconds = 0.0
        self._reply: Reply | None = None

    @property
    def reply(self) -> Reply | None:
        """The whole reply, or None until the stream has been read to its end or cancelled."""
        if self._reply is None and self._finish_reason and not self._unread:
            self._reply = self._make_reply(self._finish_reason)
        return self._reply

    @property
    def completion_tokens(self) -> int:
        """The number of tokens generated so far, read or not."""
        return len(self._tokens)

    def cancel(self) -> None:
        """Ends the stream now. `reply` then holds what has been read, with the finish reason "cancelled"."""
        if self.reply is None:
            self._finish_reason, self._failure = "cancelled", None
            self._unread.clear()
            del self._tokens[self._tokens_read :]
            if self._producer:
                self._producer.cancel()

    def __repr__(self) -> str:
        if self._failure:
            state = f"failed with {self._failure!r}"
        elif self._finish_reason and not self._unread:
            state = f"finish_reason={self._finish_reason!r}"
        else:
            state = "unfinished" if self._producer else "not started"
        text = "".join(piece.event.text for piece in self._read if piece.event.kind == "text")
        return f"<Stream read={abridged(text)!r}, {state}>"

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

    @property
    def _tokens_read(self) -> int:
        return self._read[-1].tokens_so_far if self._read else 0

    async def _next_event(self) -> Event | None:
        while not self._unread:
            reply = self.reply  # Making it also checks it, which may set `_failure`.
            if self._failure:
                raise self._failure
            if self._producer is None or self._producer.done():
                if reply:
                    return None
                self._news = asyncio.Event()  # the previous event may belong to an event loop that has ended
                self._producer = asyncio.ensure_future(self._produce())
                self._producer.add_done_callback(lambda _: self._news.set())
            self._news.clear()
            await self._news.wait()
        self._read.append(self._unread.popleft())
        return self._read[-1].event

    async def _produce(self) -> None:
        sequence, clock = self._sequence, time.perf_counter()
        try:
            async with aclosing(self._engine.generate(sequence)) as tokens:
                async for token in tokens:
                    earlier, clock = clock, time.perf_counter()
                    if self._tokens:
                        self._decode_seconds += clock - earlier
                    else:
                        self._prefill_seconds = clock - (sequence.admitted_at or earlier)
                    self._take(token)
                    if self._finish_reason or (self._unread and clock - self._unread[0].made_at > _PATIENCE):
                        return
        except Exception as error:
            self._failure = error

    def _take(self, token: int) -> None:
        sequence, output_parser, events = self._sequence, self._request.output_parser, []
        if token not in sequence.end_tokens:
            self._tokens.append(token)
            events += output_parser.push(token)
        # The matcher has already seen any tokens that this stream has not taken yet.
        completes = (
            sequence.matcher is not None and sequence.matcher.finished and sequence.taken >= len(sequence.tokens)
        )
        ended = token in sequence.end_tokens or completes
        if ended or output_parser.stopped or sequence.prompt_length + len(self._tokens) == sequence.max_length:
            events += output_parser.flush(cut_off=not ended)
            # "stop" promises that an answer fits its schema, which one that a stop string has cut short does not.
            cut_short = output_parser.stopped and self._request.structure and not output_parser.called
            if (ended or output_parser.stopped) and not cut_short:
                self._finish_reason = "tool_calls" if output_parser.called else "stop"
            else:
                self._finish_reason = "length"
        if events:
            self._unread += (_Piece(event, len(self._tokens), time.perf_counter()) for event in events)
            self._news.set()

    def _make_reply(self, finish_reason: FinishReason) -> Reply:
        sequence, events = self._sequence, [piece.event for piece in self._read]
        counts = sequence.prompt_length, sequence.cached_tokens, len(self._tokens)
        seconds = self._prefill_seconds, self._decode_seconds
        usage = Usage(*counts, *seconds, sequence.drafted_tokens, sequence.accepted_tokens)
        text, reasoning = ("".join(each.text for each in events if each.kind == kind) for kind in ("text", "reasoning"))
        calls = [each.tool_call for each in events if each.tool_call]
        reply = Reply(text, list(self._tokens), finish_reason, usage, reasoning, calls, None, self._logprobs())
        if finish_reason != "cancelled" and (fault := self._request.fault(reply)):
            self._failure = InvalidReply(f"{fault}; ask again, and say in the prompt what is needed", reply)
        elif finish_reason == "stop" and self._request.structure and self._request.structure.is_json:
            return replace(reply, parsed=json.loads(text))
        return reply

    def _logprobs(self, start: int = 0) -> list[TokenLogprob] | None:
        """Those of the tokens from `start` on, as far as the stream has been read."""
        if self._sequence.sampling.logprobs is None:
            return None
        ended = self._finish_reason and not self._unread
        read = slice(start, None if ended else self._tokens_read)
        text = functools.cache(lambda token: self._tokenizer.decode([token]))
        return [
            TokenLogprob(token, text(token), own, [TokenLogprob(other, text(other), value) for other, value in top])
            for token, (own, top) in zip(self._tokens[read], self._sequence.logprobs[read], strict=False)
        ]


async def read_to_end(stream: Stream) -> Reply:
    async with stream:
        async for _ in stream:
            pass
    assert stream.reply is not None
    return stream.reply
