from functools import partial

import numpy as np
import pytest

from pyweb.errors import Unsupported
from pyweb.nn import ops
from pyweb.weights.formats import F32, Q4TP, Q8
from tests.nn.rig import FAST_INT8, normal, only_on
from tests.support import relative_error

HIDDEN, INNER = 96, 32


def layer(rig, count, chosen, router, normalized=True):
    def stack(seed, format, rows, cols):
        return ops.Linear(rig.matrix((format, normal(seed, count * rows, cols) / cols**0.5), experts=count))

    sides = stack(1, Q4TP, INNER, HIDDEN), stack(2, Q8, INNER, HIDDEN), stack(3, Q4TP, HIDDEN, INNER)
    return ops.Experts(ops.Linear(rig.matrix((F32, router))), *sides, "silu", chosen, normalized)


def check(gpu, cpu, rows, bucket, count, chosen, router, normalized=True, tolerance=2e-5):
    def describe(rig, graph):
        x = rig.input(graph, normal(4, rows, HIDDEN) + 0.5)
        shared = rig.input(graph, normal(5, rows, HIDDEN)) if len(router) > count else None
        normed = ops.RmsNorm(rig.tensor(1 + normal(6, HIDDEN) / 4), 1e-5)(x)
        return ops.mix_experts(normed, layer(rig, count, chosen, router, normalized), shared, residual=x)

    found, expected = (rig.run(partial(describe, rig), rows, bucket) for rig in (gpu, cpu))
    assert relative_error(found, expected) < tolerance
    return [launch for launch in gpu.launches if launch.constants.get("choices_per_input")]


@pytest.mark.parametrize(
    ("device", "rows", "bucket", "kernel"),
    [
        ("naga-subgroups", 1, 1, "matvec"),
        ("tint-subgroups", 3, 4, "matvec"),
        ("naga-portable", 29, 32, "matmul_skinny"),
        ("tint-subgroups", 9, 16, "matmul_skinny"),
        ("naga-subgroups", 101, 128, "matmul"),
        ("tint-portable", 128, 128, "matmul"),
        ("naga-software", 1, 1, "matmul_plain"),
        ("tint-software", 29, 32, "matmul_plain"),
    ],
    indirect=["device"],
)
def test_each_kernel_with_one_expert_that_every_row_chooses_and_one_that_none_does(gpu, cpu, rows, bucket, kernel):
    router = normal(0, 8, HIDDEN) / 8
    router[2] += 0.2
    router[5] -= 0.5
    products = check(gpu, cpu, rows, bucket, 7, 3, router, normalized=rows % 2 == 1)
    assert [launch.shader.name for launch in products] == [kernel] * 2


@only_on("naga-portable")
def test_with_8_bit_inputs(gpu, cpu):
    gpu.workspace.tuning = FAST_INT8
    products = check(gpu, cpu, 70, 128, 7, 3, normal(0, 7, HIDDEN) / 8, tolerance=1e-2)
    assert [launch.shader.name for launch in products] == ["matmul_int8"] * 2


@only_on("naga-subgroups")
def test_a_few_rows_in_integers(gpu, cpu):
    gpu.workspace.tuning = FAST_INT8
    products = check(gpu, cpu, 3, 4, 7, 3, normal(0, 7, HIDDEN) / 8, tolerance=1e-4)
    assert ["in integers" in launch.why for launch in products] == [True] * 2


@only_on("naga-software")
def test_many_experts_in_more_buffers_than_a_dispatch_can_bind(gpu, cpu):
    gpu.limit(binding_bytes=400_000)
    assert len(check(gpu, cpu, 20, 32, 270, 5, normal(0, 270, HIDDEN) / 8)) > 2


@only_on("naga-software")
def test_of_experts_with_equal_logits_the_first_are_chosen(gpu, cpu):
    check(gpu, cpu, 1, 1, 7, 3, np.zeros((8, HIDDEN), np.float32))


@only_on("naga-software")
def test_an_expert_that_no_buffer_holds_is_refused(gpu):
    gpu.limit(binding_bytes=8000)
    with pytest.raises(Unsupported, match="128 rows of 96 weights in q8 do not fit"):
        gpu.matrix((Q8, normal(0, 256, 96)), experts=2)
