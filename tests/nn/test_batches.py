"""Sequences that share their steps, over shuffled pages, get what each gets alone in one piece and in order."""

from collections import Counter

import numpy as np
import pytest

from pyweb.nn import ops
from pyweb.nn.step import MAX_SEQUENCES, PAGE, POOLS, causal_rows
from pyweb.weights.dash import DashConfig
from tests.nn.rig import SLOTS, normal, only_on
from tests.support import relative_error

SEAT_SLOTS = SLOTS // MAX_SEQUENCES
PAGES_EACH = 3
LONGEST = PAGES_EACH * PAGE

# Each step's bucket of rows, whether it decodes, and the rows of each seat in it. Seat 5 crosses the end of a page as
# it decodes, and seat 31 in its drafts.
STEPS = [
    (128, False, {5: 70, 0: 3, 31: 37}),
    (128, False, {31: 23, 6: 1, 5: 57, 0: 44}),
    (8, True, {0: 1, 5: 1, 6: 1, 31: 1}),
    (8, True, {31: 1, 2: 1, 5: 1, 0: 1, 6: 1}),
    (8, False, {31: 4, 6: 1, 5: 2}),
    (8, False, {0: 8}),
    (8, True, {5: 1, 31: 1}),
]
SEATS = [0, 2, 5, 6, 31]
POOL_PAGES = len(SEATS) * PAGES_EACH + 1
SHUFFLED = {
    pool: dict(zip(SEATS, np.random.default_rng(i).permutation(POOL_PAGES)[1:].reshape(-1, PAGES_EACH), strict=True))
    for i, pool in enumerate(POOLS)
}
"""Each pool's pages for each seat."""


