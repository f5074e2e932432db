"""A WebGPU device through wgpu-py. Only this file uses its private parts, for which its version is pinned."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import wgpu
from wgpu.backends.wgpu_native._api import GPUShaderModule, libf
from wgpu.backends.wgpu_native._ffi import ffi, lib

from pyweb.errors import DeviceError
from pyweb.host.native.worker import Worker
from pyweb.host.protocols import Blob, Buffer, Capabilities, Dispatch, Pipeline, Program

_SMALL_READ = 16 << 10
_SMALL_READS_AT_ONCE = 4
_STAGED_BYTES = 64 << 20


@contextmanager
def device_errors() -> Iterator[None]:
    try:
        yield
    except wgpu.GPUOutOfMemoryError as error:
        raise DeviceError("the GPU is out of memory; use a smaller model, quantization or context") from error
    except (wgpu.GPUError, RuntimeError) as error:
        raise DeviceError(f"the GPU failed ({' '.join(str(error).split())}); load the model again") from error


class NativeDevice:
    """The caller's thread encodes commands, and a worker thread submits them.

    On a fast GPU, encoding and submitting in turn would take longer than the step itself. Submitting releases the GIL,
    so the two overlap.
    """

    def __init__(self, device: Any, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self._device = device
        self._queue, self._reader = Worker("pyweb-submit"), Worker("pyweb-read")
        self._staged_bytes = 0
        self._idle_readbacks = [self._readback(_SMALL_READ) for _ in range(_SMALL_READS_AT_ONCE)]

    def allocate(self, size: int) -> Buffer:
        usage = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
        with device_errors():
            return self._device.create_buffer(size=size, usage=usage)

    def free(self, buffer: Buffer) -> None:
        if self._queue.stopped:
            _discard(buffer)
        else:
            self._flush_writes()  # a staged write to a destroyed buffer would fail the next submit
            self._queue.post(lambda: _discard(buffer))

    def write(self, buffer: Buffer, offset: int, data: bytes | Blob) -> None:
        view = data if isinstance(data, bytes) else data.handle
        if len(view) % 4:
            view = bytes(view) + bytes(-len(view) % 4)
        self._queue.post(lambda: self._device.queue.write_buffer(buffer, offset, view))
        self._staged_bytes += len(view)
        if self._staged_bytes > _STAGED_BYTES:  # wgpu keeps a copy of each write until the next submit
            self._flush_writes()

    def copy(self, source: Buffer, target: Buffer, size: int) -> None:
        self._run((), (source, 0, target, 0, size))

    async def compile(self, name: str, source: str, writable: Sequence[bool]) -> Pipeline:
        entries = [
            {"binding": i, "visibility": "COMPUTE", "buffer": {"type": "storage" if writes else "read-only-storage"}}
            for i, writes in enumerate(writable)
        ]

        def build() -> Pipeline:
            layout = self._device.create_bind_group_layout(entries=entries)
            pipeline = self._device.create_compute_pipeline(
                label=name,
                layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self._shader_module(name, source), "entry_point": "main"},
            )
            return pipeline, layout

        with device_errors():
            return await asyncio.to_thread(build)

    def link(self, dispatches: Sequence[Dispatch]) -> Program:
        launches = []
        with device_errors():
            for dispatch in dispatches:
                pipeline, layout = dispatch.pipeline
                entries = [{"binding": i, "resource": buffer} for i, buffer in enumerate(dispatch.buffers)]
                group = self._device.create_bind_group(layout=layout, entries=entries)
                launches.append((pipeline, group, dispatch.grid))
        return _make_encoder(launches)

    def submit(self, programs: Sequence[Program]) -> None:
        self._run(programs, None)

    def read(self, buffer: Buffer, size: int, after: Sequence[Program] = ()) -> Awaitable[bytes]:
        reuse = size <= _SMALL_READ and self._idle_readbacks
        readback = self._idle_readbacks.pop() if reuse else self._readback(max(size, _SMALL_READ))
        self._run(after, (buffer, 0, readback, 0, size))
        # The mapping is made on the worker, because wgpu-py ties a promise to the event loop that it was made in.
        # The mode READ would make an extra submit.
        mapping = self._queue.ask(lambda: readback.map_async("READ_NOSYNC", 0, size))
        return asyncio.wrap_future(self._reader.ask(lambda: self._collect(readback, size, mapping)))

    async def time(self, dispatches: Sequence[Dispatch]) -> list[float]:
        with device_errors():
            queries = self._device.create_query_set(type="timestamp", count=2 * len(dispatches))
            resolved = self._device.create_buffer(size=queries.count * 8, usage="QUERY_RESOLVE|COPY_SRC")
            encoder = self._device.create_command_encoder()
            for i, dispatch in enumerate(dispatches):
                writes = {
                    "query_set": queries,
                    "beginning_of_pass_write_index": 2 * i,
                    "end_of_pass_write_index": 2 * i + 1,
                }
                compute_pass = encoder.begin_compute_pass(timestamp_writes=writes)
                self.link([dispatch])(compute_pass)
                compute_pass.end()
            encoder.resolve_query_set(queries, 0, queries.count, resolved, 0)
        self._submit(encoder)
        ticks = memoryview(await self.read(resolved, resolved.size)).cast("q")
        self.free(resolved)
        tick = float(lib.wgpuQueueGetTimestampPeriod(self._device.queue._internal)) * 1e-9
        return [max(end - start, 0) * tick for start, end in zip(ticks[::2], ticks[1::2], strict=True)]

    def close(self) -> None:
        self._queue.stop(finish=True)
        self._reader.stop(finish=True)
        for each in *self._idle_readbacks, self._device:
            _discard(each)

    def _shader_module(self, name: str, source: str) -> Any:
        """On Vulkan, leaves out wgpu's checks of every index and loop, since the driver already keeps a shader inside
        its buffers. The checks are for untrusted shaders, and cost a prompt's kernels up to a sixth of their speed.
        """
        if self._device.adapter.info["backend_type"] != "Vulkan":
            return self._device.create_shader_module(label=name, code=source)
        label, code = ffi.new("char[]", name.encode()), ffi.new("char[]", source.encode())
        wgsl = ffi.new("WGPUShaderSourceWGSL *", ((ffi.NULL, lib.WGPUSType_ShaderSourceWGSL), (code, len(code) - 1)))
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", (ffi.addressof(wgsl.chain), (label, len(label) - 1)))
        return GPUShaderModule(
            name, libf.wgpuDeviceCreateShaderModuleTrusted(self._device._internal, descriptor, 0), self._device
        )

    def _collect(self, readback: Any, size: int, mapping: Future[Any]) -> bytes:
        with device_errors():
            mapping.result().sync_wait()
            data = bytes(readback.read_mapped(0, size, copy=False))
            readback.unmap()
        if size <= _SMALL_READ:
            self._idle_readbacks.append(readback)
        else:
            _discard(readback)
        return data

    def _readback(self, size: int) -> Any:
        with device_errors():
            return self._device.create_buffer(size=size, usage=wgpu.BufferUsage.MAP_READ | wgpu.BufferUsage.COPY_DST)

    def _flush_writes(self) -> None:
        if self._staged_bytes:
            self._run((), None)

    def _run(self, programs: Sequence[Program], then_copy: tuple[Any, int, Any, int, int] | None) -> None:
        with device_errors():
            encoder = self._device.create_command_encoder()
            if programs:
                compute_pass = encoder.begin_compute_pass()
                for encode in programs:
                    encode(compute_pass)
                compute_pass.end()
            if then_copy:
                encoder.copy_buffer_to_buffer(*then_copy)
        self._submit(encoder)

    def _submit(self, encoder: Any) -> None:
        self._queue.post(lambda: self._device.queue.submit([encoder.finish()]))
        self._staged_bytes = 0


def _make_encoder(launches: Sequence[tuple[Any, Any, tuple[int, int, int]]]) -> Callable[[Any], None]:
    """A function that adds pipelines, each with its bind group and grid, to a compute pass.

    Command buffers are single-use, so every token's dispatches are encoded again. The C functions do that at a third of
    the cost of wgpu-py's classes, and errors still surface when the command encoder is finished.
    """
    set_pipeline = lib.wgpuComputePassEncoderSetPipeline
    set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
    dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
    no_offsets = ffi.NULL
    # The last item keeps the objects alive for as long as their pointers are.
    calls = [(pipeline._internal, group._internal, *grid, (pipeline, group)) for pipeline, group, grid in launches]

    def encode(compute_pass: Any) -> None:
        pointer = compute_pass._internal
        for pipeline, group, x, y, z, _ in calls:
            set_pipeline(pointer, pipeline)
            set_bind_group(pointer, 0, group, 0, no_offsets)
            dispatch(pointer, x, y, z)

    return encode


def _discard(resource: Any) -> None:
    """Destroys a buffer or a device, and releases its handle now.

    The driver keeps a device's memory while any of its handles lives, and the garbage collector may come much later.
    """
    resource.destroy()
    resource._release()
