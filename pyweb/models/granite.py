"""Granite 3: Llama's block, with a multiplier on the embeddings, the attention scores, each layer and the logits."""

from collections.abc import Callable

from pyweb.nn import Attention, Block, Blueprint, Config, Decoder, GatedMlp, head_shape, layer_weights
from pyweb.nn.layers import Layer
from pyweb.nn.ops import Heads

DEFAULTS = {"max_position_embeddings": 2048}


def network(config: Config, weights: Blueprint) -> Decoder:
    return decoder(config, weights, lambda layer: GatedMlp(layer / "mlp", config, bias=config.flag("mlp_bias")))


def decoder(config: Config, weights: Blueprint, mlp: Callable[[Blueprint], Layer], rotates: bool = True) -> Decoder:
    queries, kv, width = head_shape(config)
    heads = Heads(queries, kv, width, config.number("attention_multiplier", 1.0), rotated=width if rotates else 0)
    # Granite adds `multiplier * layer(norm(x))` to `x`. Keeping `x / multiplier` instead makes that a plain addition.
    # Only norms read `x`, and they give the same results if their epsilon is divided by the multiplier's square.
    multiplier = config.number("residual_multiplier", 1.0)
    config = Config({"rms_norm_eps": config.eps / multiplier**2}).over(config)
    blocks = [
        Block(layer, config, Attention(layer / "self_attn", config, heads), mlp(layer))
        for layer in layer_weights(weights, config)
    ]
    table_scale = config.number("embedding_multiplier", 1.0) / multiplier
    return Decoder(
        weights, config, blocks, table_scale=table_scale, logit_scale=1 / config.number("logits_scaling", 1.0)
    )
