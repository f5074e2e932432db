"""Gemma 3: a norm on both sides of each layer, `1 + weight` in every norm, and mostly sliding windows.

EmbeddingGemma is the same network as an encoder, whose window is shared between the two sides of a token.
"""

from pyweb.nn import Attention, Blueprint, Config, Decoder, GatedMlp, SandwichBlock, head_shape, layer_weights
from pyweb.nn.ops import HeadNorm, Heads

# The multimodal checkpoints leave out all that equals Transformers' defaults.
DEFAULTS = {
    "vocab_size": 262_208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "tie_word_embeddings": True,
}
FULL, SLIDING = "full_attention", "sliding_attention"


def _block(weights: Blueprint, config: Config, kind: str) -> SandwichBlock:
    queries, kv, width = head_shape(config)
    scale = config.number("query_pre_attn_scalar") ** -0.5
    window = config.size("sliding_window") if kind == SLIDING else None
    if window and not weights.causal:
        window = window // 2 + 1
    heads = Heads(queries, kv, width, scale, rotated=width, norm=HeadNorm(config.eps, offset=1.0), window=window)
    attention = Attention(weights / "self_attn", config, heads, rope=_rope(config, kind))
    mlp = GatedMlp(weights / "mlp", config, activation="hidden_activation")
    return SandwichBlock(weights, config, attention, mlp, norm_offset=1.0)


def network(config: Config, weights: Blueprint) -> Decoder:
    config.refuse("attn_logit_softcapping", "final_logit_softcapping")
    if config.flag("use_bidirectional_attention") and weights.embeds:
        weights.attend_both_ways()
    period = config.size("sliding_window_pattern")
    kinds = config.layer_types((FULL, SLIDING), [SLIDING if (i + 1) % period else FULL for i in range(config.layers)])
    blocks = [_block(layer, config, kind) for layer, kind in zip(layer_weights(weights, config), kinds, strict=True)]
    return Decoder(weights, config, blocks, norm_offset=1.0, table_scale=config.hidden**0.5)


def _rope(config: Config, kind: str) -> Config:
    """Sliding and full layers have their own RoPE settings. In older configs, only full layers are scaled."""
    own = config.section("rope_parameters").section(kind)
    if kind == FULL:
        return config.section("rope_scaling").over(own).over(config)
    return own.over(Config({"rope_theta": config.number("rope_local_base_freq")})).over(config)
