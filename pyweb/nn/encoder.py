"""The layers of image and audio encoders, whose inputs are rows of numbers and not tokens."""

from collections.abc import Callable, Sequence
from typing import Protocol

from pyweb.nn import ops
from pyweb.nn.blueprint import Blueprint
from pyweb.nn.graph import Tensor, Value


class RowEncoder(Protocol):
    """What an `engine.stage.Stage` runs."""

    cache: ops.KvCache
    """A layer's keys are not read again once it is done, so all layers share it. It bounds a segment's length."""
    width: int
    """The width of the rows that `forward` returns."""

    @property
    def forward(self) -> Callable[..., Value]:
        """Takes a `Value` for each of the stage's inputs."""


class Mlp:
    """Two products with biases, and an activation between them."""

    def __init__(self, weights: Blueprint, hidden: int, inner: int, activation: str, up: str, down: str) -> None:
        self.up, self.activation = weights.linear(hidden, {up: inner}, bias=True), activation
        self.down = weights.linear(inner, {down: hidden}, bias=True)

    def __call__(self, x: Value, residual: Value | None = None) -> Value:
        return ops.linear(ops.linear(x, self.up, activation=self.activation), self.down, residual=residual)


class EncoderBlock:
    """Attention and then an MLP, each of which reads the residual stream through a layer norm and adds to it."""

    def __init__(
        self,
        weights: Blueprint,
        cache: ops.KvCache,
        qkv: ops.Linear,
        mlp: Mlp,
        *,
        out: str,
        norms: Sequence[str],
        eps: float,
        rotations: Tensor | None = None,
    ) -> None:
        hidden = qkv.weight.cols
        self.cache, self.qkv, self.mlp, self.rotations = cache, qkv, mlp, rotations
        self.out = weights.linear(cache.heads.queries * cache.heads.width, {out: hidden}, bias=True)
        self.attention_norm, self.mlp_norm = (weights.layer_norm(name, hidden, eps) for name in norms)

    def __call__(self, x: Value) -> Value:
        return self.feed_forward(self.attend(x))

    def attend(self, x: Value) -> Value:
        attended = ops.attention(ops.linear(self.attention_norm(x), self.qkv), self.cache, self.rotations)
        return ops.linear(attended, self.out, residual=x)

    def feed_forward(self, x: Value) -> Value:
        return self.mlp(self.mlp_norm(x), residual=x)
