"""Quantizes or repacks rows on the GPU. `quantize.encode` and `blocks.repack` are the references."""

import asyncio
import functools
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyweb.host.protocols import Blob, Buffer, Device, Dispatch, Pipeline
from pyweb.nn import wgsl
from pyweb.nn.graph import ceil_div, round_up
from pyweb.weights import quantize
from pyweb.weights.formats import F16, GROUP, Q4TP, Format
from pyweb.weights.gguf.blocks import BlockType, repack
from pyweb.weights.plan import Indices

_THREADS = 256
_MOST_PLANES = 4
# `start` and `table` count words: the first in the output, the second in the job's `data`.
_PLANE = wgsl.struct(
    "OutputPlane", [(name, "<u4") for name in ("start", "row_bytes", "block_bytes", "table", "entries")]
)
# `data` has the first byte of each stored row, and then any tables.
_JOB = wgsl.struct(
    "Job",
    [
        *((name, "<u4") for name in ("index", "rows", "cols", "block_bytes")),
        ("planes", _PLANE, _MOST_PLANES),
        ("data", "<u4", 0),
    ],
)
wgsl.share(GROUP=GROUP, TOP_CODE=quantize.TOP_CODE, LADDER_OCTAVES=quantize.LADDER_OCTAVES, SHRINKS=quantize.SHRINKS)


@dataclass(frozen=True)
class Job:
    """Some rows of one tensor, to be converted to `format`."""

    kind: BlockType
    verbatim: bool
    format: Format
    cols: int
    row_starts: Indices
    """The first byte of each row in the input, which is even."""

    @property
    def plane_sizes(self) -> list[int]:
        return [len(self.row_starts) * width for width in self.format.row_bytes(self.cols).values()]


@dataclass(frozen=True)
class Output:
    buffer: Buffer
    """The planes, after an f32 for each job: the magnitude of a weight that was out of range, or else zero."""
    size: int
    planes: list[list[tuple[int, int]]]
    """For each job, the start and the stop of each of its planes."""


class Converter:
    """Runs jobs on a device. It has no `Workspace`, since batches compile at the same time and keep no tensors."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._pipelines: dict[wgsl.Shader, asyncio.Future[Pipeline]] = {}

    async def submit(self, inputs: Sequence[tuple[int, Blob]], jobs: Sequence[Job]) -> Output:
        """Converts `inputs`, each of which is placed at its offset. The caller reads the output, and frees it."""
        device, passes = self._device, [self._passes(job) for job in jobs]
        shaders = {shader for own in passes for shader, _ in own}
        # Another batch may be waiting for the same pipelines, so cancelling this one must not reach them.
        await asyncio.shield(asyncio.gather(*map(self._compile, shaders)))
        size, planes = 4 * len(jobs), []
        for job in jobs:
            own = []
            for length in job.plane_sizes:
                own.append((size, size + length))
                size += round_up(length, 4)
            planes.append(own)

        with ExitStack() as temporaries:

            def temporary(size: int) -> Buffer:
                temporaries.callback(device.free, buffer := device.allocate(round_up(size, 16)))
                return buffer

            stored, out = temporary(max(start + blob.size for start, blob in inputs)), device.allocate(size)
            for start, blob in inputs:
                device.write(stored, start, blob)
            dispatches = []
            for index, job in enumerate(jobs):
                description = _job_bytes(index, job, [start for start, _ in planes[index]])
                device.write(described := temporary(len(description)), 0, description)
                for shader, grid in passes[index]:
                    dispatches.append(Dispatch(self._pipelines[shader].result(), [described, stored, out], grid))
            device.submit([device.link(dispatches)])
        return Output(out, size, planes)

    def _compile(self, shader: wgsl.Shader) -> asyncio.Future[Pipeline]:
        if shader not in self._pipelines:
            compiling = self._device.compile(shader.name, shader.source, [*shader.buffers.values()])
            self._pipelines[shader] = asyncio.ensure_future(compiling)
        return self._pipelines[shader]

    def _passes(self, job: Job) -> list[tuple[wgsl.Shader, tuple[int, int, int]]]:
        render = functools.partial(wgsl.render, threads=_THREADS)
        gpu, rows = self._device.capabilities, len(job.row_starts)
        if job.verbatim:
            return [(render("repack", gpu), (ceil_div(max(job.plane_sizes), 4 * _THREADS), len(job.plane_sizes), 1))]
        threads = {"ladder": rows} if job.format is Q4TP else {}
        threads[job.format.name] = ceil_div(rows * job.cols, 2 if job.format is F16 else GROUP)
        return [
            (render("quantize", gpu, source=job.kind.format, stage=stage), (ceil_div(count, _THREADS), 1, 1))
            for stage, count in threads.items()
        ]


def _job_bytes(index: int, job: Job, starts: Sequence[int]) -> bytes:
    """The job as the kernels read it."""
    header, data = np.zeros((), _JOB), [job.row_starts.astype(np.uint32)]
    header["index"], header["rows"], header["cols"] = index, len(job.row_starts), job.cols
    header["block_bytes"] = sum(job.kind.fields)
    for number, (name, width) in enumerate(job.format.row_bytes(job.cols).items()):
        table = _bit_tables(job.kind)[name] if job.verbatim else np.zeros((0, 0), np.uint32)
        header["planes"][number] = starts[number] // 4, width, len(table), sum(map(len, data)), table.shape[1]
        data.append(table.ravel())
    return header.tobytes() + np.concatenate(data).tobytes()


@functools.cache
def _bit_tables(kind: BlockType) -> dict[str, NDArray[np.uint32]]:
    """shaders/repack.wgsl's table for each plane, with a row for each byte that one block gives that plane.

    Repacking only moves or inverts bits, so running the reference on blocks with one bit set shows where each goes.
    """
    size = sum(kind.fields)
    blocks = np.packbits(np.eye(8 * size + 1, 8 * size, -1, np.uint8), axis=1, bitorder="little")  # zeros come first
    tables = {}
    for name, plane in repack(kind.format, blocks).items():
        masks: list[defaultdict[tuple[int, int], int]] = [defaultdict(int) for _ in plane[0]]
        for source, target in np.argwhere(np.unpackbits(plane[1:] ^ plane[0], axis=1, bitorder="little")).tolist():
            masks[target // 8][source // 8, (source - target) % 8] |= 1 << target % 8
        tables[name] = table = np.zeros((len(masks), 1 + max(map(len, masks))), np.uint32)
        table[:, 0] = plane[0]
        for entries, own in zip(table, masks, strict=True):
            entries[1 : 1 + len(own)] = [byte << 16 | rotation << 8 | mask for (byte, rotation), mask in own.items()]
    return tables
