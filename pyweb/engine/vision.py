"""Encodes a prompt's images: decodes each, resizes it on the device, and runs the vision tower over its tiles.

The tower has a workspace of its own, so that its programs can run between the decoder's steps without holding up
other requests. Its weights are fetched and uploaded for the first image, so a chat of text alone never pays for them.
"""

import asyncio
from collections.abc import Sequence
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from pyweb import host
from pyweb.engine import device_check, probes
from pyweb.engine.resize import resize
from pyweb.engine.stage import Stage
from pyweb.engine.upload import upload
from pyweb.errors import Error
from pyweb.nn.graph import Workspace
from pyweb.nn.step import MAX_ROWS
from pyweb.results import Progress
from pyweb.vision.parts import PromptImage
from pyweb.vision.processors import Layout, Tile
from pyweb.vision.towers import Tower, build_tower
from pyweb.weights.formats import Floats
from pyweb.weights.pack import Pack


class Vision:
    def __init__(self, decoder: Workspace, pack: Pack, progress: Progress) -> None:
        """`progress` is told how the tower loads, and last the stage "done"."""
        self._decoder, self._pack, self._progress = decoder, pack, progress
        self.workspace = Workspace(decoder.device)
        self._loaded: tuple[Tower, Stage] | None = None
        self._encoded: WeakValueDictionary[int, Floats] = WeakValueDictionary()
        """The rows that some request still holds, such as one of several answers to the same question."""
        self._locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()
        self._probes: list[probes.Probe] = []
        self._checked_tuning = self.workspace.tuning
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
                sizes, filter = placed.layout.sizes, tower.processor.filter
                firsts = await resize(self.workspace, pixels, placed.image.size, sizes, filter, tower.pixels)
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
        self._probes = [probes.attention_probe(tower.cache.heads), probes.IMAGES]
        self._probes += probes.probes_for(blueprint, self._pack.tensors)
        try:
            await device_check.verify(self.workspace.device, self._probes)
            await upload(self.workspace, blueprint, self._pack.on_demand(), progress)
        except BaseException:
            self.workspace.release()
            await host.stop_downloads(self._pack.folder)
            raise
        finally:
            self._progress("done", 1, 1)
        return tower, Stage(self.workspace, tower, blueprint.parameters)

    async def _run(self, tower: Tower, stage: Stage, layout: Layout, firsts: Sequence[int]) -> Floats:
        """Each group of tiles is waited for, so that other requests' steps get in between."""
        patches = layout.tiles[0].rows * layout.tiles[0].columns
        together = max(MAX_ROWS // patches, 1) if self.workspace.device.capabilities.kind == "hardware" else 1
        if (tuning := self._decoder.tuning) != self._checked_tuning:
            self.workspace.tuning = await device_check.trusted(self.workspace.device, tuning, self._probes)
            self._checked_tuning = tuning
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
