"""Activation functions, by their names in Hugging Face configs: the references for shaders/lib/activations.wgsl."""

from collections.abc import Callable

import numpy as np

from pyweb.nn import wgsl
from pyweb.weights.formats import Floats

_GELU_TANH = (1.5957691216, 0.044715)
_GELU_SERIES = (0.2316419, 0.127414796, -0.142248368, 0.7107068705, -0.7265760135, 0.5307027145)
wgsl.share(GELU_TANH=_GELU_TANH, GELU_SERIES=_GELU_SERIES)


def sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(np.minimum(-x, 80)))
    return result


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def gelu_pytorch_tanh(x: Floats) -> Floats:
    scale, cubic = _GELU_TANH
    return x * sigmoid((scale * (x + cubic * x * x * x)).astype(np.float32, copy=False))


def gelu(x: Floats) -> Floats:
    """Neither NumPy nor WGSL has erf. This is Abramowitz and Stegun's 7.1.26, within 2e-7 of it."""
    p, a, b, c, d, e = _GELU_SERIES
    t = 1 / (1 + p * np.abs(x))
    tail = t * (a + t * (b + t * (c + t * (d + t * e)))) * np.exp(-0.5 * x * x)
    result: Floats = x * np.where(x < 0, tail, 1 - tail)
    return result


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {each.__name__: each for each in (silu, gelu, gelu_pytorch_tanh)}
