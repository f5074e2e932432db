"""Requests on one model take turns, in the order in which they asked."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pyweb.errors import Error


class EngineLock:
    def __init__(self) -> None:
        self.closed = False
        self._loop: asyncio.AbstractEventLoop | None = None
        self._lock = asyncio.Lock()

    def check_open(self) -> None:
        if self.closed:
            raise Error("the model is closed; load it again")

    @asynccontextmanager
    async def take(self, even_if_closed: bool = False) -> AsyncIterator[None]:
        # A lock belongs to one event loop, but a model may outlive several calls of asyncio.run.
        if (loop := asyncio.get_running_loop()) is not self._loop:
            if self._lock.locked():
                raise Error("the model is busy in another event loop; share it between threads through pyweb.sync")
            self._loop, self._lock = loop, asyncio.Lock()
        async with self._lock:
            if not even_if_closed:
                self.check_open()
            yield
