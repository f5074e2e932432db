"""A pack that is made while it is loaded. Each shard is fetched, converted on the GPU, stored, and then uploaded."""

import asyncio
import copy
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from hashlib import sha256
from itertools import islice
from typing import Self, cast

import numpy as np

from pyweb.errors import DeviceError, LoadError
from pyweb.host.browser import model_files
from pyweb.host.browser.device import BrowserDevice
from pyweb.host.protocols import Blob, Device
from pyweb.results import Progress, no_progress
from pyweb.tab import shards
from pyweb.tab.address import HubModel
from pyweb.tab.kernels import Converter, Job
from pyweb.tab.planning import PlannedPack
from pyweb.tab.repository import TabRepository, together
from pyweb.tab.store import StoredConversion
from pyweb.weights.formats import F16, F32, Q4TP, Floats
from pyweb.weights.manifest import File, Manifest, Shard, Span
from pyweb.weights.pack import TOKENIZER, Slice
from pyweb.weights.plan import FileTensor, Indices, Plan
from pyweb.weights.quantize import check_weights

_SHARDS_AT_ONCE = 4
_REPORT_SECONDS = 0.1
_UNDERFLOW = 1e-3
"""A row of a smaller norm than this may be lost in a format's smallest step."""


class ConvertingPack(PlannedPack):
    def __init__(
        self, plan: Plan, store: StoredConversion, model: HubModel | None, repository: TabRepository, tokenizer: Blob
    ) -> None:
        super().__init__(plan, store, model)
        self._store, self._repository, self._tokenizer = store, repository, tokenizer
        self._sources = cast(dict[str, FileTensor], plan.sources)  # A tab merges no adapter.
        self._spans = shards.cut(plan.tensors, self._sources)
        self._is_on_demand = False

    def on_demand(self) -> Self:
        """A vision tower is converted with the rest, so that the stored pack is whole. This reads it back."""
        rest = copy.copy(self)
        rest._is_on_demand = True
        return rest

    def on(self, device: Device) -> Self:
        assert isinstance(device, BrowserDevice)
        self._device, self._converter = device, Converter(device)
        return self

    async def tokenizer_definition(self) -> Blob:
        return self._tokenizer

    async def slices(self, progress: Progress = no_progress) -> AsyncGenerator[Slice, None]:
        own = [self.tensors[spans[0].tensor].on_demand == self._is_on_demand for spans in self._spans]
        indices = [index for index in range(len(own)) if own[index] or not self._is_on_demand]
        if not self._is_on_demand:
            await self._store.begin(self.listing)
        arrived, total = dict.fromkeys(indices, 0), sum(map(self._source_bytes, indices))
        waiting = (asyncio.ensure_future(self._shard(index, arrived)) for index in indices)
        running: deque[asyncio.Future[tuple[File, Blob]]] = deque()
        files, made = {}, []
        try:
            for index in indices:
                running.extend(islice(waiting, _SHARDS_AT_ONCE - len(running)))
                # Progress is reported from here, so that an exception from its callback ends the load.
                while not running[0].done():
                    progress("weights", min(sum(arrived.values()), total - 1), total)
                    await asyncio.wait([running[0]], timeout=_REPORT_SECONDS)
                file, blob = running.popleft().result()
                made.append(shard := Shard(_shard_name(file), self._spans[index]))
                files[shard.file] = file
                for piece in self._cut(shard, blob) if own[index] else ():
                    yield piece
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        if not self._is_on_demand:
            await self._finish(files, made)
        progress("weights", total, total)

    def _source_bytes(self, index: int) -> int:
        return sum(span.rows * self._sources[span.tensor].row_bytes for span in self._spans[index])

    async def _finish(self, files: dict[str, File], made: Sequence[Shard]) -> None:
        await together(self._store.put(name, data) for name, data in self._settings.items())
        await self._store.put(TOKENIZER, self._tokenizer)
        files |= {name: File(len(data), sha256(data).hexdigest()) for name, data in self._settings.items()}
        files[TOKENIZER] = File(self._tokenizer.size, await model_files.sha256(self._tokenizer))
        await self._store.finish(Manifest(self.name, self.quant, files, self.tensors, made))

    async def _shard(self, index: int, arrived: dict[int, int]) -> tuple[File, Blob]:
        """A shard that an earlier visit stored, or else a new one."""
        spans, blob = self._spans[index], None

        def on_bytes(count: int) -> None:
            arrived[index] += count

        if file := self._store.shards.get(index):
            with suppress(LoadError):
                blob = await self._store.fetch(_shard_name(file), sha256=file.sha256)
        if not (file and blob):
            blob = await model_files.join([shards.header(spans, self.tensors), *await self._convert(spans, on_bytes)])
            file = File(blob.size, await model_files.sha256(blob))
            await self._store.put_shard(index, _shard_name(file), file, blob)
        arrived[index] = self._source_bytes(index)
        return file, blob

    async def _convert(self, spans: Sequence[Span], on_bytes: Callable[[int], object]) -> list[Blob | bytes]:
        """The spans' planes, in order. Vectors are small and may need arithmetic, so NumPy converts those."""
        ranges, row_starts = shards.ranges_of(spans, self._sources)
        blobs = await together(
            self._repository.download(file, start, stop, on_bytes) for file, start, stop, _ in ranges
        )
        planes: dict[str, Sequence[Blob | bytes]] = {}
        jobs = {}
        for span, starts in zip(spans, row_starts, strict=True):
            source, format = self._sources[span.tensor], self.tensors[span.tensor].format
            if format is F32 and not source.verbatim:
                planes[span.tensor] = [self._values(span.tensor, starts, ranges, blobs).tobytes()]
            else:
                jobs[span.tensor] = Job(source.kind, source.verbatim, format, source.cols, starts)
        if jobs:
            inputs = [(each.place, blob) for each, blob in zip(ranges, blobs, strict=True)]
            output = await self._converter.submit(inputs, list(jobs.values()))
            converted = await self._device.take(output.buffer, output.size)
            out_of_range = np.frombuffer(converted.slice(0, 4 * len(jobs)).read(), np.float32)
            for name, largest, own in zip(jobs, out_of_range[:, None], output.planes, strict=True):
                with self._plan.naming_in_errors(name):
                    check_weights(F16, largest)
                planes[name] = made = [converted.slice(start, stop) for start, stop in own]
                self._check_last_row(name, made, self._values(name, jobs[name].row_starts[-1:], ranges, blobs))
        return [plane for span in spans for plane in planes[span.tensor]]

    def _check_last_row(self, name: str, planes: Sequence[Blob], original: Floats) -> None:
        """Compares a converted row with its source, so that a GPU that converts wrongly stores no broken model."""
        format = self.tensors[name].format
        widths = zip(format.row_bytes(original.shape[1]).items(), planes, strict=True)
        last = {plane: blob.slice(blob.size - size, blob.size).read() for (plane, size), blob in widths}
        found = format.decode({plane: np.frombuffer(data, np.uint8)[None] for plane, data in last.items()})
        # Four bits change a row by about a tenth, and eight by a hundredth.
        tolerance = 0.5 if format is Q4TP else 0.05
        if not np.linalg.norm(found - original) <= tolerance * np.linalg.norm(original) + _UNDERFLOW:
            cause = f"{self._device.capabilities.adapter} converted {name} wrongly"
            raise DeviceError(f"{cause}; update the GPU's driver, or open a pack that `pyweb convert` made")

    def _values(self, name: str, starts: Indices, ranges: Sequence[shards.Range], blobs: Sequence[Blob]) -> Floats:
        """The source's rows that begin at `starts`, decoded by NumPy."""
        source, runs = self._sources[name], []
        for run in np.split(starts, np.flatnonzero(np.diff(starts) != source.row_bytes) + 1):
            index = shards.range_at(ranges, int(run[0]))
            start = int(run[0]) - ranges[index].place
            runs.append(blobs[index].slice(start, start + len(run) * source.row_bytes).read())
        values = source.decode(np.frombuffer(b"".join(runs), np.uint8).reshape(len(starts), -1))
        with self._plan.naming_in_errors(name):
            check_weights(F32, values)
        return values


def _shard_name(file: File) -> str:
    return f"{file.sha256}.safetensors"
