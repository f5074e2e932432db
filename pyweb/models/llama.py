"""Llama 2 and 3, and the models that share their shape, such as SmolLM2."""

from pyweb.nn import Attention, Block, Blueprint, Config, Decoder, GatedMlp, head_shape, layer_weights
from pyweb.nn.ops import Heads

DEFAULTS = {"max_position_embeddings": 2048}


def network(config: Config, weights: Blueprint) -> Decoder:
    queries, kv, width = head_shape(config)
    heads = Heads(queries, kv, width, scale=width**-0.5, rotated=width)

    def block(layer: Blueprint) -> Block:
        mlp = GatedMlp(layer / "mlp", config, bias=config.flag("mlp_bias"))
        return Block(layer, config, Attention(layer / "self_attn", config, heads), mlp)

    return Decoder(weights, config, [*map(block, layer_weights(weights, config))])
