"""A WebGPU device through `navigator.gpu`: the Python side of static/gpu.js."""

import asyncio
import json
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from pyodide.ffi import JsException, to_js

from pyweb.errors import DeviceError, Unsupported
from pyweb.host.browser.fetch import ArrayBlob
from pyweb.host.browser.scripts import import_script
from pyweb.host.protocols import Blob, Buffer, Capabilities, Device, Dispatch, Pipeline, Program


@contextmanager
def _device_errors() -> Iterator[None]:
    try:
        yield
    except JsException as error:
        raise DeviceError(" ".join(error.message.split())) from None


async def open_browser_device(choice: str, features: bool) -> Device:
    if choice == "cpu":
        raise Unsupported("the cpu device does not fit in a browser's Python heap; use the gpu device")
    script = await import_script("gpu.js")
    with _device_errors():
        return BrowserDevice(await script.openDevice(features))


class BrowserDevice:
    def __init__(self, device: Any) -> None:
        self._device = device
        self.capabilities = Capabilities(**device.capabilities.to_py())

    def allocate(self, size: int) -> Buffer:
        with _device_errors():
            return self._device.allocate(size)

    def free(self, buffer: Buffer) -> None:
        self._device.free(buffer)

    def write(self, buffer: Buffer, offset: int, data: bytes | Blob) -> None:
        source = data if isinstance(data, bytes) else data.handle
        with _device_errors():
            self._device.write(buffer, offset, to_js(source) if isinstance(source, bytes | memoryview) else source)

    def copy(self, source: Buffer, target: Buffer, size: int) -> None:
        self._device.copy(source, target, size)

    async def compile(self, name: str, source: str, writable: Sequence[bool]) -> Pipeline:
        with _device_errors():
            return await self._device.compile(name, source, to_js(list(writable)))

    def link(self, dispatches: Sequence[Dispatch]) -> Program:
        return self._device.link(json.dumps([(each.pipeline, each.buffers, each.grid) for each in dispatches]))

    def submit(self, programs: Sequence[Program]) -> None:
        self._device.submit(*programs)

    def read(self, buffer: Buffer, size: int, after: Sequence[Program] = ()) -> Awaitable[bytes]:
        return asyncio.ensure_future(self._collect(self._device.read(buffer, size, *after)))

    async def take(self, buffer: Buffer, size: int) -> ArrayBlob:
        """Reads a buffer past the Python heap, and frees it."""
        reading = self._device.read(buffer, size)
        self.free(buffer)
        with _device_errors():
            return ArrayBlob(await reading)

    async def time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        with _device_errors():
            return list(await self._device.time(self.link(dispatches)))

    def close(self) -> None:
        self._device.close()

    async def _collect(self, promise: Any) -> bytes:
        with _device_errors():
            data: bytes = (await promise).to_bytes()
        return data
