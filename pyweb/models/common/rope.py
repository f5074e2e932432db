"""Rotary positions. The angles come from a table, because WGSL's `sin` and `cos` are only accurate near zero."""

import numpy as np
from numpy.typing import NDArray

from pyweb.graph import Tensor
from pyweb.models.common.blueprint import Blueprint
from pyweb.models.common.config import Config
from pyweb.weights.formats import Floats

Frequencies = NDArray[np.float64]


def rope_settings(config: Config) -> Config:
    """Transformers 5 gathers in `rope_parameters` what used to be `rope_theta` and `rope_scaling`."""
    return config.section("rope_scaling" if config.has("rope_scaling") else "rope_parameters").over(config)


def rotations(rope: Config, channels: int, blueprint: Blueprint) -> Tensor:
    """`[position, pair, cos or sin]`"""
    kind = rope.choice("rope_type" if rope.has("rope_type") else "type", _SCALINGS, "default")
    unscaled = rope.number("rope_theta", 10_000.0) ** (-np.arange(0, channels, 2) / channels)
    frequencies, magnitude = _SCALINGS[kind](unscaled, rope)

    def table() -> Floats:
        # In f32, like Transformers, whose rounding shows at long positions.
        angles = np.outer(np.arange(blueprint.context, dtype=np.float32), frequencies.astype(np.float32))
        return np.stack([np.cos(angles) * magnitude, np.sin(angles) * magnitude], axis=-1, dtype=np.float32)

    return blueprint.constant((frequencies.tobytes(), magnitude), (blueprint.context, channels // 2, 2), table)


def _unscaled(frequencies: Frequencies, rope: Config) -> tuple[Frequencies, float]:
    return frequencies, 1.0


def _linear(frequencies: Frequencies, rope: Config) -> tuple[Frequencies, float]:
    return frequencies / rope.number("factor"), 1.0


_SCALINGS = {"default": _unscaled, "linear": _linear}
