"""RMS and layer normalization."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import accumulate, pairwise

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

    def computed(self, residual: Value | None = None, scale: Tensor | None = None) -> Value:
        """`(norm(x) + residual) * scale`, where `scale` holds one number."""
        return _normalize(self.x, self.norm, residual=residual, scale=scale)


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


def head_norm(x: Value, norm: RmsNorm, residual: Value) -> Value:
    """Normalizes each head of `x` alone, and adds `residual`."""
    return _normalize(x, norm, residual=residual)


def norm_first_parts(x: Value, norm: RmsNorm, widths: tuple[int, ...]) -> Value:
    """Normalizes each of a row's first parts alone, and keeps the rest. `norm` has the parts' weights side by side."""
    assert norm.weight.shape == (sum(widths),)
    out, cuts = x.graph.value(*x.shape), (0, *accumulate(widths))
    if x.graph.on_cpu:
        x.graph.compute(out, first_parts_reference, x, norm.weight, norm.eps, norm.offset, cuts)
    else:
        _launch(x, norm, len(cuts), {"out": out}, cuts=(*cuts, x.width), gates=None)
    return out


def _normalize(
    x: Value,
    norm: RmsNorm,
    *,
    bias: Tensor | None = None,
    residual: Value | None = None,
    gates: Value | None = None,
    first_gate: int = 0,
    scale: Tensor | None = None,
) -> Value:
    out = x.graph.value(*x.shape)
    if x.graph.on_cpu:
        operands = norm.weight, norm.eps, norm.offset, bias, residual, gates, first_gate, scale
        x.graph.compute(out, norm_reference, x, *operands)
    else:
        tensors = {"bias": bias, "residual": residual, "gates": gates, "scale": scale, "out": out}
        _launch(x, norm, x.width // norm.weight.shape[0], tensors, cuts=None, gates=gates and (first_gate, gates.width))
    return out


def _launch(x: Value, norm: RmsNorm, parts: int, tensors: dict[str, Tensor | None], **constants: Hashable) -> None:
    teams = Teams.of(x.graph.gpu, *(1, 1) if x.graph.gpu.kind == "software" else (128, 16))
    x.graph.launch(
        "norm",
        (parts, x.rows),
        tensors | {"x": x, "norm_weight": norm.weight},
        f"a workgroup a row: {teams}",
        teams=teams,
        width=x.width,
        weights=norm.weight.shape[0],
        eps=norm.eps,
        norm_offset=norm.offset,
        **{name: tensors.get(name) is not None for name in ("bias", "residual", "scale")},
        **constants,
    )


def first_parts_reference(x: Floats, weight: Floats, eps: float, offset: float, cuts: tuple[int, ...]) -> Floats:
    parts = [norm_reference(x[:, first:stop], weight[first:stop], eps, offset) for first, stop in pairwise(cuts)]
    return np.hstack([*parts, x[:, cuts[-1] :]])


def norm_reference(
    x: Floats,
    weight: Floats,
    eps: float,
    offset: float,
    bias: Floats | None = None,
    residual: Floats | None = None,
    gates: Floats | None = None,
    first_gate: int = 0,
    scale: Floats | None = None,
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
    return y if scale is None else y * scale
