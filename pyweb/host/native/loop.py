"""An event loop on a private thread. `pyweb.sync` and the OpenAI API each run their models on one."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from pyweb.errors import Error

T = TypeVar("T")


class Caller:
    """The thread that waits in `LoopThread.run`, to which the work can send the user's own code.

    Such code may block, call a model, or be tied to its thread. If it raises, `run` cancels the work and raises too.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], object] | None] = SimpleQueue()

    def post(self, call: Callable[[], object]) -> None:
        self._calls.put(call)

    async def ask(self, call: Callable[[], T]) -> T:
        answer: Future[T] = Future()
        answer.set_running_or_notify_cancel()  # From now on, cancelling the work cannot make `set_result` fail.
        self.post(lambda: answer.set_result(call()))
        return await asyncio.wrap_future(answer)

    def serve_until(self, work: Future[Any]) -> None:
        work.add_done_callback(lambda _: self._calls.put(None))
        while call := self._next_call():
            call()

    def _next_call(self) -> Callable[[], object] | None:
        while True:
            with suppress(Empty):  # Windows hears Ctrl-C only between waits.
                return self._calls.get(timeout=0.1)


class LoopThread:
    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T], caller: Caller | None = None) -> T:
        """Blocks the calling thread until `work` is done."""
        if threading.current_thread() is self._thread:
            work.close()
            raise Error(
                "a model was called from pyweb's own thread, as by load's progress callback, "
                "and would wait for itself; call it before or after"
            )
        future = self.submit(work)
        try:
            (caller or Caller()).serve_until(future)
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the work must not go on in the background.

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
