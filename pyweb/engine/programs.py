"""The programs that a network is recorded into, and the memory that they share."""

import itertools
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from pyweb.engine.speculation import DRAFT_LENGTHS
from pyweb.host.protocols import Program
from pyweb.models import Blueprint, Decoder, Network
from pyweb.nn import ops
from pyweb.nn.graph import Graph, Tensor, Value, Workspace, ceil_div, power_of_two
from pyweb.nn.ops.propose import propose
from pyweb.nn.ops.sampler import Sampler, Stages, sample
from pyweb.nn.step import MAX_ROWS, MAX_SEQUENCES, PAGE, PAGES_OFFSET, USUAL_ROWS, identity_pages, step_type
from pyweb.nn.tuning import Tuning

_SHORTEST_DEPTH = 256
PRODUCTS_PER_SUBMIT = 25 * 10**9
"""A submit is kept to about 50 ms of a one-teraflop GPU, because a desktop may not redraw until it ends."""
_LARGE_STEP_BYTES = 90 * 10**6
"""The most memory for the temporaries and results of a step of more than `USUAL_ROWS`."""


@dataclass
class Recorded:
    """A program, which takes no memory on the device until it is awaited. That compiles and links it, if need be.

    Linking one program may move a buffer of another, which must then be awaited again before it is submitted.
    """

    workspace: Workspace
    graph: Graph
    submits: int
    pieces: list[Program] = field(default_factory=list)
    """Each is short enough for one submit. Only a prefill has more than one."""
    linked_at: int = -1

    @property
    def program(self) -> Program:
        (whole,) = self.pieces
        return whole

    def __await__(self) -> Generator[Any, None, Self]:
        if self.linked_at != self.workspace.moves:
            self.pieces = yield from self.graph.link_pieces(self.submits).__await__()
            self.linked_at = self.workspace.moves
        return self


class PooledStep(NamedTuple):
    """The inputs and the result of one step of `Programs.embed`."""

    step: Tensor
    window_step: Tensor
    spans: Tensor
    """The rows to sum for each text, as `[first, stop]`."""
    sums: Tensor


