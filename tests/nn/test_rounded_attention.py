"""A long prompt's attention with its distant positions in 8 bits, against the unrounded reference."""

from dataclasses import replace

import numpy as np
import pytest

from pyweb.nn import ops
from pyweb.nn.ops import Heads, attention_kernels
from pyweb.nn.ops.attention_kernels import NEAR, UNROUNDED_DEPTH, can_round
from pyweb.nn.step import PAGE, USUAL_ROWS, causal_rows
from tests.nn.rig import FAST_INT8, normal, only_on

NARROW, WIDE = Heads(3, 1, 64, 0.125, rotated=0), Heads(4, 2, 128, 0.09, rotated=0, gated=True)
PAGES = [7, 2, 9, 0, 15, 11, 5, 1, 13, 8, 3, 14, 6, 4, 12, 10]
# Each of four operands is rounded with an error of about 0.7% of its size.
TOLERANCE = 3e-2


@pytest.fixture(autouse=True)
def several_pages_in_a_chunk(monkeypatch):
    monkeypatch.setattr(attention_kernels, "MAX_DISTANT_CHUNKS", 2)


def row_errors(gpu, cpu, heads, steps):
    """Runs pairs of rows and their projections, and returns the relative error of each row of the last."""
    results = []
    for rig in gpu, cpu:
        rig.workspace.tuning = FAST_INT8
        rig.map_pages(full=dict(enumerate(PAGES)))
        (cache := ops.KvCache(heads, len(PAGES) * PAGE)).grow(rig.workspace, len(PAGES))
        for rows, qkv in steps:

            def describe(graph, rig=rig, qkv=qkv, cache=cache):
                return ops.attention(rig.input(graph, qkv), cache, None, may_round=True)

            result = rig.run(describe, rows, USUAL_ROWS, 2 * UNROUNDED_DEPTH)
        results.append(result)
    assert "attend_int8" in [launch.shader.name for launch in gpu.launches]
    found, expected = results
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


@only_on("naga-subgroups")
@pytest.mark.parametrize("heads", [NARROW, replace(NARROW, kv_cache="q8"), WIDE], ids=["64", "64 in q8", "128"])
def test_three_sequences_in_one_step(gpu, cpu, heads):
    """The second begins in the middle of a page, where the first ends. The third has only near positions."""
    if heads is WIDE and not can_round(heads, gpu.device.capabilities):
        pytest.skip("this needs the subgroups and the workgroup memory of a hardware GPU")
    earlier = [causal_rows([0] * 470, 0), causal_rows([0] * 330, 0, start=500)]
    together = [causal_rows([0] * 30, 470), causal_rows([0] * 75, 330, start=500), causal_rows([0] * 21, 0, start=960)]
    steps = [(rows, normal(len(rows), len(rows), heads.projected)) for rows in (*earlier, np.concatenate(together))]
    errors = row_errors(gpu, cpu, heads, steps)
    assert errors[:105].max() < TOLERANCE
    assert errors[105:].max() < 2e-3


@only_on("naga-subgroups")
@pytest.mark.parametrize("oddity", ["large key channels", "constant key channels", "a sink", "a rare channel", "zeros"])
def test_what_real_heads_have_costs_no_precision(gpu, cpu, oddity):
    qkv = normal(0, 500, NARROW.projected)
    queries, keys, values = qkv.reshape(500, -1, 64)[:, :3], qkv[:, 192:256], qkv[:, 256:]
    if oddity == "large key channels":
        queries[..., 30:32] /= 40
        keys[:, 30:32] *= 40
    elif oddity == "constant key channels":
        queries[..., 30:32] += 3
        keys[:, 30:32] += 100
    elif oddity == "a sink":  # The first position takes most of the attention, and has next to no value.
        queries[..., 0] = 8
        keys[:, 0], keys[0, 0] = keys[:, 0] / 8, 9
        values[0] *= 1e-3
    elif oddity == "a rare channel":  # Only one key has it, which the queries look for and the sample misses.
        keys[:, 5], keys[101, 5] = 0, 1
        queries[:] = queries / 2 + keys[101] * 0.8
    else:
        queries[..., :8] = keys[:, 4:12] = values[1:100] = 0
    errors = row_errors(gpu, cpu, NARROW, [(causal_rows([0] * 500, 0), qkv)])
    assert errors[:NEAR].max() < 2e-3
    assert errors.max() < TOLERANCE


@only_on("tint-subgroups")
def test_it_compiles_in_chromium(gpu):
    """The software adapter's subgroups are too narrow to run it there."""
    gpu.limit(subgroup_size=8)
    gpu.workspace.tuning = FAST_INT8
    (cache := ops.KvCache(NARROW, PAGE)).grow(gpu.workspace, 1)
    graph = gpu.graph(USUAL_ROWS, 2 * UNROUNDED_DEPTH)
    ops.attention(gpu.input(graph, normal(0, 1, NARROW.projected)), cache, None, may_round=True)
    gpu.link(graph)
    assert "attend_int8" in [launch.shader.name for launch in gpu.launches]
