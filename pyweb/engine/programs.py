"""The programs that a network is recorded into, and the memory that they share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pyweb.host.protocols import Program
from pyweb.models import Blueprint, Decoder, Network
from pyweb.nn import ops
from pyweb.nn.graph import Graph, Tensor, Value, Workspace, ceil_div, power_of_two
from pyweb.nn.ops.propose import propose
from pyweb.nn.ops.sampler import Sampler, Stages, sample
from pyweb.nn.step import MAX_ROWS, MAX_SEQUENCES, PAGE, PAGES_OFFSET, identity_pages, step_type

_SHORTEST_DEPTH = 256
_PRODUCTS_PER_SUBMIT = 25 * 10**9
"""A submit is kept to about 50 ms of a one-teraflop GPU, because a desktop may not redraw until it ends."""


@dataclass
class Recorded:
    graph: Graph
    pieces: list[Program] = field(default_factory=list)
    """Each is short enough for one submit. Only a prefill has more than one."""
    linked_at: int = -1

    @property
    def program(self) -> Program:
        (whole,) = self.pieces
        return whole


class PooledStep(NamedTuple):
    """The inputs and the result of one step of `Programs.embed`."""

    step: Tensor
    window_step: Tensor
    spans: Tensor
    """The rows to sum for each text, as `[first, stop]`."""
    sums: Tensor


class Programs:
    """Records each program on first use: one for each bucket of rows and each power of two of the context's length.

    A program is valid until a cache grows. It is then linked again, which costs far less than recording it.
    """

    def __init__(self, workspace: Workspace, network: Network, blueprint: Blueprint, vocabulary: int) -> None:
        self._workspace, self._network, self._blueprint = workspace, network, blueprint
        self._recorded: dict[Hashable, Recorded] = {}
        hardware = workspace.device.capabilities.kind == "hardware"
        # The kernels of a software adapter gain nothing from finer buckets, and are slow to compile.
        self._buckets = (1, 4, 8, 16, 32, 128, MAX_ROWS) if hardware else (1, 32, 128, MAX_ROWS)
        self.vocabulary, self.width = network.vocabulary, network.hidden
        self.seat_slots = ceil_div(max(blueprint.context, MAX_ROWS), PAGE) * PAGE
        """The virtual slots of each seat."""
        slots = self.seat_slots * (1 if blueprint.embeds else MAX_SEQUENCES)
        self.step = workspace.allocate(Tensor((), step_type(slots // PAGE)))
        self.sampler = Sampler(workspace, min(vocabulary, network.vocabulary), slots)
        self.copy_order = workspace.allocate(Tensor((2,), np.uint32))
        self._hidden = workspace.allocate(Tensor((MAX_ROWS, network.hidden)))
        self._logits: dict[int, Tensor] = {}
        self.pooled_steps: list[PooledStep] = []
        for cache in blueprint.caches:
            cache.grow(workspace, 1)

    def bucket(self, rows: int) -> int:
        return next(bucket for bucket in self._buckets if bucket >= rows)

    def grow(self, pool: str, pages: int) -> None:
        for cache in self._blueprint.caches:
            if cache.pool == pool:
                cache.grow(self._workspace, pages)

    def map_in_order(self, slots: int, seats: int = 1) -> None:
        """Gives each seat's first `slots` slots pages of their own, for work that goes past the block manager."""
        pages = min(power_of_two(ceil_div(slots, PAGE)), self.seat_slots // PAGE)
        total = min(seats * pages, ceil_div(self._blueprint.slots, PAGE))
        for pool in "full", "window":
            self.grow(pool, total)
        # Seats that would overflow the budget share pages, as they do a common prefix.
        table = np.resize(identity_pages(total), (seats, pages))
        for seat, entries in enumerate(table):
            offset = PAGES_OFFSET + seat * self.seat_slots // PAGE * table.itemsize
            self._workspace.device.write(self.step.buffer, offset, entries.tobytes())

    def logits(self, rows: int) -> Tensor:
        """Where `decode` and `head` leave the logits of that many rows, for `sample` or for reading."""
        if (bucket := self.bucket(rows)) not in self._logits:
            self._logits[bucket] = self._workspace.allocate(Tensor((bucket, self.vocabulary)))
        return self._logits[bucket]

    def forget(self) -> None:
        self._recorded.clear()

    async def prefill(self, rows: int, depth: int) -> Recorded:
        """The program that runs a step's rows, none past position `depth`, and keeps their hidden states."""
        bucket, depth = self.bucket(rows), _depth_class(depth)
        pieces = self._pieces(bucket, depth)
        return await self._record(
            "prefill", lambda graph: self._network.forward(graph).store_in(self._hidden), bucket, depth, pieces=pieces
        )

    async def decode(self, rows: int, depth: int, drafts: bool = False) -> Recorded:
        """The program that fills in a decode step's rows and runs them as far as their logits."""

        def describe(graph: Graph) -> None:
            propose(graph, self.sampler)
            self._store_logits(self._network.forward(graph))

        return await self._record("decode", describe, self.bucket(rows), _depth_class(depth), decodes=not drafts)

    async def head(self, rows: int) -> Recorded:
        """The program for the logits of some rows of the last prefill, whose indices are the step's tokens."""
        return await self._record(
            "head", lambda graph: self._store_logits(ops.take_rows(graph, self._hidden)), self.bucket(rows)
        )

    async def sample(self, rows: int, stages: Stages) -> Recorded:
        return await self._record(
            stages, lambda graph: sample(graph.view(self.logits(rows)), self.sampler, stages), self.bucket(rows)
        )

    async def copy(self, pool: str) -> Recorded:
        """The program that copies one page of a pool in every layer, as `copy_order` says."""

        def describe(graph: Graph) -> None:
            for cache in self._blueprint.caches:
                for tensor in cache.tensors if cache.pool == pool else ():
                    ops.copy_page(graph, tensor, self.copy_order)

        return await self._record(("copy", pool), describe)

    async def embed(self, rows: int, depth: int, steps: int = 1) -> Recorded:
        """The program that runs the first of `pooled_steps`, and sums their final states over each of their spans.

        Several steps are the chunks of one long text, which go through each layer of an encoder together.
        """
        while len(self.pooled_steps) < steps:
            self.pooled_steps.append(self._pooled_step())

        def describe(graph: Graph) -> None:
            for own in self.pooled_steps[:steps]:
                graph.begin_step(own.step, own.window_step, chunked=steps > 1)
                ops.sum_rows(self._network.states(self._network.forward(graph)), own.spans).store_in(own.sums)

        bucket, depth = self.bucket(rows), _depth_class(depth)
        return await self._record(("embed", steps), describe, bucket, depth, pieces=self._pieces(bucket * steps, depth))

    def _pooled_step(self) -> PooledStep:
        allocate, pages = self._workspace.allocate, identity_pages(self.seat_slots // PAGE)
        steps = (allocate(Tensor((), self.step.dtype), bytes(PAGES_OFFSET) + pages.tobytes()) for _ in range(2))
        spans, sums = Tensor((MAX_ROWS, 2), np.uint32), Tensor((MAX_ROWS, self.width))
        return PooledStep(*steps, *map(allocate, (spans, sums)))

    def _pieces(self, rows: int, depth: int) -> int:
        caches = (cache for cache in self._blueprint.caches if isinstance(cache, ops.KvCache))
        products = rows * (self._blueprint.active_parameters + sum(cache.heads.products(depth) for cache in caches))
        return ceil_div(products, _PRODUCTS_PER_SUBMIT)

    def _store_logits(self, x: Value) -> None:
        assert isinstance(self._network, Decoder)
        self._network.logits(x).store_in(self.logits(x.rows))

    async def _record(
        self,
        name: Hashable,
        describe: Callable[[Graph], None],
        rows: int = 1,
        depth: int = 0,
        decodes: bool = False,
        pieces: int = 1,
    ) -> Recorded:
        if (key := (name, rows, depth, decodes)) not in self._recorded:
            graph = Graph(self._workspace, self.step, rows, depth, decodes)
            describe(graph)
            self._recorded[key] = Recorded(graph)
        recorded = self._recorded[key]
        if recorded.linked_at != self._workspace.moves:
            recorded.pieces = await recorded.graph.link_pieces(pieces)
            recorded.linked_at = self._workspace.moves
        return recorded


def _depth_class(depth: int) -> int:
    return max(power_of_two(depth), _SHORTEST_DEPTH)
