"""The programs that a network is recorded into, and the memory that they share."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from pyweb.host.protocols import Program
from pyweb.models import Blueprint, Decoder, Network
from pyweb.nn import ops
from pyweb.nn.graph import Graph, Launch, Tensor, Value, Workspace, ceil_div, power_of_two, round_up
from pyweb.nn.ops.sampler import Sampler, sample
from pyweb.nn.step import MAX_ROWS, PAGE, PAGES_OFFSET, step_type

SHORTEST_DEPTH = 256
LOGIT_ROWS = 32
_BUCKETS = (1, 32, 128, MAX_ROWS)
_PRODUCTS_PER_SUBMIT = 25 * 10**9
"""A submit is kept to about 50 ms of a one-teraflop GPU, because a desktop may not redraw until it ends."""


def _bucket(rows: int) -> int:
    return next(bucket for bucket in _BUCKETS if bucket >= rows)


@dataclass(frozen=True)
class Recorded:
    pieces: list[Program]
    """The program, cut into pieces that are short enough for one submit. Only a prefill has more than one."""
    launches: list[Launch]

    @property
    def program(self) -> Program:
        (whole,) = self.pieces
        return whole


class Programs:
    """Records each program on first use: one for each bucket of rows and each power of two of the context's length."""

    def __init__(self, workspace: Workspace, network: Network, blueprint: Blueprint, vocabulary: int) -> None:
        self._workspace, self._network, self._blueprint = workspace, network, blueprint
        self._recorded: dict[Hashable, Recorded] = {}
        self._slots = 0
        # A prefill chunk cannot be cancelled, so slow devices get small ones.
        self.chunk_rows = {"software": 32, "cpu": 128, "hardware": MAX_ROWS}[workspace.device.capabilities.kind]
        self.causal = isinstance(network, Decoder)
        pages = np.arange(ceil_div(blueprint.slots, PAGE), dtype=np.uint32)
        self.step = workspace.allocate(Tensor((), step_type(len(pages))))
        workspace.device.write(self.step.buffer, PAGES_OFFSET, pages.tobytes())
        self.sampler = Sampler(workspace, min(vocabulary, network.vocabulary))
        self._hidden = workspace.allocate(Tensor((MAX_ROWS, network.hidden)))
        self._next_logits = workspace.allocate(Tensor((1, network.vocabulary)))
        self.logits = Tensor((LOGIT_ROWS, network.vocabulary))
        self.spans, self.sums = Tensor((MAX_ROWS, 2), np.uint32), Tensor((MAX_ROWS, network.hidden))
        if blueprint.embeds:
            workspace.allocate(self.spans)
            workspace.allocate(self.sums)

    async def warm_up(self) -> None:
        """Records what nearly every request needs, so that a device that cannot run it fails the load."""
        if self._blueprint.embeds:
            await self.prefill(rows=2, slots=2)
        else:
            await self.decode(slots=1)
            await self.head(1)

    def forget(self) -> None:
        self._recorded.clear()

    async def prefill(self, rows: int, slots: int) -> Recorded:
        """The program that runs `rows` rows, which reach `slots` into the KV cache, and keeps their hidden states."""
        bucket, depth = _bucket(rows), self._reach(slots)
        attended = sum(
            cache.heads.products(depth) for cache in self._blueprint.caches if isinstance(cache, ops.KvCache)
        )
        pieces = ceil_div(bucket * (self._blueprint.parameters + attended), _PRODUCTS_PER_SUBMIT)
        return await self._record(
            "prefill", lambda graph: self._network.forward(graph).store_in(self._hidden), bucket, depth, pieces
        )

    async def decode(self, slots: int) -> Recorded:
        """The program that runs one row as far as its logits, which `choose` then samples from."""

        def describe(graph: Graph) -> None:
            self._logits(self._network.forward(graph)).store_in(self._next_logits)

        return await self._record("decode", describe, 1, self._reach(slots))

    async def head(self, rows: int) -> Recorded:
        """The output head's program, run after `prefill`: one row's logits for `choose`, or more into `logits`."""
        if rows > 1 and self.logits.buffer is None:
            self._workspace.allocate(self.logits)

        def describe(graph: Graph) -> None:
            hidden = ops.take_rows(graph.view(self._hidden), rows)
            self._logits(hidden).store_in(self.logits if rows > 1 else self._next_logits)

        return await self._record("head", describe, rows)

    async def choose(self, searches: tuple[str, ...] | None) -> Recorded:
        return await self._record(searches, lambda graph: sample(graph.view(self._next_logits), self.sampler, searches))

    async def pool(self, rows: int) -> Recorded:
        """The pooling program, run after `prefill`: sums the final states over each of `spans`, into `sums`."""

        def describe(graph: Graph) -> None:
            states = self._network.states(graph.view(self._hidden, graph.rows))
            ops.sum_rows(states, self.spans).store_in(self.sums)

        return await self._record("pool", describe, _bucket(rows))

    def _logits(self, x: Value) -> Value:
        assert isinstance(self._network, Decoder)
        return self._network.logits(x)

    def _reach(self, slots: int) -> int:
        """Grows the KV cache to hold `slots`, and returns the power of two that its programs are recorded for."""
        depth = max(power_of_two(slots), SHORTEST_DEPTH)
        if slots > self._slots:
            # A small cache doubles. A large one grows by a quarter or less, since doubling would waste gigabytes.
            capacity = min(round_up(slots, depth if depth <= 2048 else depth // 8), self._blueprint.slots)
            self.forget()  # the programs are bound to the cache's old buffers
            for cache in self._blueprint.caches:
                cache.grow(self._workspace, capacity)
            self._slots = capacity
        return depth

    async def _record(
        self, name: Hashable, describe: Callable[[Graph], None], rows: int = 1, depth: int = 0, pieces: int = 1
    ) -> Recorded:
        if (name, rows, depth) not in self._recorded:
            graph = Graph(self._workspace, self.step, rows, depth)
            describe(graph)
            self._recorded[name, rows, depth] = Recorded(await graph.link_pieces(pieces), graph.launches)
        return self._recorded[name, rows, depth]
