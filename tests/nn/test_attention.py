from dataclasses import replace

import numpy as np
import pytest

from pyweb.nn import ops
from pyweb.nn.ops import HeadNorm, Heads
from pyweb.nn.step import PAGE, causal_rows
from tests.nn.rig import EVERYWHERE, normal, only_on
from tests.support import relative_error

# Keys and values may round to neighbouring halves on the two devices.
TOLERANCE = 2e-3
SLOTS = 640

SHAPES = {
    "llama": Heads(6, 2, 64, 0.125, rotated=64),
    "qwen3": Heads(4, 2, 128, 0.09, rotated=128, norm=HeadNorm(1e-6)),
    "wide-gated-partial": Heads(2, 1, 256, 0.06, rotated=64, norm=HeadNorm(1e-6, offset=1.0), gated=True),
    "ragged-window": Heads(3, 1, 44, 0.2, rotated=12, norm=HeadNorm(1e-5, after_rotation=True), window=37),
    "keys-as-values": Heads(4, 2, 24, 0.2, 24, HeadNorm(1e-2, values=True), kv_projections=1, head_gates=True),
    "biased-warming": Heads(6, 2, 16, 0.2, rotated=0, temperature=(0.5, 20), bias_buckets=(0, 1, 2, 5, 30)),
}


