from functools import partial

import numpy as np
import pytest

from pyweb.nn import ops
from pyweb.weights.formats import F16, F32, Q4TP, Q8
from tests.nn.rig import EVERYWHERE, normal, only_on
from tests.support import DATA, relative_error

TOLERANCE = 2e-5
ROWS = pytest.mark.parametrize("rows", [1, 35])


def scaled(seed, rows, cols):
    """Groups of very different sizes, so that a wrong scale shows."""
    return normal(seed, rows, cols) * np.exp(normal(seed + 1, rows, -(-cols // 32))).repeat(32, 1)[:, :cols] / cols**0.5


def check(gpu, cpu, describe, rows):
    found, expected = (rig.run(partial(describe, rig), rows) for rig in (gpu, cpu))
    assert relative_error(found, expected) < TOLERANCE


@pytest.mark.parametrize("tokens", [1, 5])
def test_q4tp_vectors(gpu, cpu, tokens):
    vectors = np.load(DATA / "q4tp.npz")
    rows, cols = vectors["shape"].tolist()
    sizes = Q4TP.row_bytes(cols)
    pieces = np.split(vectors["packed"], np.cumsum([rows * size for size in sizes.values()])[:-1])
    planes = {name: piece.reshape(rows, -1) for name, piece in zip(sizes, pieces, strict=True)}
    for rig in gpu, cpu:
        layer = ops.Linear(rig.packed(cols, (Q4TP, planes)))
        found = rig.run(lambda graph: ops.linear(rig.input(graph, vectors["x"][:tokens]), layer), tokens)  # noqa: B023
        assert relative_error(found, vectors["y"][:tokens]) < 1e-5


@ROWS
def test_a_norm_then_a_different_format_in_each_segment(gpu, cpu, rows):
    def describe(rig, graph):
        weight = rig.matrix((Q4TP, scaled(0, 67, 352)), (Q8, scaled(2, 13, 352)), (F16, scaled(4, 5, 352)))
        norm = ops.RmsNorm(rig.tensor(normal(6, 352)), 1e-5, offset=1.0)
        return ops.linear(norm(rig.input(graph, normal(7, rows, 352))), ops.Linear(weight, rig.tensor(normal(8, 85))))

    check(gpu, cpu, describe, rows)
    assert len(gpu.launches) == (1 if rows == 1 else 2)


def check_skinny(gpu, cpu, describe, bucket, counts):
    """One program must serve any number of rows up to its bucket, with no dispatch for the norm."""
    for rows in counts:
        found, expected = (rig.run(partial(describe, rig, rows), rows, bucket) for rig in (gpu, cpu))
        assert relative_error(found, expected) < TOLERANCE, rows
        assert {launch.shader.name for launch in gpu.launches} == {"matmul_skinny"}


def uneven(seed, rows, cols):
    """Rows of very different sizes, so that a norm taken from the wrong row shows."""
    return normal(seed, rows, cols) * np.exp(normal(seed + 1, rows, 1))


@pytest.mark.parametrize(
    ("device", "bucket"),
    [("naga-subgroups", 32), ("naga-portable", 4), ("tint-subgroups", 8)],
    indirect=["device"],
)
def test_a_few_rows_with_a_norm_three_formats_a_bias_and_a_residual(gpu, cpu, bucket):
    def describe(rig, rows, graph):
        weight = rig.matrix((Q4TP, scaled(0, 67, 608)), (Q8, scaled(2, 13, 608)), (F16, scaled(4, 5, 608)))
        x = ops.RmsNorm(rig.tensor(normal(6, 608)), 1e-5, offset=1.0)(rig.input(graph, uneven(7, rows, 608)))
        residual = rig.input(graph, normal(9, rows, 85))
        return ops.linear(x, ops.Linear(weight, rig.tensor(normal(8, 85))), residual=residual)

    check_skinny(gpu, cpu, describe, bucket, [2, bucket // 2 + 1, bucket])


@pytest.mark.parametrize(("device", "bucket"), [("naga-subgroups", 16), ("tint-subgroups", 4)], indirect=["device"])
def test_a_few_rows_gated_with_a_width_that_is_no_multiple_of_four(gpu, cpu, bucket):
    def describe(rig, rows, graph):
        gate, up = (
            ops.Linear(rig.matrix((format, scaled(i, 45, 51))), rig.tensor(normal(i, 45)))
            for i, format in ((0, F16), (2, F32))
        )
        x = ops.RmsNorm(rig.tensor(normal(4, 51)), 1e-6)(rig.input(graph, uneven(5, rows, 51)))
        return ops.gated(x, gate, up, "silu")

    check_skinny(gpu, cpu, describe, bucket, [2, bucket - 1])


@pytest.mark.parametrize(
    ("device", "outputs", "tile"),
    [("naga-subgroups", 1501, (8, 8)), ("tint-portable", 1501, (8, 8)), ("naga-subgroups", 21, (4, 32))],
    indirect=["device"],
)
def test_a_few_rows_in_the_narrowest_and_the_widest_teams(gpu, cpu, outputs, tile):
    if tile == (4, 32):
        gpu.limit(subgroup_size=0)  # A software adapter's subgroups are narrower than such a team.

    def describe(rig, rows, graph):
        gate, up = (ops.Linear(rig.matrix((Q4TP, scaled(i, outputs, 288)))) for i in (0, 2))
        x = ops.RmsNorm(rig.tensor(normal(4, 288)), 1e-6)(rig.input(graph, uneven(5, rows, 288)))
        return ops.gated(x, gate, up, "silu")

    check_skinny(gpu, cpu, describe, 32, [11])
    variant = gpu.launches[0].constants["tile"]
    assert (variant.tokens, variant.teams.lanes) == tile


@only_on("naga-subgroups", "tint-portable")
def test_a_few_long_rows_with_no_norm(gpu, cpu):
    def describe(rig, rows, graph):
        layer = ops.Linear(rig.matrix((Q4TP, scaled(2, 9, 9760))))
        return ops.linear(rig.input(graph, normal(0, rows, 9760)), layer, activation="gelu")

    check_skinny(gpu, cpu, describe, 8, [5])


@pytest.mark.parametrize(
    ("device", "rows"),
    [*((device, 1) for device in EVERYWHERE), ("naga-portable", 70), ("tint-portable", 70), ("naga-software", 70)],
    indirect=["device"],
)
def test_gated_with_a_width_that_is_no_multiple_of_four(gpu, cpu, rows):
    def describe(rig, graph):
        gate, up = (ops.Linear(rig.matrix((F16, scaled(i, 45, 51))), rig.tensor(normal(i, 45))) for i in (0, 2))
        return ops.gated(
            ops.RmsNorm(rig.tensor(normal(4, 51)), 1e-6)(rig.input(graph, normal(5, rows, 51))), gate, up, "silu"
        )

    check(gpu, cpu, describe, rows)


@only_on("naga-software", "naga-subgroups", "tint-portable")
@ROWS
def test_rows_longer_than_workgroup_memory_with_a_residual(gpu, cpu, rows):
    def describe(rig, graph):
        x, residual = rig.input(graph, normal(0, rows, 9760)), rig.input(graph, normal(1, rows, 9))
        return ops.linear(x, ops.Linear(rig.matrix((Q4TP, scaled(2, 9, 9760)))), residual=residual)

    check(gpu, cpu, describe, rows)
    split = rows > 1 and gpu.device.capabilities.kind == "hardware"
    assert (gpu.launches[-1].shader.name == "matmul_merge") == split


@only_on("naga-software", "naga-portable")
def test_sides_that_are_split_at_different_rows_over_several_dispatches(gpu, cpu):
    gpu.limit(binding_bytes=9000)

    def describe(rig, graph):
        gate, up = ops.Linear(rig.matrix((Q4TP, scaled(0, 300, 96)))), ops.Linear(rig.matrix((Q8, scaled(2, 300, 96))))
        return ops.gated(rig.input(graph, normal(4, 1, 96)), gate, up, "silu")

    check(gpu, cpu, describe, 1)
    assert len(gpu.launches) == 2


@only_on("naga-subgroups", "tint-subgroups")
@pytest.mark.parametrize(("rows", "outputs"), [(1, 4099), (1, 16_387), (65, 16_381)])
def test_the_tiles_for_many_outputs(gpu, cpu, rows, outputs):
    def describe(rig, graph):
        layer = ops.Linear(rig.matrix((Q4TP, scaled(0, outputs, 32))))
        return ops.linear(rig.input(graph, normal(2, rows, 32)), layer)

    check(gpu, cpu, describe, rows)
    assert gpu.launches[0].constants["tile"].tokens == (128 if rows > 1 else 1)


@only_on("naga-subgroups", "tint-software")
def test_scales_that_are_subnormal_in_f16(gpu, cpu):
    """Real files have them, and WGSL would let a GPU read them as zero."""

    def describe(rig, graph):
        return ops.linear(rig.input(graph, normal(0, 1, 64)), ops.Linear(rig.matrix((Q8, normal(1, 2, 64) / 1000))))

    check(gpu, cpu, describe, 1)


@only_on("naga-software")
@pytest.mark.parametrize(
    ("format", "cols", "plane", "fetched"),
    # Floats are fetched in whole groups of 32, and a q4tp code with the byte after it.
    [(F32, 33, "values", 256), (F16, 33, "values", 128), (Q4TP, 512, "codes", 11)],
    ids=["f32", "f16", "q4tp"],
)
def test_all_that_is_fetched_for_the_last_row_is_in_bounds(gpu, format, cols, plane, fetched):
    gpu.limit(binding_bytes=128 * sum(format.row_bytes(cols).values()))
    for part in gpu.matrix((format, normal(0, 128, cols))).parts:
        assert part.source(part.stop - 1).plane(plane).offset + fetched <= part.tensor.nbytes


@only_on("naga-subgroups", "tint-software")
@pytest.mark.parametrize(("activation", "rows"), [("silu", 1), ("gelu", 1), ("gelu_pytorch_tanh", 1), ("silu", 3)])
def test_large_numbers_stay_exact(gpu, cpu, activation, rows):
    """A norm's input of 800, sums past f16's range, and an activation of a hundred either way."""

    def layer(rig, weight):
        return ops.Linear(rig.matrix((F16, np.float32([[weight] * 64, [-weight] * 64]))))

    def activated(rig, graph):
        x = ops.RmsNorm(rig.tensor(np.ones(64)), 1e-6)(rig.input(graph, np.full((rows, 64), 800)))
        return ops.linear(x, layer(rig, 100 / 64), activation=activation)

    def summed(rig, graph):
        x, residual = rig.input(graph, np.full((rows, 64), 800)), rig.input(graph, np.full((rows, 2), 100_000))
        return ops.linear(x, layer(rig, 4), residual=residual)

    for rig in gpu, cpu:
        np.testing.assert_allclose(rig.run(partial(activated, rig), rows), [[100, 0]] * rows, atol=1e-3)
        np.testing.assert_array_equal(rig.run(partial(summed, rig), rows), [[304_800, -104_800]] * rows)
