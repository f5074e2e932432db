"""Rotary position embeddings (RoPE). Angles come from a table: WGSL's `sin` and `cos` are only accurate near zero."""

import math

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import LoadError
from pyweb.nn.blueprint import Blueprint
from pyweb.nn.config import Config, check_supported
from pyweb.nn.graph import Tensor
from pyweb.weights.formats import Floats
from pyweb.weights.parsing import is_positive

Frequencies = NDArray[np.float64]


def rope_settings(config: Config) -> Config:
    """Transformers 5 gathers in `rope_parameters` what used to be `rope_theta` and `rope_scaling`.

    Model cards still say to add a `rope_scaling`, which replaces the scaling of a newer config and keeps its base.
    """
    parameters = config.section("rope_parameters")
    if not config.get("rope_scaling", dict, {}):
        return parameters.over(config)
    return config.section("rope_scaling").over(parameters.only("rope_theta", "partial_rotary_factor")).over(config)


def longest_context(config: Config) -> int:
    """YaRN is often switched on by adding it to a config whose `max_position_embeddings` stays as it was."""
    rope, longest = rope_settings(config), config.size("max_position_embeddings")
    if _kind(rope) != "yarn" or not rope.has("factor"):
        return longest
    return max(longest, int(rope.number("factor") * rope.size("original_max_position_embeddings", longest)))


def usual_context(config: Config) -> int:
    """The longest context to give unasked. LongRoPE changes its maths past the original context."""
    rope, longest = rope_settings(config), longest_context(config)
    if _kind(rope) == "longrope":
        return min(longest, rope.size("original_max_position_embeddings", longest))
    return longest


def layer_rope(config: Config, kind: str) -> Config:
    """The settings for one type of layer, in the families whose `rope_parameters` has a section for each."""
    config.refuse("rope_scaling")
    return Config(config.section("rope_parameters").get(kind, dict)).over(config)


def rotations(rope: Config, channels: int, blueprint: Blueprint) -> Tensor:
    """The table of angles, `[position, pair, cos or sin]`."""
    rope = Config({"context": blueprint.context}).over(rope)
    scaling = _SCALINGS[check_supported("rope type", _kind(rope), _SCALINGS)]
    frequencies, magnitude = scaling(_theta(rope) ** (-np.arange(0, channels, 2) / channels), rope)

    def table() -> Floats:
        # In f32, like Transformers, whose rounding shows at long positions.
        angles = np.outer(np.arange(blueprint.context, dtype=np.float32), frequencies.astype(np.float32))
        return np.stack([np.cos(angles) * magnitude, np.sin(angles) * magnitude], axis=-1, dtype=np.float32)

    return blueprint.constant((frequencies.tobytes(), magnitude), (blueprint.context, channels // 2, 2), table)


def _kind(rope: Config) -> str:
    kind = rope.get("rope_type" if rope.has("rope_type") else "type", str, "default")
    return "longrope" if kind in ("su", "yarn") and rope.has("long_factor") else kind  # its names in early Phi-3s


def _theta(rope: Config) -> float:
    if (theta := rope.number("rope_theta", 10_000.0)) <= 1:
        raise LoadError(f"rope_theta in config.json is {theta:g}; it must be above 1")
    return theta


def _unscaled(frequencies: Frequencies, rope: Config) -> tuple[Frequencies, float]:
    return frequencies, 1.0


def _linear(frequencies: Frequencies, rope: Config) -> tuple[Frequencies, float]:
    return frequencies / rope.number("factor"), 1.0


def _proportional(frequencies: Frequencies, rope: Config) -> tuple[Frequencies, float]:
    """Only the fastest pairs turn. Unlike a partial rotation, this keeps the frequencies and pairs of a whole one."""
    turning = int(rope.number("partial_rotary_factor", 1.0) * len(frequencies))
    return frequencies * (np.arange(len(frequencies)) < turning) / rope.number("factor", 1.0), 1.0


def _factors(frequencies: Frequencies, rope: Config) -> tuple[Frequencies, float]:
    """A divisor for each frequency, which is how a GGUF file stores Llama 3's scaling."""
    return _divided(frequencies, rope, "factors"), 1.0


def _longrope(frequencies: Frequencies, rope: Config) -> tuple[Frequencies, float]:
    """LongRoPE has one list of divisors for the original context and one for longer, and scales the scores up.

    Transformers changes lists when a sequence outgrows the original context, and computes it all again. Here, as in
    vLLM and llama.cpp, the context that the model is loaded with picks one list for good.
    """
    longest = rope.size("max_position_embeddings")
    original = rope.size("original_max_position_embeddings", longest)
    short, long = (_divided(frequencies, rope, name) for name in ("short_factor", "long_factor"))
    magnitude = math.sqrt(1 + math.log(max(rope.number("factor", longest / original), 1), max(original, 2)))
    return long if rope.size("context") > original else short, rope.number("attention_factor", magnitude)


def _divided(frequencies: Frequencies, rope: Config, name: str) -> Frequencies:
    factors = rope.get(name, list)
    if len(factors) != len(frequencies) or not all(map(is_positive, factors)):
        raise LoadError(f"the rope {name} in config.json must be {len(frequencies)} numbers above zero")
    return frequencies / np.array(factors, np.float64)


def _llama3(frequencies: Frequencies, rope: Config) -> tuple[Frequencies, float]:
    """Llama 3 divides the low frequencies by `factor`, keeps the high ones, and interpolates between them."""
    turns = frequencies * rope.size("original_max_position_embeddings") / math.tau
    slowed = np.interp(turns, [rope.number("low_freq_factor"), rope.number("high_freq_factor")], [1, 0])
    return frequencies * (1 - slowed + slowed / rope.number("factor")), 1.0


def _yarn(frequencies: Frequencies, rope: Config) -> tuple[Frequencies, float]:
    """YaRN also divides only the low frequencies, but interpolates by index, and scales the attention scores up."""
    pairs, longest = len(frequencies), rope.size("max_position_embeddings")
    original = rope.size("original_max_position_embeddings", longest)
    factor = rope.number("factor", longest / original)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (times * math.tau)) / math.log(_theta(rope))

    def mscale(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    first, last = pair_that_turns(rope.number("beta_fast", 32.0)), pair_that_turns(rope.number("beta_slow", 1.0))
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = np.clip((np.arange(pairs) - first) / (last - first or 0.001), 0, 1)
    strengths = [rope.get(name, float, 0.0) and rope.number(name) for name in ("mscale", "mscale_all_dim")]
    magnitude = mscale(strengths[0]) / mscale(strengths[1]) if all(strengths) else mscale(1)
    return frequencies * (1 - slowed + slowed / factor), rope.number("attention_factor", magnitude)


_SCALINGS = {
    "default": _unscaled,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
    "factors": _factors,
}
