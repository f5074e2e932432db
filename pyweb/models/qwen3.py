"""Qwen3: Llama's block, with each query and key head normalized before it is rotated.

q, k, v = split(rms_norm(x) @ qkv)
x += attention(rotate(rms_norm(q)), rotate(rms_norm(k)), v) @ out
x += (silu(rms_norm(x) @ gate) * (rms_norm(x) @ up)) @ down
"""

from collections.abc import Callable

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
from pyweb.nn.layers import Layer
from pyweb.nn.ops import HeadNorm, Heads

DEFAULTS = {"head_dim": 128, "max_position_embeddings": 32_768}


def network(config: Config, weights: Blueprint) -> Decoder:
    return decoder(config, weights, lambda module, layer: GatedMlp(module, config), qwen_windows(config))


def decoder(
    config: Config, weights: Blueprint, mlp: Callable[[Blueprint, int], Layer], windows: list[int | None]
) -> Decoder:
    queries, kv, width = head_shape(config)

    def block(index: int, layer: Blueprint, window: int | None) -> Block:
        heads = Heads(queries, kv, width, scale=width**-0.5, rotated=width, norm=HeadNorm(config.eps), window=window)
        return Block(layer, config, Attention(layer / "self_attn", config, heads), mlp(layer / "mlp", index))

    return Decoder(weights, config, [*map(block, range(config.layers), layer_weights(weights, config), windows)])
