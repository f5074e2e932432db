"""An encoder's stage, against the same maths written out for each segment alone."""

import numpy as np
import pytest

from pyweb.engine import stage
from pyweb.nn import ops
from pyweb.weights.formats import F32
from tests.nn.rig import normal, only_on
from tests.support import relative_error

WIDTH = 8
KERNEL, QKV, POSITIONS = normal(0, WIDTH, WIDTH, 3) / 4, normal(1, 3 * WIDTH, WIDTH) / 3, normal(2, 700, WIDTH)


class Encoder:
    width = 4 * WIDTH

    def __init__(self, rig, convolves):
        self.cache, self.positions = ops.KvCache(ops.Heads(1, 1, WIDTH, 0.3, 0), 1024), rig.tensor(POSITIONS)
        self.kernel = convolves and ops.Linear(rig.matrix((F32, KERNEL.reshape(WIDTH, -1))))
        self.qkv = ops.Linear(rig.matrix((F32, QKV)))

    def forward(self, x):
        if self.kernel:
            x = ops.unfold(x, taps=3, stride=2, padding=1, channels_first=True)
            x = ops.linear(x, self.kernel, residual=ops.take_rows(x.graph, self.positions, by="position"))
        for _ in range(2):
            x = ops.attention(ops.linear(x, self.qkv), self.cache, None)
        return ops.unfold(x, taps=4, stride=4)


def expected(x, convolves):
    if convolves:
        padded = np.pad(x, [(1, 1), (0, 0)])
        x = sum(padded[tap:][: len(x) : 2] @ KERNEL[..., tap].T for tap in range(3)) + POSITIONS[: len(x) // 2]
    for _ in range(2):
        q, k, v = np.split(x @ QKV.T, 3, axis=1)
        weights = np.exp(q @ k.T * 0.3)
        x = weights @ v / weights.sum(axis=1, keepdims=True)
    return x.reshape(-1, 4 * WIDTH)


@only_on("naga-software")
@pytest.mark.parametrize(("convolves", "lengths"), [(True, [8, 104, 40, 200]), (False, [12, 300])])
def test_segments_are_packed_or_cut_and_each_sees_only_itself(gpu, cpu, monkeypatch, convolves, lengths):
    monkeypatch.setattr(stage, "MAX_ROWS", 256)
    x = normal(3, sum(lengths), WIDTH)
    wanted = np.concatenate([expected(segment, convolves) for segment in np.split(x, np.cumsum(lengths)[:-1])])
    for rig in gpu, cpu:
        runner = stage.Stage(rig.workspace, Encoder(rig, convolves))
        rig.loop.run(runner.run([x], lengths, first=3))
        assert relative_error(rig.loop.run(runner.read(3 + len(wanted)))[3:], wanted) < 2e-3
