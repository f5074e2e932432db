import numpy as np
import pytest

from pyweb import ops
from pyweb.step import causal_rows
from pyweb.weights.formats import F16, Q4TP, Q8
from tests.kernels.rig import normal, only_on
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
def test_take_rows_takes_the_last_row_of_a_step(gpu, cpu):
    x = normal(0, 11, 70)
    for rig in gpu, cpu:
        found = rig.run(lambda graph, rig=rig: ops.take_rows(rig.input(graph, x), 4), 11, kept=1)
        np.testing.assert_array_equal(found, x[-1:])
