"""Gemma 4 12B, whose language model is Gemma 4's with no per-layer embeddings."""

from pyweb.models import gemma4_text
from pyweb.nn import Blueprint, Config, Decoder

DEFAULTS = gemma4_text.DEFAULTS | {"max_position_embeddings": 262_144, "sliding_window": 1024}


def network(config: Config, weights: Blueprint) -> Decoder:
    return gemma4_text.network(Config({"hidden_size_per_layer_input": 0}).over(config), weights)
