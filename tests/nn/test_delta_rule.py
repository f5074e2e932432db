from pyweb.nn import ops
from pyweb.nn.step import causal_rows
from tests.nn.rig import normal, only_on
from tests.support import relative_error

RAGGED = ops.DeltaHeads(keys=2, values=6, key_width=44, value_width=12, taps=4)
QWEN = ops.DeltaHeads(keys=1, values=1, key_width=128, value_width=128, taps=4)


def steps(rig, heads):
    """A prompt, tokens one and two at a time, and then another sequence in the same state."""
    state = ops.DeltaState(heads)
    state.grow(rig.workspace, 1)
    taps, decay = rig.tensor(normal(0, heads.channels, 1, heads.taps)), rig.tensor(normal(1, 2 * heads.values) * 2 - 2)
    norm = ops.RmsNorm(rig.tensor(normal(2, heads.value_width)), 1e-6)
    for position, count in (0, 19), (19, 1), (20, 2), (22, 1), (0, 2), (2, 1):

        def describe(graph, position=position, count=count):
            projected = rig.input(graph, normal(position + count, count, heads.projected))
            return ops.gated_head_norm(ops.delta_rule(projected, state, taps, decay), norm, projected, heads.channels)

        yield rig.run(describe, causal_rows([0] * count, position))


def check(gpu, cpu, heads):
    for found, expected in zip(steps(gpu, heads), steps(cpu, heads), strict=True):
        assert relative_error(found, expected) < 1e-4


def test_ragged_heads(gpu, cpu):
    check(gpu, cpu, RAGGED)


@only_on("naga-subgroups")
def test_qwens_heads(gpu, cpu):
    check(gpu, cpu, QWEN)
