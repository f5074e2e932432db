"""RMS normalization."""

from dataclasses import dataclass

import numpy as np

from pyweb.graph import Tensor, Value, ceil_div
from pyweb.ops.teams import Teams
from pyweb.weights.formats import Floats


@dataclass(frozen=True)
class RmsNorm:
    """`x / sqrt(mean(x ** 2) + eps) * (offset + weight)`"""

    weight: Tensor
    eps: float
    offset: float = 0.0

    def __call__(self, x: Value) -> "Normed":
        assert self.weight.shape == (x.width,)
        return Normed(x, self)


@dataclass(frozen=True)
class Normed:
    """A norm that has not been computed yet, so that the product after it can do it on the way."""

    x: Value
    norm: RmsNorm

    def computed(self) -> Value:
        x, norm, graph = self.x, self.norm, self.x.graph
        out = graph.value(*x.shape)
        if graph.on_cpu:
            graph.compute(out, rms_norm_twin, x, norm.weight, norm.eps, norm.offset)
            return out
        teams = Teams.of(graph.gpu, 64, 1 if graph.gpu.kind == "software" else 32)
        graph.launch(
            "rms_norm",
            (ceil_div(x.rows, teams.count),),
            {"x": x, "norm_weight": norm.weight, "out": out},
            str(teams),
            teams=teams,
            cols=x.width,
            eps=norm.eps,
            norm_offset=norm.offset,
        )
        return out


def rms_norm_twin(x: Floats, weight: Floats, eps: float, offset: float) -> Floats:
    normed: Floats = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * (offset + weight)
    return normed
