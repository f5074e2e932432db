"""The layers after pooling: a reranker's classifier, or sentence-transformers' Dense modules. They run in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from pyweb.nn.graph import Tensor
from pyweb.nn.ops.activations import ACTIVATIONS, sigmoid
from pyweb.nn.ops.norm import norm_reference
from pyweb.weights.formats import Floats

HEAD_ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = ACTIVATIONS | {
    "identity": lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": sigmoid,
    "tanh": np.tanh,
}


class HostArray(Tensor):
    """A tensor whose buffer is a NumPy array, whatever the device."""


@dataclass(frozen=True)
class Dense:
    weight: HostArray
    bias: HostArray | None
    activation: str

    def __call__(self, x: Floats) -> Floats:
        y = x @ self.weight.array.T
        return HEAD_ACTIVATIONS[self.activation](y + self.bias.array if self.bias else y)


@dataclass(frozen=True)
class HostLayerNorm:
    weight: HostArray
    eps: float

    def __call__(self, x: Floats) -> Floats:
        return norm_reference(x - x.mean(axis=1, keepdims=True), self.weight.array, self.eps, offset=0.0)
