"""The twins of shaders/lib/activations.wgsl, by their names in Hugging Face configs."""

from collections.abc import Callable

import numpy as np

from pyweb.weights.formats import Floats


def sigmoid(x: Floats) -> Floats:
    result: Floats = 1 / (1 + np.exp(np.minimum(-x, 80)))
    return result


def silu(x: Floats) -> Floats:
    return x * sigmoid(x)


def gelu_pytorch_tanh(x: Floats) -> Floats:
    return x * sigmoid((1.5957691216 * (x + 0.044715 * x * x * x)).astype(np.float32, copy=False))


def gelu(x: Floats) -> Floats:
    """Neither NumPy nor WGSL has erf. This is Abramowitz and Stegun's 7.1.26, within 2e-7 of it."""
    t = 1 / (1 + 0.2316419 * np.abs(x))
    series = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
    tail = series * np.exp(-0.5 * x * x)
    result: Floats = x * np.where(x < 0, tail, 1 - tail)
    return result


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {each.__name__: each for each in (silu, gelu, gelu_pytorch_tanh)}
