"""Compiles the programs that requests will probably need, while the model is idle, so that no answer stalls for one."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from pyweb.engine.programs import Recorded
from pyweb.errors import Error

_IDLE_SECONDS = 0.2
"""A script sends its next request sooner than this, and a person later, so only a person's pauses are used."""


class WarmUp:
    """Compiles one shader at a time, because in Firefox a request's steps wait for every compilation that has begun.

    `first` runs before any program is recorded, and again if its event loop ended before it did.
    """

    def __init__(
        self, first: Callable[[], Awaitable[None]], programs: Iterator[Recorded], idle_seconds: Callable[[], float]
    ) -> None:
        self._first: Callable[[], Awaitable[None]] | None = first
        self._idle_seconds = idle_seconds
        self._work = self._small_jobs(programs)
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[None] | None = None
        self.finished = False
        self._resume_later()

    def follow(self) -> None:
        """Goes on in the running event loop if its own has closed, as after `asyncio.run(pyweb.load(...))`."""
        if self._loop.is_closed() and not self.finished:
            self._loop, self._task = asyncio.get_running_loop(), None
            self._resume_later()

    async def stop(self) -> None:
        """Waits for the shader that is being compiled, since its thread must not be left with a closed device."""
        self.finished = True
        if self._task and self._loop is asyncio.get_running_loop():
            await asyncio.wait([self._task])

    def _resume_later(self) -> None:
        # A timer, unlike a sleeping task, may be dropped with its event loop.
        def resume() -> None:
            self._task = None if self.finished else self._loop.create_task(self._run())

        self._loop.call_later(_IDLE_SECONDS, resume)

    async def _run(self) -> None:
        with suppress(Error):  # The request that needs a faulty program will report it.
            while not self.finished:
                if self._idle_seconds() < _IDLE_SECONDS:
                    self._resume_later()
                    return
                if self._first:
                    await self._first()
                    self._first = None
                elif job := next(self._work, None):
                    await job
                else:
                    break
        self.finished = True

    @staticmethod
    def _small_jobs(programs: Iterator[Recorded]) -> Iterator[Awaitable[None]]:
        for recorded in programs:
            yield asyncio.sleep(0)  # Recording it held up the event loop.
            while shaders := recorded.workspace.uncompiled(recorded.graph.launches):
                yield recorded.workspace.compile(shaders[0])
