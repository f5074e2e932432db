"""Picks a WebGPU adapter and reads its capabilities, or opens the `cpu` device."""

import asyncio
import dataclasses
import functools
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import wgpu

from pyweb.errors import DeviceError
from pyweb.host import DRIVER_ADVICE
from pyweb.host.native.cpu import CpuDevice
from pyweb.host.native.device import NativeDevice, device_errors
from pyweb.host.protocols import STORAGE_BUFFERS, Capabilities, Device, Dispatch

_DEFAULT_LIMITS = {
    "max-storage-buffers-per-shader-stage": STORAGE_BUFFERS,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-buffer-size": 256 << 20,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-invocations-per-workgroup": 256,
}
_NARROWEST_SUBGROUPS = {"nvidia": 32, "apple": 32, "amd": 32, "radeon": 32, "intel": 8}
"""Each maker's narrowest subgroup, found by a word of the adapter's name because Metal gives no vendor id. Some
compilers pick a width for each pipeline, so the probe's width is not enough. Other makers' GPUs get no subgroups."""
_SUBGROUP_PROBE = """
@group(0) @binding(0) var<storage, read_write> size: u32;
@compute @workgroup_size(256)
fn main(@builtin(subgroup_size) width: u32, @builtin(local_invocation_index) thread: u32) {
    if thread == 0u { size = width; }
}
"""

_found_gpu: dict[int, bool] = {}
"""For each process that has started the drivers, whether it found a hardware GPU. A forked child has its parent's."""


async def open_native_device(choice: str, features: bool) -> Device:
    if choice == "cpu":
        return CpuDevice()
    if inherited := [found for process, found in _found_gpu.items() if process != os.getpid()]:
        if choice == "auto" and not any(inherited):
            return CpuDevice()
        raise DeviceError(
            "this process was forked from one that had started the GPU's driver, which does not survive a fork; "
            'start it with multiprocessing\'s "spawn", or use the cpu device'
        )
    # A driver takes a second or more to start, so it does that on a thread while the caller reads files.
    return await asyncio.wrap_future(_opener(os.getpid()).submit(lambda: asyncio.run(_open(choice, features))))


@functools.cache
def _opener(process: int) -> ThreadPoolExecutor:
    """The thread that opens devices. NVIDIA's driver keeps 15 MB of GPU memory for every thread that has done so."""
    return ThreadPoolExecutor(1, "pyweb-open")


def list_adapters() -> list[str]:
    return [f"{_name(adapter)}, {adapter.info['adapter_type']}" for adapter in _all_adapters()]


def has_vulkan_gpu() -> bool:
    return any(adapter.info["backend_type"] == "Vulkan" and not _is_software(adapter) for adapter in _all_adapters())


@functools.cache
def _all_adapters() -> list[Any]:
    """The adapters are never freed, since freeing OpenGL's while another thread opens a device aborts the process."""
    _quiet_mesa()
    return list(wgpu.gpu.enumerate_adapters_sync())


def _quiet_mesa() -> None:
    # Without this variable, Mesa prints a complaint about Wayland for each adapter.
    if sys.platform == "linux":
        os.environ.setdefault("XDG_RUNTIME_DIR", tempfile.gettempdir())


def _best_adapter() -> Any:
    _quiet_mesa()
    try:
        return wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError:
        return None


def _is_software(adapter: Any) -> bool:
    return bool(adapter.info["adapter_type"] == "CPU")


def _name(adapter: Any) -> str:
    return f"{adapter.info['device']} ({adapter.info['backend_type']})"


async def _open(choice: str, features: bool) -> Device:
    adapter = _best_adapter()
    _found_gpu[os.getpid()] = found = adapter is not None and not _is_software(adapter)
    if choice == "auto" and not found:
        return CpuDevice()
    if adapter is None:
        raise DeviceError(f"no WebGPU adapter was found; {DRIVER_ADVICE}, or use the cpu device")
    limits = {name: adapter.limits[name] for name in _DEFAULT_LIMITS} if features else _DEFAULT_LIMITS
    wanted = [name for name in ("subgroup", "timestamp-query") if features and name in adapter.features]
    capabilities = Capabilities(
        adapter=_name(adapter),
        kind="software" if _is_software(adapter) else "hardware",
        compiler="naga",
        timestamps="timestamp-query" in wanted,
        binding_bytes=min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"]),
        workgroup_bytes=limits["max-compute-workgroup-storage-size"],
    )
    with device_errors():
        handle = adapter.request_device_sync(required_features=wanted, required_limits=limits)
    device = NativeDevice(handle, capabilities)
    if "subgroup" in wanted:
        size = await _probe_subgroup_size(device)
        narrowest = size if _is_software(adapter) else min(size, _narrowest_subgroup(adapter))
        device.capabilities = dataclasses.replace(capabilities, subgroup_size=narrowest)
    return device


def _narrowest_subgroup(adapter: Any) -> int:
    name = f"{adapter.info['vendor']} {adapter.info['device']}".lower()
    return min((width for maker, width in _NARROWEST_SUBGROUPS.items() if maker in name), default=0)


async def _probe_subgroup_size(device: NativeDevice) -> int:
    """Reads the subgroup size from a shader, since wgpu-py's adapter info misreports it."""
    result = device.allocate(4)
    pipeline = await device.compile("subgroup probe", _SUBGROUP_PROBE, [True])
    size = await device.read(result, 4, [device.link([Dispatch(pipeline, [result], (1, 1, 1))])])
    device.free(result)
    return int.from_bytes(size, "little")