class Layer:
    def __init__(self, rig, heads, context=SLOTS):
        self.rig, self.heads = rig, heads
        angles = normal(0, SLOTS, heads.rotated // 2) * 3
        self.rotations = rig.tensor(np.stack([np.cos(angles), np.sin(angles)], -1)) if heads.rotated else None
        self.norm_weight = heads.norm and rig.tensor(1 + normal(1, (1 + heads.appends) * heads.width) / 3)
        self.bias = rig.tensor(normal(2, 2 * len(heads.bias_buckets), heads.queries)) if heads.bias_buckets else None
        self.cache = ops.KvCache(heads, context)

    def attend(self, rows, depth):
        qkv = normal(int(rows["position"][0]), len(rows), self.heads.projected)

        def describe(graph):
            given = self.rig.input(graph, qkv)
            return ops.attention(given, self.cache, self.rotations, self.norm_weight, position_bias=self.bias)

        return self.rig.run(describe, rows, depth=depth)


def layers(gpu, cpu, heads, slots=SLOTS):
    both = Layer(gpu, heads), Layer(cpu, heads)
    for layer in both:
        layer.cache.grow(layer.rig.workspace, slots // PAGE)
    return both


def check(both, rows, depth):
    found, expected = (layer.attend(rows, depth) for layer in both)
    assert relative_error(found, expected) < TOLERANCE


@pytest.mark.parametrize(
    ("device", "shape"),
    [
        *((device, "ragged-window") for device in EVERYWHERE),
        ("naga-subgroups", "qwen3"),
        ("naga-portable", "wide-gated-partial"),
        ("naga-software", "llama"),
        ("tint-software", "wide-gated-partial"),
        ("naga-subgroups", "keys-as-values"),
        ("tint-portable", "biased-warming"),
    ],
    indirect=["device"],
)
def test_prompt_chunks_and_decoding_over_shuffled_pages(gpu, cpu, shape):
    both = layers(gpu, cpu, SHAPES[shape])
    pages = [7, 2, 9, 0, 5, 1, 8, 3, 6, 4]
    for rig in gpu, cpu:
        rig.map_pages(**{both[0].cache.pool: dict(enumerate(pages))})
    position = 0
    # Only in a deep cache do heads share a workgroup.
    for count, depth in [(1, 256), (29, 512), (1, 512), (32, 512), (1, 256), (1, 256), (3, 512), (1, 32_768)]:
        check(both, causal_rows([0] * count, position), depth)
        position += count
    # A kernel that ignored the page table in both its writes and its reads would still attend correctly.
    found, expected = (layer.rig.read(*layer.cache.parts.values()).astype(np.float32) for layer in both)
    assert np.flatnonzero(found.any(axis=(1, 2, 3, 4))).tolist() == sorted(pages[:2])
    assert relative_error(found, expected) < TOLERANCE


@only_on("naga-portable")
def test_a_layer_of_512_wide_heads_that_reads_anothers_cache_leaves_it_as_it_is(gpu, cpu):
    heads = Heads(8, 1, 512, 0.04, rotated=512, norm=HeadNorm(1e-6, values=True))
    writers = layers(gpu, cpu, heads)
    readers = [Layer(rig, replace(heads, kv_projections=0)) for rig in (gpu, cpu)]
    for reader, writer in zip(readers, writers, strict=True):
        reader.cache.parts = writer.cache.parts
    check(writers, causal_rows([0] * 20, 0), 256)
    stored = gpu.read(*writers[0].cache.tensors)
    # In the deep program heads share a workgroup, which must still fit the default limit on its memory.
    for rows, depth in (causal_rows([0] * 20, 0), 256), (causal_rows([0], 19), 65_536):
        check(readers, rows, depth)
    assert gpu.launches[0].constants["together"] > 1
    np.testing.assert_array_equal(gpu.read(*writers[0].cache.tensors), stored)


@only_on("naga-subgroups", "tint-portable")
def test_a_context_of_several_chunks_in_a_cache_that_grew(gpu, cpu):
    both = layers(gpu, cpu, Heads(2, 1, 32, 0.2, rotated=32, gated=True), slots=256)
    for position in range(0, 512, 128):
        if position == 256:
            for layer in both:
                layer.cache.grow(layer.rig.workspace, SLOTS // PAGE)
        check(both, causal_rows([0] * 128, position), 1024)
    check(both, causal_rows([0], 512), 1024)
    assert [launch.shader.name for launch in gpu.launches] == ["attend_decode", "attend_merge"]


@pytest.mark.parametrize(
    ("device", "heads"),
    [
        ("naga-subgroups", Heads(3, 1, 128, 0.09, rotated=128, window=300)),
        ("tint-subgroups", Heads(2, 2, 64, 0.125, rotated=0, gated=True)),
    ],
    indirect=["device"],
)
def test_the_tiled_kernel_on_a_long_prompt_beside_a_new_one(gpu, cpu, heads):
    both = layers(gpu, cpu, heads)
    for rig in gpu, cpu:
        rig.map_pages(**{heads.pool: dict(enumerate([7, 2, 9, 0, 5, 1, 8, 3, 6, 4]))})
    for position in 0, 128, 256:
        check(both, causal_rows([0] * 128, position), 512)
    check(both, np.concatenate([causal_rows([0] * 70, 384), causal_rows([0] * 21, 0, start=512)]), 512)
    assert "attend_tiled" in [launch.shader.name for launch in gpu.launches]


@only_on("naga-software")
def test_a_cache_that_is_split_by_kv_head(gpu, cpu):
    heads = Heads(30, 3, 16, 0.25, rotated=16)  # and more heads to a group than a workgroup takes
    gpu.limit(binding_bytes=2 * SLOTS * 2 * 16 * 2)
    both = layers(gpu, cpu, heads)
    assert list(both[0].cache.parts) == [range(2), range(2, 3)]
    check(both, causal_rows([0] * 9, 0), 512)
    check(both, causal_rows([0], 9), 512)


@only_on("naga-portable")
def test_sequences_that_share_a_step_do_not_see_each_other(gpu, cpu):
    heads = Heads(2, 2, 32, 0.2, rotated=0)
    rows = np.concatenate([causal_rows([0] * 5, 0), causal_rows([0] * 20, 0, start=5)])
    rows["visible"][:5] = 5  # the first sequence attends both ways
    both = layers(gpu, cpu, heads)
    check(both, rows, 256)
    alone = both[0].attend(rows[:5], 256)
    assert relative_error(both[0].attend(rows, 256)[:5], alone) < 1e-6


@only_on("naga-software")
def test_values_past_the_range_of_a_half_are_held_at_its_end(gpu, cpu):
    heads = Heads(1, 1, 8, 1.0, rotated=0)
    qkv = np.float32([[0] * 16 + [1e6, -1e6] * 4])
    for layer in layers(gpu, cpu, heads):

        def describe(graph, layer=layer):
            return ops.attention(layer.rig.input(graph, qkv), layer.cache, None)

        np.testing.assert_array_equal(layer.rig.run(describe, 1), [[65_504, -65_504] * 4])
