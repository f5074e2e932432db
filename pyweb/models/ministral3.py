"""Ministral 3: Mistral with YaRN. Past its original context it also scales the queries up, as Llama 4 does."""

from pyweb.models import mistral
from pyweb.nn import Blueprint, Config, Decoder, rope_settings

DEFAULTS = mistral.DEFAULTS | {
    "vocab_size": 131_072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262_144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    | {"original_max_position_embeddings": 16_384, "llama_4_scaling_beta": 0.1},
}


def network(config: Config, weights: Blueprint) -> Decoder:
    rope = rope_settings(config)
    unscaled = rope.size("original_max_position_embeddings", config.size("max_position_embeddings"))
    beta = rope.get("llama_4_scaling_beta", float, 0.0) and rope.number("llama_4_scaling_beta")
    return mistral.network(config, weights, (beta, unscaled) if beta and weights.context > unscaled else None)
