import numpy as np
import pytest

from pyweb.errors import Unsupported
from pyweb.nn import ops
from pyweb.nn.graph import Graph, Tensor
from pyweb.nn.step import causal_rows
from pyweb.weights.formats import F16, Q4TP, Q8
from tests.nn.rig import normal, only_on
from tests.support import relative_error


@only_on("naga-portable", "tint-portable")
@pytest.mark.parametrize(("format", "cols"), [(Q4TP, 96), (Q8, 96), (F16, 51)], ids=["q4tp", "q8", "f16"])
def test_embed_from_a_split_table(gpu, cpu, format, cols):
    gpu.limit(binding_bytes=20_000)
    rows = causal_rows([0, 399, 255, 256, 7], 0)

    def run(rig):
        return rig.run(lambda graph: ops.embed(graph, rig.matrix((format, normal(0, 400, cols))), scale=2.5), rows)

    assert relative_error(run(gpu), run(cpu)) < 1e-5
    assert len(gpu.launches) > 1


@only_on("naga-portable", "tint-portable")
def test_take_rows_takes_those_that_the_tokens_name(gpu, cpu):
    x, wanted = normal(0, 11, 70), [10, 0, 4]
    for rig in gpu, cpu:
        found = rig.run(lambda graph, rig=rig: ops.take_rows(graph, rig.tensor(x)), causal_rows(wanted, 0), bucket=4)
        np.testing.assert_array_equal(found, x[wanted])


@only_on("naga-portable", "tint-portable")
def test_copy_page_changes_only_its_target(gpu, cpu):
    # Random bits, since a page of halves may look like floats that are not numbers.
    pages = np.random.default_rng(0).integers(0, 2**16, (5, 3, 184), np.uint16)
    for rig in gpu, cpu:
        stored = rig.workspace.allocate(Tensor(pages.shape, np.float16), pages.tobytes())
        order = rig.workspace.allocate(Tensor((2,), np.uint32), np.uint32([3, 1]).tobytes())
        graph = Graph(rig.workspace, rig.step, 1, 0)
        ops.copy_page(graph, stored, order)
        np.testing.assert_array_equal(rig.read(stored, [rig.link(graph)]).view(np.uint16), pages[[0, 3, 2, 3, 4]])


def test_layer_norm_of_embeddings_with_positions_then_an_rms_norm_and_a_residual(gpu, cpu):
    def run(rig):
        def describe(graph):
            table, positions = rig.matrix((F16, normal(0, 9, 530) + 50)), rig.tensor(normal(1, 8, 530))
            x = ops.embed(graph, table, positions=positions, segments=[rig.tensor(normal(i, 1, 530)) for i in (2, 5)])
            weight = rig.tensor(normal(3, 530))
            x = ops.LayerNorm(weight, rig.tensor(normal(4, 530)), 1e-12)(x)
            return ops.RmsNorm(weight, 1e-6, offset=1.0)(x).computed(residual=x)

        return rig.run(describe, causal_rows([8, 9 + 0, 9 + 3], 5))

    assert relative_error(run(gpu), run(cpu)) < 1e-5


def test_norms_of_uneven_parts_and_of_heads_and_a_scaled_residual(gpu, cpu):
    def run(rig):
        def describe(graph):
            given = rig.input(graph, normal(0, 3, 720) * np.linspace(1, 9, 720))
            x = ops.norm_first_parts(given, ops.RmsNorm(rig.tensor(normal(1, 590)), 1e-6), (530, 60))
            x = ops.head_norm(x, ops.RmsNorm(rig.tensor(normal(2, 240)), 1e-6), residual=x)
            return ops.RmsNorm(rig.tensor(normal(3, 720)), 1e-6)(x).computed(x, scale=rig.tensor(np.float32([0.3])))

        return rig.run(describe, 3)

    assert relative_error(run(gpu), run(cpu)) < 1e-5


@only_on("naga-portable", "tint-portable")
def test_multiplying_by_some_columns_and_soft_capping(gpu, cpu):
    x, factors = normal(0, 3, 70) * 30, normal(1, 3, 200)
    x[0, :3] = 1e30, -1e30, np.nan
    for rig in gpu, cpu:

        def describe(graph, rig=rig):
            return ops.soft_cap(ops.multiply(rig.input(graph, x), rig.input(graph, factors), first=90), 30.0)

        np.testing.assert_allclose(rig.run(describe, 3), 30 * np.tanh(x * factors[:, 90:160] / 30), atol=1e-4)


@only_on("naga-portable", "tint-portable")
def test_sum_rows(gpu, cpu):
    x, spans = normal(0, 11, 70), np.zeros((32, 2), np.uint32)
    spans[:3] = (0, 4), (10, 11), (5, 9)
    for rig in gpu, cpu:
        stored = rig.workspace.allocate(Tensor(spans.shape, np.uint32), spans.tobytes())
        found = rig.run(lambda graph, rig=rig, stored=stored: ops.sum_rows(rig.input(graph, x), stored), 11)
        np.testing.assert_allclose(found[:4], [x[:4].sum(0), x[10], x[5:9].sum(0), np.zeros(70)], atol=1e-5)


@only_on("naga-portable")
def test_a_grid_over_webgpus_limit_is_refused_and_one_at_the_limit_runs(gpu):
    def take(width):
        x = normal(0, 1, width)
        return gpu.run(lambda graph: ops.take_rows(graph, gpu.tensor(x)), 1), x

    np.testing.assert_array_equal(*take(65_535 * 64))
    with pytest.raises(Unsupported, match="take_rows would need 65,536 workgroups"):
        take(65_535 * 64 + 1)
