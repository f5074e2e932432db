"""A thread that does a device's work in order, and leaves the event loop free."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


class Worker:
    """Like a GPU's queue, it takes jobs without waiting, and reports the first failure to whoever next asks."""

    def __init__(self, name: str) -> None:
        self.stopped = False
        self._thread = ThreadPoolExecutor(1, name)
        self._failure: Exception | None = None

    def post(self, job: Callable[[], object]) -> None:
        def guarded() -> None:
            try:
                if self._failure is None:
                    job()
            except Exception as error:
                self._failure = error

        self._thread.submit(guarded)

    def ask(self, job: Callable[[], T]) -> Future[T]:
        def checked() -> T:
            if self._failure:
                raise self._failure
            return job()

        return self._thread.submit(checked)

    def stop(self, *, finish: bool) -> None:
        self.stopped = True
        self._thread.shutdown(cancel_futures=not finish)
