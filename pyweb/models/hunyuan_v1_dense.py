"""HunYuan's dense models: Llama's block, with each query and key head normalized after it is rotated."""

from pyweb.nn import (
    Attention,
    Block,
    Blueprint,
    Config,
    Decoder,
    GatedMlp,
    head_shape,
    layer_weights,
    rope_settings,
)
from pyweb.nn.ops import HeadNorm, Heads

DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 2048}


def network(config: Config, weights: Blueprint) -> Decoder:
    config.refuse("use_cla")
    queries, kv, width = head_shape(config)
    heads = Heads(queries, kv, width, scale=width**-0.5, rotated=width, norm=HeadNorm(config.eps, after_rotation=True))
    rope = rope_settings(config)
    if rope.has("alpha") and "dynamic" in (rope.get("rope_type", str, ""), rope.get("type", str, "")):
        # HunYuan's "dynamic" scaling does not depend on the length: it only raises the base.
        theta = rope.number("rope_theta", 10_000.0) * rope.number("alpha") ** (width / max(width - 2, 1))
        rope = Config({"rope_theta": theta})

    def block(layer: Blueprint) -> Block:
        attention = Attention(
            layer / "self_attn", config, heads, rope=rope, norm_names=("query_layernorm", "key_layernorm")
        )
        return Block(layer, config, attention, GatedMlp(layer / "mlp", config))

    return Decoder(weights, config, [*map(block, layer_weights(weights, config))])
