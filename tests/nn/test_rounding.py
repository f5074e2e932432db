"""The products that round their inputs."""

from dataclasses import replace

import numpy as np
import pytest

from pyweb.engine import tuner
from pyweb.nn import ops, wgsl
from pyweb.nn.ops import tiles
from pyweb.nn.ops.activations import silu
from pyweb.nn.ops.rounding import rounded, rounding_reference
from pyweb.weights.formats import F16, Q4TP, Q8
from pyweb.weights.quantize import encode
from tests.nn.rig import FAST_INT8, normal, only_on, to_16_bits
from tests.support import relative_error

COLS = 544  # an odd number of groups


def with_outliers(rows):
    x = normal(0, rows, COLS) * np.exp(normal(1, rows, 1))
    x[:, 5] *= 300
    x[-1, 64:] = 0
    return x


def stored(format, values):
    return format.decode(encode(format, values))


@pytest.mark.parametrize(
    ("device", "rows"), [("naga-portable", 70), ("tint-portable", 70), ("naga-portable", 29)], indirect=["device"]
)
def test_8_bits_in_splits_with_a_bias_and_a_residual(gpu, rows, monkeypatch):
    monkeypatch.setattr(tiles, "_WORTH_ROUNDING", 0)
    gpu.workspace.tuning, x = FAST_INT8, with_outliers(rows)
    weights, bias, residual = normal(2, 75, COLS), normal(3, 75), normal(4, rows, 75)
    layer = ops.Linear(gpu.matrix((Q4TP, weights[:67]), (Q8, weights[67:])), gpu.tensor(bias))
    found = gpu.run(lambda graph: ops.linear(gpu.input(graph, x), layer, residual=gpu.input(graph, residual)), rows)
    exact = np.concatenate([stored(Q4TP, weights[:67]), stored(Q8, weights[67:])])
    assert relative_error(found, rounding_reference(x, 8) @ exact.T + bias + residual) < 2e-5
    assert [launch.shader.name for launch in gpu.launches] == ["round_rows", "matmul_int8", "matmul_merge"]


@only_on("naga-portable")
def test_8_bits_gated_after_a_norm(gpu):
    gpu.workspace.tuning, x, weight = FAST_INT8, with_outliers(70), normal(2, COLS)
    gate, up = normal(3, 45, COLS) / 20, normal(4, 45, COLS) / 20
    norm = ops.RmsNorm(gpu.tensor(weight), 1e-5, offset=1.0)
    sides = ops.Linear(gpu.matrix((Q8, gate))), ops.Linear(gpu.matrix((Q4TP, up)))
    found = gpu.run(lambda graph: ops.gated(norm(gpu.input(graph, x)), *sides, "silu"), 70)
    normed = rounding_reference(x * (weight + 1), 8) / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5)
    assert relative_error(found, silu(normed @ stored(Q8, gate).T) * (normed @ stored(Q4TP, up).T)) < 2e-5
    assert [launch.shader.name for launch in gpu.launches] == ["round_rows", "matmul_int8"]


@only_on("naga-portable", "tint-portable")
def test_8_bits_before_attention_have_a_scale_for_each_16(gpu):
    gpu.workspace.tuning, x, weights = FAST_INT8, with_outliers(70), normal(2, 45, COLS)
    norm, layer = ops.RmsNorm(gpu.tensor(np.ones(COLS)), 1e-5), ops.Linear(gpu.matrix((Q4TP, weights)))
    found = gpu.run(lambda graph: ops.linear(norm(gpu.input(graph, x)), layer), 70)
    normed = rounding_reference(x, 8, fine=True) / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5)
    assert relative_error(found, normed @ stored(Q4TP, weights).T) < 2e-5


@only_on("naga-subgroups", "tint-subgroups")
@pytest.mark.parametrize(("up_format", "cols"), [(Q4TP, 4192), (Q8, COLS)])
def test_one_row_in_integers_gated_after_a_norm(gpu, up_format, cols):
    gpu.workspace.tuning, x, weight = FAST_INT8, normal(0, 1, cols), normal(2, cols)
    x[0, 5], x[0, 64:96] = 300, 0
    gate, up = normal(3, 45, cols) / 20, normal(4, 45, cols) / 20
    norm = ops.RmsNorm(gpu.tensor(weight), 1e-5)
    sides = ops.Linear(gpu.matrix((Q4TP, gate))), ops.Linear(gpu.matrix((up_format, up)))

    def product(x):
        return gpu.run(lambda graph: ops.gated(norm(gpu.input(graph, x)), *sides, "silu"), 1)

    normed = to_16_bits(x * weight) / np.sqrt((x * x).mean() + 1e-5)
    assert relative_error(product(x), silu(normed @ stored(Q4TP, gate).T) * (normed @ stored(up_format, up).T)) < 2e-5
    assert "in integers" in gpu.launches[0].why