def together(rig, layer, steps, depth):
    """Each seat's outputs. A layer has `caches`, takes rows of `width` numbers, and is called to record itself."""
    tables = {
        pool: {seat * SEAT_SLOTS // PAGE + i: page for seat in SEATS for i, page in enumerate(pages[seat])}
        for pool, pages in SHUFFLED.items()
    }
    rig.map_pages(**tables)
    for cache in layer.caches:
        cache.grow(rig.workspace, POOL_PAGES)
    outputs = {}
    for bucket, decodes, counts in steps:
        done = {seat: len(outputs.setdefault(seat, [])) for seat in counts}
        rows = np.concatenate([causal_rows([0] * counts[seat], done[seat], seat * SEAT_SLOTS, seat) for seat in counts])
        x = np.concatenate([normal(seat, LONGEST, layer.width)[done[seat] :][: counts[seat]] for seat in counts])
        found = rig.run(lambda graph, x=x: layer(rig.input(graph, x)), rows, bucket, depth, decodes)
        for seat, output in zip(rows["seat"].tolist(), found, strict=True):
            outputs[seat].append(output)
    return {seat: np.array(each) for seat, each in outputs.items()}


def alone(cpu, layer, seat, length):
    cpu.map_pages()
    for cache in layer.caches:
        cache.grow(cpu.workspace, PAGES_EACH)
    return cpu.run(lambda graph: layer(cpu.input(graph, normal(seat, LONGEST, layer.width)[:length])), length, LONGEST)


def check(gpu, cpu, make_layer, tolerance, steps=STEPS, depth=256):
    lengths = sum((Counter(counts) for _, _, counts in steps), Counter())
    solos = {seat: make_layer(cpu) for seat in lengths}
    expected = {seat: alone(cpu, solos[seat], seat, length) for seat, length in lengths.items()}
    for rig in cpu, gpu:
        layer = make_layer(rig)
        for seat, found in together(rig, layer, steps, depth).items():
            assert relative_error(found, expected[seat]) < tolerance, seat
        # A kernel that ignored the page table in both its writes and its reads would still give the right outputs.
        for index, cache in enumerate(layer.caches):
            for which, tensor in enumerate(cache.tensors):
                found, wanted = rig.read(tensor).astype(np.float32), np.zeros(tensor.shape, np.float32)
                for seat, solo in solos.items():
                    wanted[SHUFFLED[cache.pool][seat]] = cpu.read(solo.caches[index].tensors[which])
                assert relative_error(*map(layer.comparable, (found, wanted))) < tolerance


class Attention:
    comparable = staticmethod(np.asarray)

    def __init__(self, rig, heads):
        angles = normal(0, LONGEST, heads.rotated // 2) * 3
        self.rotations = rig.tensor(np.stack([np.cos(angles), np.sin(angles)], -1))
        self.norm_weight = heads.norm and rig.tensor(1 + normal(1, 2 * heads.width) / 3)
        self.width, self.caches = heads.projected, [ops.KvCache(heads, POOL_PAGES * PAGE)]

    def __call__(self, qkv):
        return ops.attention(qkv, *self.caches, self.rotations, self.norm_weight)


FULL = ops.Heads(4, 2, 32, 0.2, rotated=32, norm=ops.HeadNorm(1e-6), gated=True)
WINDOW = ops.Heads(3, 1, 20, 0.2, rotated=12, window=37)


@pytest.mark.parametrize(
    ("device", "heads", "depth"),
    # In the deeper programs a context is split into chunks, and heads share a workgroup.
    [
        pytest.param("naga-subgroups", FULL, 4096, id="naga-subgroups-full"),
        pytest.param("naga-portable", WINDOW, 256, id="naga-portable-window"),
        pytest.param("naga-software", FULL, 256, id="naga-software-full"),
        pytest.param("tint-subgroups", WINDOW, 256, id="tint-subgroups-window"),
        pytest.param("tint-portable", FULL, 512, id="tint-portable-full"),
    ],
    indirect=["device"],
)
def test_attention(gpu, cpu, heads, depth):
    # Keys and values may round to neighbouring halves on the two devices.
    check(gpu, cpu, lambda rig: Attention(rig, heads), 2e-3, depth=depth)


class Dash:
    CONFIG = DashConfig(width=20, block=16, top_k=3, local_blocks=1, sink_blocks=1)
    HEADS = ops.Heads(4, 2, 12, 0.3, rotated=0, spare=40)

    def __init__(self, rig):
        angles = normal(0, LONGEST, 10) * 3
        rotations = rig.tensor(np.stack([np.cos(angles), np.sin(angles)], -1))
        router = ops.DashRouter(self.CONFIG, rig.tensor(np.hstack([normal(1, 60) / 2, [2.0, 1e-3, 1.5]])), rotations)
        self.width, self.caches = self.HEADS.projected, [ops.KvCache(self.HEADS, POOL_PAGES * PAGE), router]

    def __call__(self, qkv):
        cache, router = self.caches
        return ops.attention(qkv, cache, None, None, ops.dash_route(qkv, router))

    @staticmethod
    def comparable(stored):
        """The kernels store an index key's channels in another order than the reference."""
        return np.sort(stored, axis=-1)


@only_on("naga-subgroups", "tint-portable")
def test_dash(gpu, cpu):
    check(gpu, cpu, Dash, 2e-3)


class DeltaRule:
    HEADS = ops.DeltaHeads(keys=2, values=6, key_width=44, value_width=12, taps=4)
    comparable = staticmethod(np.asarray)

    def __init__(self, rig):
        self.taps, self.decay = rig.tensor(normal(0, self.HEADS.channels, 1, 4)), rig.tensor(normal(1, 12) * 2 - 2)
        self.width, self.caches = self.HEADS.projected, [ops.DeltaState(self.HEADS)]

    def __call__(self, projected):
        return ops.delta_rule(projected, *self.caches, self.taps, self.decay)


@only_on("naga-subgroups", "naga-software", "tint-portable")
def test_the_delta_rule(gpu, cpu):
    # The convolution's threads take a second turn only in a chunk of more than 128 rows.
    check(gpu, cpu, DeltaRule, 1e-4, [*STEPS, (512, False, {6: 2, 2: 150})])


class GatedConvolution:
    CHANNELS, TAPS = 70, 7
    comparable = staticmethod(np.asarray)

    def __init__(self, rig):
        self.taps, self.bias = rig.tensor(normal(0, self.CHANNELS, 1, self.TAPS)), rig.tensor(normal(1, self.CHANNELS))
        self.width, self.caches = 3 * self.CHANNELS, [ops.RecurrentState((self.TAPS - 1) * self.CHANNELS)]

    def __call__(self, projected):
        return ops.gated_convolution(projected, *self.caches, self.taps, self.bias)


@only_on("naga-subgroups", "tint-portable")
def test_the_gated_convolution(gpu, cpu):
    check(gpu, cpu, GatedConvolution, 1e-5, [*STEPS, (512, False, {6: 2, 2: 150})])
