"""DASH's kernels, against the original implementation's vectors and against their references."""

import itertools

import numpy as np
import pytest

from pyweb.nn import ops
from pyweb.nn.step import PAGE, causal_rows
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import F16
from tests.nn.rig import normal, only_on
from tests.support import DATA, relative_error


class Layer:
    def __init__(self, rig, dash, heads, qk_proj, vectors, slots=1024):
        angles = np.outer(np.arange(slots), dash.theta ** -(np.arange(0, dash.width, 2) / dash.width))
        rotations = rig.tensor(np.stack([np.cos(angles), np.sin(angles)], axis=-1))
        self.project = ops.Linear(rig.matrix((F16, qk_proj.astype(np.float32))))
        self.rig, self.cache = rig, ops.KvCache(heads, slots)
        self.router = ops.DashRouter(dash, rig.tensor(vectors), rotations)
        self.router.grow(rig.workspace, slots // PAGE)

    def route(self, graph, x):
        return ops.dash_route(ops.linear(self.rig.input(graph, x), self.project), self.router)

    def attend(self, x, qkv, start, stop):
        """The read sets and the outputs of those rows."""
        rig, blocks = self.rig, self.rig.tensor(np.zeros((128, self.router.dash.top_k, 2)))
        if not self.cache.parts:
            self.cache.grow(rig.workspace, self.cache.slots // PAGE)

        def describe(graph):
            reads = self.route(graph, x[start:stop])
            reads.blocks.store_in(blocks)
            return ops.attention(rig.input(graph, qkv[start:stop]), self.cache, None, None, reads)

        out = rig.run(describe, causal_rows([0] * (stop - start), start), 1 if stop - start == 1 else 128, depth=1024)
        return rig.read(blocks)[: stop - start], out


def run(layer, x, qkv, cuts):
    steps = [layer.attend(x, qkv, start, stop) for start, stop in itertools.pairwise(cuts)]
    return (np.concatenate(part) for part in zip(*steps, strict=True))


@only_on("naga-software", "naga-subgroups")
def test_dash_vectors(gpu, cpu):
    given = np.load(DATA / "dash.npz")
    sizes = {name: int(given[name]) for name in ("block", "top_k", "local_blocks")}
    dash = DashConfig(width=128, sink_blocks=0, theta=float(given["theta"]), eps=float(given["eps"]), **sizes)
    vectors = np.hstack([given[name] for name in ("q_norm", "k_norm", "head_cls", "idx_scale", "floor", "sigma")])
    qkv = np.hstack([given[name].reshape(900, -1) for name in "qkv"])
    for rig in gpu, cpu:
        layer = Layer(rig, dash, ops.Heads(2, 2, 32, 32**-0.5, rotated=0), given["qk_proj"], vectors)
        # Chunks that end inside blocks, and then single tokens across a block's end.
        chosen, out = run(layer, given["x"], qkv, [*range(0, 890, 127), *range(890, 901)])
        np.testing.assert_array_equal(chosen[..., 0], given["blocks"])
        assert relative_error(chosen[..., 1], given["prior"]) < 5e-3
        assert relative_error(out, given["out"].reshape(900, -1)) < 5e-3


RAGGED = DashConfig(width=20, block=16, top_k=3, local_blocks=1, sink_blocks=1)
VECTORS = np.hstack([normal(1, 60) / 2, [2.0, 1e-3, 1.5]])


@only_on("naga-portable", "tint-subgroups", "tint-software")
def test_grouped_heads_and_a_sink_after_the_cache_is_cut_inside_a_block(gpu, cpu):
    heads, results = ops.Heads(4, 2, 12, 0.3, rotated=0), []
    for rig in gpu, cpu:
        layer = Layer(rig, RAGGED, heads, normal(0, 40, 32), VECTORS)
        layer.attend(normal(2, 100, 32), normal(3, 100, heads.projected), 0, 100)
        results.append([*run(layer, normal(4, 100, 32), normal(5, 100, heads.projected), [40, 95, 96, 97])])
    (chosen, out), (expected_chosen, expected_out) = results
    np.testing.assert_array_equal(chosen[..., 0], expected_chosen[..., 0])
    assert (chosen[:, 0] == 0).all()
    assert relative_error(chosen[..., 1], expected_chosen[..., 1]) < 1e-3
    assert relative_error(out, expected_out) < 2e-3


@only_on("naga-portable", "naga-software")
@pytest.mark.parametrize("tied", [False, True])
def test_choosing_among_the_blocks_of_131072_positions(gpu, cpu, tied):
    dash, results = DashConfig(width=4), []
    summaries = normal(0, 4096, 4)
    for rig in gpu, cpu:
        layer = Layer(rig, dash, None, normal(1, 8, 32), np.hstack([normal(2, 12), [3, 1e-4, 2]]), slots=131_072)
        values = np.ones_like(summaries) if tied else summaries
        rig.device.write(layer.router.summaries.buffer, 0, values.tobytes())

        def describe(graph, layer=layer):
            return layer.route(graph, normal(3, 1, 32)).blocks

        results.append(rig.run(describe, causal_rows([0], 131_070), depth=131_072).reshape(-1, 2))
    found, expected = results
    assert found[:, 0].tolist() == expected[:, 0].tolist()
    assert (found[:, 0].tolist() == list(range(12))) == tied
    np.testing.assert_allclose(found[:, 1], expected[:, 1], atol=2e-3)
