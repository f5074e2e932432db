"""Llama, and the models that share its shape, such as SmolLM2."""

from pyweb.models.common.blueprint import Blueprint
from pyweb.models.common.config import Config
from pyweb.models.common.layers import Attention, Block, Decoder, GatedMlp, head_counts
from pyweb.models.common.rope import rope_settings
from pyweb.ops import Heads


class Network(Decoder):
    def __init__(self, config: Config, weights: Blueprint) -> None:
        super().__init__(weights, config, [block(config, weights / f"model.layers.{i}") for i in range(config.layers)])


def block(config: Config, weights: Blueprint) -> Block:
    queries, kv = head_counts(config)
    width = config.size("head_dim", config.hidden // queries)
    heads = Heads(queries, kv, width, scale=width**-0.5, rotated=width)
    attention = Attention(
        weights / "self_attn", config.hidden, heads, rope_settings(config), config.flag("attention_bias")
    )
    return Block(weights, config, attention, GatedMlp(weights / "mlp", config, config.flag("mlp_bias")))
