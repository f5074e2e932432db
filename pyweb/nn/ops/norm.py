"""RMS and layer normalization."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyweb.nn.graph import Tensor, Value
from pyweb.nn.ops.activations import silu
from pyweb.nn.ops.teams import Teams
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
    """A norm that has not been computed yet, so that the next product can fuse it."""

    x: Value
    norm: RmsNorm

    def computed(self, residual: Value | None = None) -> Value:
        return _normalize(self.x, self.norm, residual=residual)


@dataclass(frozen=True)
class LayerNorm:
    """The RMS norm of `x` less its mean, plus a bias."""

    weight: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Value) -> Value:
        return _normalize(x, RmsNorm(self.weight, self.eps), bias=self.bias)


def gated_head_norm(x: Value, norm: RmsNorm, gates: Value, first_gate: int) -> Value:
    """Normalizes each head of `x` alone, and multiplies by the SiLU of `gates[:, first_gate:]`."""
    return _normalize(x, norm, gates=gates, first_gate=first_gate)


def norm_first_parts(x: Value, norms: Sequence[RmsNorm], zeros: Tensor) -> Value:
    """Cuts each row into parts as wide as `zeros`, normalizes part `i` with `norms[i]`, and keeps the others.

    The kernel has one weight for all the parts that it runs on, and begins at the first. So it runs on fewer parts each
    time, over its earlier results. The first run is a copy: a weight of zero, with `x` as the residual.
    """
    out = x.graph.value(*x.shape)
    if x.graph.on_cpu:
        operands = [operand for norm in norms for operand in (norm.weight, norm.eps, norm.offset)]
        x.graph.compute(out, first_parts_reference, x, *operands)
        return out
    _launch(x, RmsNorm(zeros, eps=1.0), out, residual=x)
    for count in range(len(norms), 0, -1):
        _launch(x, norms[count - 1], out, parts=count)
    return out


def _normalize(
    x: Value,
    norm: RmsNorm,
    *,
    bias: Tensor | None = None,
    residual: Value | None = None,
    gates: Value | None = None,
    first_gate: int = 0,
) -> Value:
    out = x.graph.value(*x.shape)
    if x.graph.on_cpu:
        x.graph.compute(out, norm_reference, x, norm.weight, norm.eps, norm.offset, bias, residual, gates, first_gate)
    else:
        _launch(x, norm, out, bias, residual, gates, first_gate)
    return out


def _launch(
    x: Value,
    norm: RmsNorm,
    out: Value,
    bias: Tensor | None = None,
    residual: Value | None = None,
    gates: Value | None = None,
    first_gate: int = 0,
    parts: int | None = None,
) -> None:
    graph, (width,) = x.graph, norm.weight.shape
    teams = Teams.of(graph.gpu, *(1, 1) if graph.gpu.kind == "software" else (128, 16))
    graph.launch(
        "norm",
        (parts or x.width // width, x.rows),
        {"x": x, "norm_weight": norm.weight, "bias": bias, "residual": residual, "gates": gates, "out": out},
        f"a workgroup a row: {teams}",
        teams=teams,
        cols=width,
        heads=x.width // width,
        eps=norm.eps,
        norm_offset=norm.offset,
        centered=bias is not None,
        residual=residual is not None,
        gates=gates and (first_gate, gates.width),
    )


def first_parts_reference(x: Floats, *norms: Any) -> Floats:
    """`norms` has a weight, an epsilon and an offset for each part."""
    y = x.copy()
    for part, (weight, eps, offset) in enumerate(zip(norms[::3], norms[1::3], norms[2::3], strict=True)):
        columns = slice(part * len(weight), (part + 1) * len(weight))
        y[:, columns] = norm_reference(x[:, columns], weight, eps, offset)
    return y


def norm_reference(
    x: Floats,
    weight: Floats,
    eps: float,
    offset: float,
    bias: Floats | None = None,
    residual: Floats | None = None,
    gates: Floats | None = None,
    first_gate: int = 0,
) -> Floats:
    heads = x.reshape(-1, len(weight))
    if bias is not None:
        heads = heads - heads.mean(axis=-1, keepdims=True)
    y: Floats = (heads / np.sqrt(np.mean(heads * heads, axis=-1, keepdims=True) + eps) * (offset + weight)).reshape(
        x.shape
    )
    if gates is not None:
        y *= silu(gates[:, first_gate : first_gate + x.shape[1]])
    for addend in bias, residual:
        if addend is not None:
            y += addend
    return y