class Programs:
    """Records each program on first use: one for each bucket of rows and each power of two of the context's length.

    A program is valid until a buffer grows. It is then linked again, which costs far less than recording it.
    """

    def __init__(self, workspace: Workspace, network: Network, blueprint: Blueprint, vocabulary: int) -> None:
        self._workspace, self._network, self._blueprint = workspace, network, blueprint
        self._recorded: dict[Hashable, Recorded] = {}
        self._hardware = workspace.device.capabilities.kind == "hardware"
        # The kernels of a software adapter gain nothing from finer buckets, and are slow to compile.
        self._buckets = (1, 4, 8, 16, 32, 128, USUAL_ROWS) if self._hardware else (1, 32, 128, USUAL_ROWS)
        self.network = network
        self.vocabulary, self.width = network.vocabulary, network.hidden
        self.seat_slots = ceil_div(max(blueprint.context, MAX_ROWS if blueprint.embeds else USUAL_ROWS), PAGE) * PAGE
        """The virtual slots of each seat."""
        slots = self.seat_slots * (1 if blueprint.embeds else MAX_SEQUENCES)
        self.step = workspace.allocate(Tensor((), step_type(slots // PAGE)))
        self.sampler = Sampler(workspace, min(vocabulary, network.vocabulary), slots)
        self.copy_order = workspace.allocate(Tensor((2,), np.uint32))
        self._hidden = workspace.allocate(Tensor((1, network.hidden)))
        self.given_rows = Tensor((0, network.hidden))
        self.logits = Tensor((0, network.vocabulary))
        """Where `decode` and `head` leave their results, for `sample` or for reading."""
        self.pooled_steps: list[PooledStep] = []
        for cache in blueprint.caches:
            cache.grow(workspace, 1)

    def bucket(self, rows: int) -> int:
        return next((bucket for bucket in self._buckets if bucket >= rows), None) or self.largest_bucket

    @cached_property
    def largest_bucket(self) -> int:
        """The most rows that memory allows a step, which is found by recording programs without linking them."""
        record, context = self._embed if self._blueprint.embeds else self._prefill, self._blueprint.context
        rows = min(MAX_ROWS, power_of_two(self._blueprint.slots)) if self._hardware else USUAL_ROWS
        while rows > USUAL_ROWS and sum(record(rows, context).graph.footprint.values()) > _LARGE_STEP_BYTES:
            rows //= 2
        return rows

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

    def retune(self, tuning: Tuning) -> None:
        """The programs are recorded again, with the kernels that `tuning` chooses."""
        self._workspace.tuning = tuning
        self.forget()

    def forget(self) -> None:
        self._recorded.clear()

    def prefill(self, rows: int, depth: int, images: bool = False) -> Recorded:
        """The program that runs a step's rows, none past position `depth`, and keeps their hidden states.

        With `images`, it takes their rows from `given_rows`.
        """
        return self._prefill(self.bucket(rows), depth, images)

    def decode(self, rows: int, depth: int, drafts: bool = False) -> Recorded:
        """The program that fills in a decode step's rows and runs them as far as their logits."""

        def describe(graph: Graph) -> None:
            propose(graph, self.sampler)
            self._store_logits(self._network.forward(graph))

        return self._record("decode", describe, self.bucket(rows), _depth_class(depth), decodes=not drafts)

    def head(self, rows: int) -> Recorded:
        """The program for the logits of some rows of the last prefill, whose indices are the step's tokens."""
        return self._record(
            "head", lambda graph: self._store_logits(ops.take_rows(graph, self._hidden)), self.bucket(rows)
        )

    def sample(self, rows: int, stages: Stages) -> Recorded:
        return self._record(
            stages, lambda graph: sample(graph.view(self.logits, graph.rows), self.sampler, stages), self.bucket(rows)
        )

    def copy(self, pool: str) -> Recorded:
        """The program that copies one page of a pool in every layer, as `copy_order` says."""

        def describe(graph: Graph) -> None:
            for cache in self._blueprint.caches:
                for tensor in cache.tensors if cache.pool == pool else ():
                    ops.copy_page(graph, tensor, self.copy_order)

        return self._record(("copy", pool), describe)

    def embed(self, rows: int, depth: int, steps: int = 1) -> Recorded:
        """The program that runs the first `steps` of `pooled_steps`, and sums the final states over each span.

        Several steps are the chunks of one long text, which go through each layer of an encoder together.
        """
        return self._embed(self.bucket(rows), depth, steps)

    async def compile_first(self) -> None:
        """Compiles what nearly every request needs, so that a device that cannot run it fails the load."""
        if self._blueprint.embeds:
            await self.embed(rows=MAX_SEQUENCES, depth=1)
        elif not self._blueprint.transcribes:
            await self.decode(rows=1, depth=1)
            await self.head(rows=1)

    async def compile_decoding_for(self, tuning: Tuning) -> None:
        """Compiles a decode step's kernels for a tuning to come, so that a reply that is under way does not stall."""
        if not (self._blueprint.embeds or self._blueprint.transcribes):
            graph = Graph(self._workspace, self.step, 1, _SHORTEST_DEPTH)
            graph.tuning = tuning
            self._store_logits(self._network.forward(graph))
            await self._workspace.compile_all(graph.launches)

    def likely(self, stages: Stages) -> Iterator[Recorded]:
        """Records the programs of one chat that samples with `stages`, or those for texts. The likeliest come first."""
        if self._blueprint.transcribes:
            return
        deepest = _depth_class(self._blueprint.context)
        depths = [_SHORTEST_DEPTH << i for i in range((deepest // _SHORTEST_DEPTH).bit_length())]
        if self._blueprint.embeds:
            yield from (self.embed(max(rows, MAX_SEQUENCES), depth) for depth, rows in self._shapes(depths))
            return
        yield from (self.sample(1, each) for each in (stages, Stages()))
        yield from map(self.copy, sorted({cache.pool for cache in self._blueprint.caches}))
        # A message and its template are rarely as short as 8 tokens.
        for depth, rows in sorted(self._shapes(depths), key=lambda shape: shape[1] <= 8):
            if rows <= USUAL_ROWS or depth > USUAL_ROWS:
                yield self.prefill(rows, depth)
            yield self.decode(1, depth)
        for depth, drafts in itertools.product(depths, DRAFT_LENGTHS):
            yield self.decode(1 + drafts, depth, drafts=True)
            yield from (self.sample(1 + drafts, each) for each in (stages, Stages()))

    def _shapes(self, depths: list[int]) -> Iterator[tuple[int, int]]:
        return itertools.product(depths, (*self._buckets, self.largest_bucket))

    def _prefill(self, bucket: int, depth: int, images: bool = False) -> Recorded:
        def describe(graph: Graph) -> None:
            graph.given_rows = self.given_rows if images else None
            self._network.forward(graph).store_in(self._hidden)

        depth = _depth_class(depth)
        return self._record(("prefill", images), describe, bucket, depth, pieces=self._pieces(bucket, depth))

    def _embed(self, bucket: int, depth: int, steps: int = 1) -> Recorded:
        while len(self.pooled_steps) < steps:
            self.pooled_steps.append(self._pooled_step())

        def describe(graph: Graph) -> None:
            for own in self.pooled_steps[:steps]:
                graph.begin_step(own.step, own.window_step, chunked=steps > 1)
                ops.sum_rows(self._network.states(self._network.forward(graph)), own.spans).store_in(own.sums)

        depth = _depth_class(depth)
        return self._record(("embed", steps), describe, bucket, depth, pieces=self._pieces(bucket * steps, depth))

    def _pooled_step(self) -> PooledStep:
        step, window_step = (plain_step(self._workspace, self.seat_slots) for _ in range(2))
        spans = self._workspace.allocate(Tensor((MAX_ROWS, 2), np.uint32))
        return PooledStep(step, window_step, spans, Tensor((0, self.width)))

    def _pieces(self, rows: int, depth: int) -> int:
        caches = (cache for cache in self._blueprint.caches if isinstance(cache, ops.KvCache))
        products = rows * (self._blueprint.active_parameters + sum(cache.heads.products(depth) for cache in caches))
        return ceil_div(products, PRODUCTS_PER_SUBMIT)

    def _store_logits(self, x: Value) -> None:
        assert isinstance(self._network, Decoder)
        self._network.logits(x).store_in(self.logits)

    def _record(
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
            self._recorded[key] = Recorded(self._workspace, graph, pieces)
        return self._recorded[key]


def plain_step(workspace: Workspace, slots: int) -> Tensor:
    """A step for caches that the block manager does not page: its slots lie in order."""
    pages = identity_pages(ceil_div(slots, PAGE))
    return workspace.allocate(Tensor((), step_type(len(pages))), bytes(PAGES_OFFSET) + pages.tobytes())


def _depth_class(depth: int) -> int:
    return max(power_of_two(depth), _SHORTEST_DEPTH)
