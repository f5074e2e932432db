"""Qwen2 and 2.5: Llama's block, with biases on Q, K and V."""

from pyweb.nn import (
    Attention,
    Block,
    Blueprint,
    Config,
    Decoder,
    GatedMlp,
    head_shape,
    layer_weights,
    qwen_windows,
)
from pyweb.nn.ops import Heads

DEFAULTS = {"max_position_embeddings": 32_768}


def network(config: Config, weights: Blueprint) -> Decoder:
    config = Config({"attention_bias": False}).over(config)  # o_proj never has a bias, whatever a config says
    queries, kv, width = head_shape(config)

    def block(layer: Blueprint, window: int | None) -> Block:
        heads = Heads(queries, kv, width, scale=width**-0.5, rotated=width, window=window)
        attention = Attention(layer / "self_attn", config, heads, qkv_bias=True)
        return Block(layer, config, attention, GatedMlp(layer / "mlp", config))

    return Decoder(weights, config, [*map(block, layer_weights(weights, config), qwen_windows(config))])