@only_on("naga-subgroups")
def test_one_row_in_integers_keeps_a_nan(gpu):
    gpu.workspace.tuning, x, layer = FAST_INT8, normal(0, 1, 64), ops.Linear(gpu.matrix((Q8, normal(1, 8, 64))))
    x[0, 37] = np.nan
    assert np.isnan(gpu.run(lambda graph: ops.linear(gpu.input(graph, x), layer), 1)).all()


@only_on("naga-portable", "tint-portable")
def test_rounding_to_f16_keeps_numbers_past_its_range(gpu):
    x, results = with_outliers(32) * 1e4, []

    def describe(graph):
        results.append(rounded(gpu.input(graph, x), 16))
        results[0].scales.store_in(scales)
        return results[0].x

    scales = gpu.tensor(np.zeros((32, 4)))
    halves = gpu.run(describe, 32).view(np.float16).reshape(-1, 32, 32).swapaxes(0, 1).reshape(32, COLS)
    np.testing.assert_allclose(halves * gpu.read(scales)[:, :1], x, rtol=1e-3, atol=1e-2)


@only_on("naga-portable")
def test_unquantized_weights_and_an_exact_tuning_round_nothing(gpu):
    fast = replace(FAST_INT8, matrix_units_teraflops=4)
    gpu.limit(subgroup_size=8, matrix_units=True)

    def bits(tuning, *formats, rows=128):
        gpu.workspace.tuning = tuning
        weight = gpu.matrix(*((format, normal(0, 8, 64)) for format in formats))
        variant = tiles.choose_variant(gpu.graph(rows), rows, [weight])
        return 16 if variant.integers else variant.bits

    assert (bits(FAST_INT8, Q8), bits(fast, Q8), bits(fast, Q8, F16), bits(fast.exact(), Q8)) == (8, 16, 32, 32)
    assert bits(replace(FAST_INT8, int8_teraflops=0.8), Q8) == 32  # as on a GPU that only emulates the 8-bit product
    assert (bits(fast, Q8, rows=1), bits(fast, Q8, F16, rows=1), bits(fast.exact(), Q8, rows=1)) == (16, 32, 32)
    gpu.limit(subgroup_size=0, matrix_units=False)  # as when a vision tower's check leaves the portable kernels
    assert (bits(fast, Q8), bits(fast, Q8, rows=1)) == (8, 32)


@only_on("naga-subgroups")
def test_a_timing_is_kept_and_a_wrong_kernel_is_left_out(gpu, monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("PYWEB_CACHE", str(tmp_path))
    for name, value in {"_ROWS": 64, "_OUTPUTS": 64, "_COLS": 64, "_CHECKED": 64 * 64}.items():
        monkeypatch.setattr(tuner, name, value)
    gpu.limit(workgroup_bytes=16 << 10)
    device, run = gpu.device, gpu.loop.run
    assert run(tuner.recall(device.capabilities)) is None
    tuning = run(tuner.tune(device))
    assert min(tuning.cores, tuning.f32_teraflops, tuning.int8_teraflops) > 0 == tuning.matrix_units_teraflops
    assert run(tuner.recall(device.capabilities)) == tuning
    assert run(tuner.recall(replace(device.capabilities, adapter="another"))) is None
    for damaged in '{"cores": 1', '{"cores": 0}', '{"int8_teraflops": "fast"}', "[]":
        next(tmp_path.glob("notes/*")).write_text(damaged)
        assert run(tuner.recall(device.capabilities)) is None

    def spoiled(*arguments, render=wgsl.render, **constants):
        shader = render(*arguments, **constants)
        return replace(shader, source=shader.source.replace("dot4I8Packed(a.w, b.w)", "0"))

    monkeypatch.setattr(wgsl, "render", spoiled)
    assert run(tuner.tune(device)).int8_teraflops == 0
    assert "without the kernel matmul_int8" in caplog.text
