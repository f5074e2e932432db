import dataclasses

import numpy as np
import pytest

from pyweb.nn import ops
from pyweb.nn.ops import Heads
from pyweb.nn.ops.attention import round_to_q8
from pyweb.nn.step import causal_rows
from tests.nn.rig import normal, only_on
from tests.nn.test_attention import SHAPES, check, layers


def test_the_error_is_a_step_of_each_octets_own_scale():
    octets = normal(0, 4000, 8) * np.float32(np.geomspace(1e-4, 1e4, 4000))[:, None]
    step = np.abs(octets).max(axis=1, keepdims=True) / 127
    errors = (round_to_q8(octets) - octets) / step
    assert np.abs(errors).max() <= 1 + 1 / 8  # The scale has three bits of fraction.
    assert abs(errors.mean()) < 0.01
    assert not round_to_q8(np.zeros((1, 8), np.float32)).any()


@pytest.mark.parametrize(
    ("device", "shape"),
    [("naga-subgroups", "qwen3"), ("naga-software", "ragged-window"), ("tint-portable", "ragged-window")],
    indirect=["device"],
)
def test_prompt_chunks_and_decoding(gpu, cpu, shape):
    both, position = layers(gpu, cpu, dataclasses.replace(SHAPES[shape], kv_cache="q8")), 0
    for count in 30, 1, 32, 1, 3:
        check(both, causal_rows([0] * count, position), 512)
        position += count


@only_on("naga-software", "tint-software")
def test_the_kernels_round_as_the_reference_does_at_every_magnitude(gpu, cpu):
    """A first token attends only to itself, so its output is its value as the cache keeps it."""
    heads = Heads(8, 8, 64, 1.0, rotated=0, kv_cache="q8")
    qkv = np.zeros((1, heads.projected), np.float32)
    qkv[0, -512:] = (normal(0, 64, 8) * np.float32([0, *np.geomspace(1e-7, 1e6, 63)])[:, None]).ravel()

    def attend(layer):
        return layer.rig.run(lambda graph: ops.attention(layer.rig.input(graph, qkv), layer.cache, None), 1)

    np.testing.assert_allclose(*map(attend, layers(gpu, cpu, heads)), rtol=1e-5)
