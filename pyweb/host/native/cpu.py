"""The `cpu` device for a whole model: it works on a thread of its own, and knows the machine's memory."""

import os
from pathlib import Path

from pyweb.host.cpu import NumpyDevice
from pyweb.host.native.worker import Worker


class CpuDevice(NumpyDevice):
    def __init__(self) -> None:
        super().__init__(Worker("pyweb-cpu"), _available_memory())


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
