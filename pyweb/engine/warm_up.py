"""Compiles the programs that requests will probably need, while the model is idle, so that no answer stalls for one."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

from pyweb import host
from pyweb.engine.programs import Recorded
from pyweb.errors import Error
from pyweb.nn.graph import Workspace
from pyweb.nn.wgsl import Shader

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
        self._programs = programs
        self._queue: deque[tuple[Workspace, Shader]] = deque()
        self._compiling: set[str] = set()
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
            with self._ending_on_failure():
                await self._first()
            self._first = None
        if not self._first:
            await asyncio.wait([asyncio.create_task(self._work()) for _ in range(host.background_compilers())])
        if not self.finished:
            self._resume_later()

    async def _work(self) -> None:
        with self._ending_on_failure():
            while self._may_go_on():
                if self._queue:
                    await self._compile(*self._queue.popleft())
                elif recorded := next(self._programs, None):
                    self._enqueue(recorded)
                    await asyncio.sleep(0)  # Recording it held up the event loop.
                else:
                    self.finished |= not self._compiling
                    return

    def _enqueue(self, recorded: Recorded) -> None:
        shaders = recorded.workspace.uncompiled(recorded.graph.launches)
        self._queue += [(recorded.workspace, shader) for shader in shaders if shader.source not in self._compiling]

    async def _compile(self, workspace: Workspace, shader: Shader) -> None:
        self._compiling.add(shader.source)
        try:
            await workspace.compile(shader)
        except asyncio.CancelledError:  # The event loop has ended, and the next one tries again.
            self._queue.appendleft((workspace, shader))
            raise
        finally:
            self._compiling.remove(shader.source)

    def _may_go_on(self) -> bool:
        return not self.finished and self._idle_seconds() >= _IDLE_SECONDS

    @contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.finished = True
            if not isinstance(error, Error):  # The request that needs a faulty program will report an `Error`.
                raise
