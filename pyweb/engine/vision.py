"""Encodes a prompt's images: decodes each, resizes it on the device, and runs the vision tower over its tiles.

The tower has a workspace of its own, so that its programs can run between the decoder's steps without holding up
other requests. Its weights are fetched and uploaded for the first image, so a chat of text alone never pays for them.
"""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from pyweb import host
from pyweb.engine.stage import Stage
from pyweb.engine.upload import upload
from pyweb.errors import Error
from pyweb.host.image_files import Size
from pyweb.host.protocols import Blob
from pyweb.nn.graph import Graph, Tensor, Workspace
from pyweb.nn.ops.pixels import RESAMPLING, filter_taps, resample
from pyweb.nn.step import MAX_ROWS, step_type
from pyweb.results import Progress
from pyweb.vision.parts import PromptImage
from pyweb.vision.processors import Layout, Tile
from pyweb.vision.towers import Tower, build_tower
from pyweb.weights.formats import Floats
from pyweb.weights.pack import Pack

_BAND_PIXELS = 1 << 22
"""A photo may be larger than a buffer can be, so it is uploaded this many pixels at a time."""


class Vision:
    def __init__(self, decoder: Workspace, pack: Pack, progress: Progress) -> None:
        """`progress` is told how the tower loads, and last the stage "done"."""
        self._decoder, self._pack, self._progress = decoder, pack, progress
        self.workspace = Workspace(decoder.device)
        self._loaded: tuple[Tower, Stage] | None = None
        self._encoded: WeakValueDictionary[int, Floats] = WeakValueDictionary()
        """The rows that some request still holds, such as one of several answers to the same question."""
        self._locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()
        self._closed = False

    @cached_property
    def tower(self) -> Tower:
        """The tower's description, with no weights."""
        return build_tower(self._pack.config, self._pack.image_processor)[0]

    async def encode(self, placed: PromptImage) -> Floats:
        """The rows that take the place of an image's tokens."""
        async with self._lock():
            if (rows := self._encoded.get(placed.key)) is None:
                self._check_open()
                pixels = await placed.image.pixels()
                tower, stage = self._loaded = self._loaded or await self._load()
                firsts = await self._resize(tower, pixels, placed.image.size, placed.layout.sizes)
                rows = self._encoded[placed.key] = await self._run(tower, stage, placed.layout, firsts)
            return rows

    async def close(self) -> None:
        self._closed = True
        async with self._lock():
            self.workspace.release()

    def _lock(self) -> asyncio.Lock:
        return self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())

    def _check_open(self) -> None:
        if self._closed:
            raise Error("the model is closed; load it again")

    async def _load(self) -> tuple[Tower, Stage]:
        def progress(stage: str, done: int, total: int) -> None:
            self._check_open()
            self._progress(stage, done, total)

        tower, blueprint = build_tower(self._pack.config, self._pack.image_processor)
        try:
            await upload(self.workspace, blueprint, self._pack.on_demand(), progress)
        except BaseException:
            self.workspace.release()
            await host.stop_downloads(self._pack.folder)
            raise
        finally:
            self._progress("done", 1, 1)
        return tower, Stage(self.workspace, tower, blueprint.parameters)

    async def _resize(self, tower: Tower, pixels: Blob, size: Size, sizes: Sequence[Size]) -> list[int]:
        """Resizes an image to each of `sizes` in turn, into `tower.pixels`. Returns where each begins there."""
        *firsts, total = accumulate((each.width * each.height for each in sizes), initial=0)
        self.workspace.enlarge(tower.pixels, total)
        for index, resized in enumerate(sizes):
            with self._temporaries() as allocate:
                resizer = _Resizer(self.workspace, allocate, tower.processor.filter, size, resized)
                if index:
                    await resizer.along_rows(tower.pixels, firsts[index - 1], range(size.height))
                else:
                    await resizer.upload(pixels)
                await resizer.along_columns(tower.pixels, firsts[index])
            size = resized
        return firsts

    async def _run(self, tower: Tower, stage: Stage, layout: Layout, firsts: Sequence[int]) -> Floats:
        """Each group of tiles is waited for, so that other requests' steps get in between."""
        patches = layout.tiles[0].rows * layout.tiles[0].columns
        together = max(MAX_ROWS // patches, 1) if self.workspace.device.capabilities.kind == "hardware" else 1
        if tower.rotations:
            self.workspace.enlarge(tower.rotations, patches)
            self.workspace.device.write(tower.rotations.buffer, 0, tower.angles(layout.tiles[0]).tobytes())

        def inputs(tile: Tile) -> list[NDArray[Any]]:
            return tower.inputs(tile, firsts[tile.image], layout.sizes[tile.image].width)

        tokens = patches // tower.processor.merge**2
        for first in range(0, len(layout.tiles), together):
            tiles = layout.tiles[first : first + together]
            joined = [np.concatenate(each) for each in zip(*map(inputs, tiles), strict=True)]
            if first:
                await self.workspace.synchronize()
            self._check_open()
            await stage.run(joined, [patches] * len(tiles), first * tokens)
        return await stage.read(len(layout.tiles) * tokens)

    @contextmanager
    def _temporaries(self) -> Iterator[Callable[..., Tensor]]:
        made: list[Tensor] = []

        def allocate(tensor: Tensor, data: bytes | None = None) -> Tensor:
            made.append(self.workspace.allocate(tensor, data))
            return tensor

        try:
            yield allocate
        finally:
            for tensor in made:
                self.workspace.free(tensor)


class _Resizer:
    """One resize, in Pillow's two passes. Between them the image has its new width and its old height."""

    def __init__(
        self, workspace: Workspace, allocate: Callable[..., Tensor], filter: int, size: Size, resized: Size
    ) -> None:
        self._workspace, self._allocate, self._size, self._resized = workspace, allocate, size, resized
        self._between = allocate(Tensor((size.height * resized.width,), np.uint32))
        self._plan, self._step = allocate(Tensor((), RESAMPLING)), allocate(Tensor((), step_type(1)))
        tables = (filter_taps(filter, old, new) for old, new in zip(size, resized, strict=True))
        self._taps = [allocate(Tensor(table.shape, table.dtype), table.tobytes()) for table in tables]

    async def upload(self, pixels: Blob) -> None:
        """The first pass, for an image that is not on the device yet."""
        width, height = self._size
        count = min(_BAND_PIXELS // width, height)
        band = self._allocate(Tensor((count * width,), np.uint32))
        for top in range(0, height, count):
            rows = range(top, min(top + count, height))
            self._workspace.device.write(band.buffer, 0, pixels.slice(4 * width * top, 4 * width * rows.stop))
            await self.along_rows(band, 0, rows)

    async def along_rows(self, source: Tensor, first: int, rows: range) -> None:
        old, new = self._size.width, self._resized.width
        await self._pass(source, self._between, (0, first, old, old, rows.start * new, new, len(rows)))

    async def along_columns(self, target: Tensor, first: int) -> None:
        await self._pass(self._between, target, (1, 0, self._resized.width, self._size.height, first, *self._resized))

    async def _pass(self, source: Tensor, target: Tensor, plan: tuple[int, ...]) -> None:
        vertical, *_, width, height = plan
        graph, taps = Graph(self._workspace, self._step, 1, 0), self._taps[vertical]
        resample(graph, source, target, self._plan, taps, width, height)
        program, device = await graph.link(), self._workspace.device
        device.write(self._plan.buffer, 0, np.array((*plan, taps.shape[1] - 1), RESAMPLING).tobytes())
        device.submit([program])
