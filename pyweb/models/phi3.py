"""Phi-3 and Phi-4: Llama's block with fused tensors. Some rotate only a part of each head, or use LongRoPE."""

from pyweb.nn import (
    Attention,
    Block,
    Blueprint,
    Config,
    Decoder,
    GatedMlp,
    head_shape,
    layer_weights,
    layer_windows,
    rope_settings,
)
from pyweb.nn.ops import Heads

DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096}


def network(config: Config, weights: Blueprint) -> Decoder:
    queries, kv, width = head_shape(config)
    rotated = int(width * rope_settings(config).number("partial_rotary_factor", 1.0))

    def block(layer: Blueprint, window: int | None) -> Block:
        heads = Heads(queries, kv, width, width**-0.5, rotated, window=window)
        attention = Attention(layer / "self_attn", config, heads, fused="qkv_proj")
        return Block(layer, config, attention, GatedMlp(layer / "mlp", config, fused="gate_up_proj"))

    return Decoder(weights, config, [*map(block, layer_weights(weights, config), layer_windows(config))])
