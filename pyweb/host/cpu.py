"""The `cpu` device: buffers are arrays of bytes, and a dispatch's pipeline is a Python function."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np

from pyweb.errors import DeviceError
from pyweb.host.protocols import Blob, Buffer, Capabilities, Dispatch, Pipeline, Program

_OUT_OF_MEMORY = "the machine is out of memory; use a smaller model or context"


class Queue(Protocol):
    """Runs jobs in order. Natively it is a `Worker`, on a thread of its own."""

    stopped: bool

    def post(self, job: Callable[[], object]) -> None: ...

    def ask(self, job: Callable[[], bytes]) -> Future[bytes]: ...

    def stop(self, *, finish: bool) -> None: ...


class _AtOnce:
    """Runs each job at once on the caller's thread. It is for small jobs, and for a browser, which has no threads."""

    stopped = False

    def post(self, job: Callable[[], object]) -> None:
        job()

    def ask(self, job: Callable[[], bytes]) -> Future[bytes]:
        result: Future[bytes] = Future()
        result.set_result(job())
        return result

    def stop(self, *, finish: bool) -> None:
        """Does nothing, since no job ever waits."""


class NumpyDevice:
    def __init__(self, queue: Queue | None = None, memory_bytes: int | None = None) -> None:
        self.capabilities = Capabilities("NumPy", "cpu", binding_bytes=1 << 62, memory_bytes=memory_bytes)
        self._worker = queue or _AtOnce()

    def allocate(self, size: int) -> Buffer:
        try:
            return np.zeros(size, np.uint8)
        except MemoryError as error:
            raise DeviceError(_OUT_OF_MEMORY) from error

    def free(self, buffer: Buffer) -> None:
        """Does nothing, since the garbage collector frees arrays."""

    def write(self, buffer: Buffer, offset: int, data: bytes | Blob) -> None:
        source = np.frombuffer(data if isinstance(data, bytes) else data.handle, np.uint8)
        self._worker.post(lambda: np.copyto(buffer[offset : offset + len(source)], source))

    def copy(self, source: Buffer, target: Buffer, size: int) -> None:
        self._worker.post(lambda: np.copyto(target[:size], source[:size]))

    async def compile(self, name: str, source: str, writable: Sequence[bool]) -> Pipeline:
        raise DeviceError(f"the cpu device cannot run the shader {name}; use its NumPy reference")

    def link(self, dispatches: Sequence[Dispatch]) -> Program:
        def run() -> None:
            try:
                with np.errstate(all="ignore"):  # as on a GPU, overflow shows only in the logits
                    for dispatch in dispatches:
                        if not self._worker.stopped:
                            dispatch.pipeline()
            except MemoryError as error:
                raise DeviceError(_OUT_OF_MEMORY) from error

        return run

    def submit(self, programs: Sequence[Program]) -> None:
        for program in programs:
            self._worker.post(program)

    def read(self, buffer: Buffer, size: int, after: Sequence[Program] = ()) -> Awaitable[bytes]:
        self.submit(after)
        return asyncio.wrap_future(self._worker.ask(lambda: bytes(buffer[:size])))

    async def time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        raise DeviceError("the cpu device has no GPU clock; profile on the gpu device")

    def close(self) -> None:
        self._worker.stop(finish=False)
