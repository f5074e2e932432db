"""The twins of shaders/lib/activations.wgsl, by their names in Hugging Face configs."""

from collections.abc import Callable

import numpy as np

from pyweb.weights.formats import Floats


def _times_sigmoid(x: Floats, of: Floats) -> Floats:
    result: Floats = x / (1 + np.exp(np.minimum(-of, 80)))
    return result


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "silu": lambda x: _times_sigmoid(x, x),
}
