"""The `cpu` device: buffers are arrays of bytes, and a dispatch's pipeline is a Python function."""

import asyncio
import os
from collections.abc import Awaitable, Sequence
from pathlib import Path

import numpy as np

from pyweb.errors import DeviceError
from pyweb.host.native.worker import Worker
from pyweb.host.protocols import Blob, Buffer, Capabilities, Dispatch, Pipeline, Program

_OUT_OF_MEMORY = "the machine is out of memory; use a smaller model or context"


class CpuDevice:
    def __init__(self) -> None:
        self.capabilities = Capabilities("NumPy", "cpu", binding_bytes=1 << 62, memory_bytes=_available_memory())
        self._worker = Worker("pyweb-cpu")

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


def _available_memory() -> int | None:
    """Free bytes on Linux, within a container's limit. Elsewhere, all physical memory if the system reports it."""
    try:
        fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    except OSError:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None
    available = int(fields["MemAvailable"].split()[0]) * 1024
    limit = Path("/sys/fs/cgroup/memory.max")
    cap = limit.read_text().strip() if limit.exists() else "max"
    return min(available, int(cap)) if cap.isdigit() else available
