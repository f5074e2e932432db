"""Threads that keep blocking work off the event loop."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from pyweb.errors import DeviceError
from pyweb.results import Progress

T = TypeVar("T")

_CLEANUP_SECONDS = 2.0
"""How long cancelled work gets to remove its unfinished files."""


class Worker:
    """A queue like a GPU's: `post` does not wait, and once a job has failed, every later `ask` raises its error."""

    def __init__(self, name: str) -> None:
        self.stopped = False
        self._thread = ThreadPoolExecutor(1, name)
        self._process = os.getpid()
        self._failure: Exception | None = None

    def post(self, job: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                if self._failure is None:
                    job()
            except Exception as error:
                self._failure = error

        self._submit(guarded)

    def ask(self, job: Callable[[], T]) -> Future[T]:
        def checked() -> T:
            if self._failure:
                raise self._failure
            return job()

        return self._submit(checked)

    def stop(self, *, finish: bool) -> None:
        self.stopped = True
        self._thread.shutdown(cancel_futures=not finish)

    def _submit(self, job: Callable[[], T]) -> Future[T]:
        if os.getpid() != self._process:  # A fork copies the queue but not its thread, so the job would never run.
            raise DeviceError("the device was opened before this process was forked; load the model again")
        return self._thread.submit(job)


class _Abandoned(BaseException):
    """Unwinds a thread whose caller was cancelled. It is not an `Exception`, so that no handler stops it."""


async def run_in_thread(work: Callable[[Progress], T], progress: Progress) -> T:
    """Runs `work` off the event loop, but calls `progress` on it. Cancelling stops the work at its next report."""
    loop = asyncio.get_running_loop()
    reports: asyncio.Queue[tuple[str, int, int] | None] = asyncio.Queue()
    outcome: Future[T] = Future()
    abandoned = threading.Event()

    def send(report: tuple[str, int, int] | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(reports.put_nowait, report)

    def relay(stage: str, done: int, total: int, /) -> None:
        if abandoned.is_set():
            raise _Abandoned
        send((stage, done, total))

    def run() -> None:
        try:
            outcome.set_result(work(relay))
        except BaseException as error:
            outcome.set_exception(error)
        send(None)

    # A daemon thread, because the loop's executor would delay Ctrl-C for as long as a stalled download lasts.
    thread = threading.Thread(target=run, name="pyweb-convert", daemon=True)
    thread.start()
    try:
        while report := await reports.get():
            progress(*report)
    except BaseException:
        abandoned.set()
        await asyncio.to_thread(thread.join, _CLEANUP_SECONDS)
        raise
    return outcome.result()
