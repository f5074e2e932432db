"""Qwen3: Llama's block, with each query and key head normalized before it is rotated.

q, k, v = split(rms_norm(x) @ qkv)
x += attention(rotate(rms_norm(q)), rotate(rms_norm(k)), v) @ out
x += (silu(rms_norm(x) @ gate) * (rms_norm(x) @ up)) @ down
"""

from pyweb.models.common.blueprint import Blueprint
from pyweb.models.common.config import Config
from pyweb.models.common.layers import Attention, Block, Decoder, GatedMlp, head_counts, qwen_windows
from pyweb.models.common.rope import rope_settings
from pyweb.ops import HeadNorm, Heads


class Network(Decoder):
    def __init__(self, config: Config, weights: Blueprint) -> None:
        blocks = [block(config, weights / f"model.layers.{i}", window) for i, window in enumerate(qwen_windows(config))]
        super().__init__(weights, config, blocks)


def block(config: Config, weights: Blueprint, window: int | None) -> Block:
    queries, kv = head_counts(config)
    width = config.size("head_dim", 128)
    norm = HeadNorm(config.number("rms_norm_eps", 1e-6))
    heads = Heads(queries, kv, width, scale=width**-0.5, rotated=width, norm=norm, window=window)
    attention = Attention(
        weights / "self_attn", config.hidden, heads, rope_settings(config), config.flag("attention_bias")
    )
    return Block(weights, config, attention, GatedMlp(weights / "mlp", config))
