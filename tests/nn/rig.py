"""Records and runs a few ops on one device, so that a test can do the same on a GPU and on their references."""

import dataclasses

import numpy as np
import pytest

from pyweb.host.protocols import MemoryBlob
from pyweb.nn.graph import Graph, Tensor, Workspace
from pyweb.nn.ops import Matrix
from pyweb.nn.step import PAGE, PAGES_OFFSET, causal_rows, identity_pages, step_bytes, step_type
from pyweb.nn.tuning import Tuning
from pyweb.weights.quantize import encode

SENTINEL = np.float32(-12345.678)
SLOTS = 131_072
FAST_INT8 = Tuning(f32_teraflops=1, int8_teraflops=2)

# What the adapter is said to be, and whether it gets more than WebGPU's default limits and features.
PROFILES = {"software": ("software", True), "subgroups": ("hardware", True), "portable": ("hardware", False)}
EVERYWHERE = [f"{compiler}-{profile}" for compiler in ("naga", "tint") for profile in PROFILES]


def only_on(*devices):
    """For a test that adds no variant to those that others cover: compiling is most of this suite's time."""
    return pytest.mark.parametrize("device", devices, indirect=True)


class Rig:
    def __init__(self, loop, device):
        self.loop, self.device = loop, device
        self.workspace = Workspace(device)
        self.step = self.workspace.allocate(Tensor((), step_type(SLOTS // PAGE)))
        self.map_pages()
        self.launches = []

    def limit(self, **limits):
        self.device.capabilities = dataclasses.replace(self.device.capabilities, **limits)

    def map_pages(self, **pools):
        """Each pool that is named maps some entries of the page table to pages. All else is mapped in order."""
        table = identity_pages(SLOTS // PAGE)
        for pool, pages in pools.items():
            table[pool][[*pages]] = [*pages.values()]
        self.device.write(self.step.buffer, PAGES_OFFSET, table.tobytes())

    def tensor(self, values):
        if values is None:
            return None
        return self.workspace.allocate(Tensor(values.shape), values.astype(np.float32).tobytes())

    def input(self, graph, values):
        """Rows past the step's hold a sentinel, which must reach no result."""
        padded = np.full((graph.rows, values.shape[1]), SENTINEL)
        padded[: len(values)] = values
        return graph.view(self.tensor(padded))

    def matrix(self, *stacked, experts=1):
        """From pairs of a format and its f32 weights."""
        encoded = ((format, encode(format, values)) for format, values in stacked)
        return self.packed(stacked[0][1].shape[1], *encoded, experts=experts)

    def packed(self, cols, *stacked, experts=1):
        counts = [len(next(iter(planes.values()))) for _, planes in stacked]
        matrix, first = Matrix(sum(counts), cols, experts), 0
        matrix.allocate(self.workspace, [(format, rows) for (format, _), rows in zip(stacked, counts, strict=True)])
        for (format, planes), rows in zip(stacked, counts, strict=True):
            blobs = {name: MemoryBlob(memoryview(plane.tobytes())) for name, plane in planes.items()}
            matrix.fill(self.workspace, first, rows, format, blobs)
            first += rows
        return matrix

    def set_rows(self, rows, round=0):
        rows = causal_rows([0] * rows, 0) if type(rows) is int else rows
        self.device.write(self.step.buffer, 0, step_bytes(rows, round))

    def append(self, sampler, seat, start, tokens):
        """Gives a seat its tokens, as if the sampler had appended the last."""
        sampler.remember(start, tokens)
        self.device.write(sampler.lengths.buffer, seat * 4, np.uint32(len(tokens)).tobytes())

    def graph(self, bucket, depth=256, decodes=False):
        return Graph(self.workspace, self.step, bucket, depth, decodes)

    def link(self, graph):
        self.launches = graph.launches
        return self.loop.run(graph.link())

    def run(self, describe, rows, bucket=None, depth=256, decodes=False):
        """The live rows of what `describe(graph)` returns, after checking that nothing past them was written."""
        count = rows if type(rows) is int else len(rows)
        self.set_rows(rows)
        bucket = bucket or (1 if count == 1 else 32 if count <= 32 else 128)
        graph = self.graph(bucket, depth, decodes)
        result = describe(graph)
        out = self.tensor(np.full((result.rows + 1, result.width), SENTINEL))
        result.store_in(out)
        values = self.read(out, [self.link(graph)])
        assert (values[count:] == SENTINEL).all()
        return values[:count]

    def read(self, tensor, after=()):
        async def read():
            return await self.device.read(tensor.buffer, tensor.nbytes, after)

        return np.frombuffer(self.loop.run(read()), tensor.dtype).reshape(tensor.shape)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def to_16_bits(x):
    """What `matvec` makes of its input when it multiplies in integers."""
    halves = x.reshape(-1, 16).astype(np.float64)
    scales = np.abs(halves).max(axis=1, keepdims=True).clip(1e-30) / (127 * 256)
    return (np.round(halves / scales) * scales).reshape(x.shape)
