"""Uploads an image, and resizes it on the device."""

from collections.abc import Sequence
from contextlib import closing
from itertools import accumulate

import numpy as np

from pyweb.host.image_files import Size
from pyweb.host.protocols import Blob
from pyweb.nn.graph import Graph, Tensor, Workspace
from pyweb.nn.ops.pixels import RESAMPLING, filter_taps, resample
from pyweb.nn.step import step_type

_BAND_PIXELS = 1 << 22
"""A photo may be larger than a buffer can be, so it is uploaded this many pixels at a time."""


async def resize(
    workspace: Workspace, pixels: Blob, size: Size, sizes: Sequence[Size], filter: int, target: Tensor
) -> list[int]:
    """Resizes an image to each of `sizes` in turn. All the results go in `target`; returns where each begins."""
    *firsts, total = accumulate((each.width * each.height for each in sizes), initial=0)
    workspace.enlarge(target, total)
    for index, (old, new) in enumerate(zip([size, *sizes], sizes, strict=False)):
        with closing(_Resize(workspace, filter, old, new)) as passes:
            if index:
                await passes.along_rows(target, firsts[index - 1], range(old.height))
            else:
                await passes.upload(pixels)
            await passes.along_columns(target, firsts[index])
    return firsts


class _Resize:
    """Pillow's two passes. Between them the image has its new width and its old height."""

    def __init__(self, workspace: Workspace, filter: int, old: Size, new: Size) -> None:
        self._workspace, self._old, self._new = workspace, old, new
        self._temporaries: list[Tensor] = []
        self._between = self._allocate(Tensor((old.height * new.width,), np.uint32))
        self._plan, self._step = self._allocate(Tensor((), RESAMPLING)), self._allocate(Tensor((), step_type(1)))
        tables = (filter_taps(filter, *lengths) for lengths in zip(old, new, strict=True))
        self._taps = [self._allocate(Tensor(table.shape, table.dtype), table.tobytes()) for table in tables]

    async def upload(self, pixels: Blob) -> None:
        """The first pass, for an image that is not on the device yet."""
        width, height = self._old
        count = min(_BAND_PIXELS // width, height)
        band = self._allocate(Tensor((count * width,), np.uint32))
        for top in range(0, height, count):
            rows = range(top, min(top + count, height))
            self._workspace.device.write(band.buffer, 0, pixels.slice(4 * width * top, 4 * width * rows.stop))
            await self.along_rows(band, 0, rows)

    async def along_rows(self, source: Tensor, first: int, rows: range) -> None:
        old, new = self._old.width, self._new.width
        await self._pass(source, self._between, (0, first, old, old, rows.start * new, new, len(rows)))

    async def along_columns(self, target: Tensor, first: int) -> None:
        await self._pass(self._between, target, (1, 0, self._new.width, self._old.height, first, *self._new))

    def close(self) -> None:
        for tensor in self._temporaries:
            self._workspace.free(tensor)

    def _allocate(self, tensor: Tensor, data: bytes | None = None) -> Tensor:
        self._temporaries.append(self._workspace.allocate(tensor, data))
        return tensor

    async def _pass(self, source: Tensor, target: Tensor, plan: tuple[int, ...]) -> None:
        """`plan` has the fields of `RESAMPLING` but the last."""
        vertical, *_, width, height = plan
        graph, taps = Graph(self._workspace, self._step, 1, 0), self._taps[vertical]
        resample(graph, source, target, self._plan, taps, width, height)
        program, device = await graph.link(), self._workspace.device
        device.write(self._plan.buffer, 0, np.array((*plan, taps.shape[1] - 1), RESAMPLING).tobytes())
        device.submit([program])
