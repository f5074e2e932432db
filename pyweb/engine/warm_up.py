"""Compiles the programs that requests will probably need, while the model is idle, so that no answer stalls for one."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress

from pyweb import host
from pyweb.engine.programs import Recorded
from pyweb.errors import Error

_IDLE_SECONDS = 0.2
"""A script sends its next request sooner than this, and a person later, so only a person's pauses are used."""


class WarmUp:
    """Compiles a few shaders at a time, and begins none while the model is in use.

    `first` runs before any program is recorded, and again if its event loop ended before it did.
    """

    def __init__(
        self, first: Callable[[], Awaitable[None]], programs: Iterator[Recorded], idle_seconds: Callable[[], float]
    ) -> None:
        self._first: Callable[[], Awaitable[None]] | None = first
        self._idle_seconds = idle_seconds
        self._jobs, self._exhausted = self._small_jobs(programs), False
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
        """Waits for the shaders that are being compiled, since their threads must not be left with a closed device."""
        self.finished = True
        if self._task and self._loop is asyncio.get_running_loop():
            await asyncio.wait([self._task])

    def _resume_later(self) -> None:
        # A timer, unlike a sleeping task, may be dropped with its event loop.
        def resume() -> None:
            self._task = None if self.finished else self._loop.create_task(self._run())

        self._loop.call_later(_IDLE_SECONDS, resume)

    async def _run(self) -> None:
        if self._first and self._may_go_on():
            await self._attempt(self._first())
            self._first = None
        if not self._first:
            await asyncio.gather(*(self._take_jobs() for _ in range(host.background_compilers())))
        self.finished |= self._exhausted
        if not self.finished:
            self._resume_later()

    def _may_go_on(self) -> bool:
        return not self.finished and self._idle_seconds() >= _IDLE_SECONDS

    async def _take_jobs(self) -> None:
        while self._may_go_on() and (job := next(self._jobs, None)):
            await self._attempt(job)

    async def _attempt(self, job: Awaitable[None]) -> None:
        try:
            await job
        except Error:  # The request that needs a faulty program will report it.
            self.finished = True

    def _small_jobs(self, programs: Iterator[Recorded]) -> Iterator[Awaitable[None]]:
        begun: set[str] = set()
        with suppress(Error):
            for recorded in programs:
                yield asyncio.sleep(0)  # Recording it held up the event loop.
                workspace, launches = recorded.workspace, recorded.graph.launches
                while shaders := [each for each in workspace.uncompiled(launches) if each.source not in begun]:
                    begun.add(shaders[0].source)
                    yield workspace.compile(shaders[0])
        self._exhausted = True
