"""LFM3: LFM2 with sliding windows in some attention layers, a gate on each head, and a norm after each layer too."""

from pyweb.models import lfm2
from pyweb.models.lfm2 import CONV, FULL
from pyweb.nn import Attention, Block, Blueprint, Config, Decoder, SandwichBlock, head_shape, layer_rope, layer_weights
from pyweb.nn.layers import Layer
from pyweb.nn.ops import HeadNorm, Heads

SLIDING = "sliding_attention"
DEFAULTS = {
    "num_key_value_heads": 4,
    "head_dim": 128,
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "conv_L_cache": 7,
    "sliding_window": 256,
    "use_sandwich_norm": True,
    "use_attention_gate": True,
    "tie_word_embeddings": True,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    },
}
_SANDWICH_NORMS = "operator_norm", "post_operator_norm", "ffn_norm", "post_ffn_norm"


def network(config: Config, weights: Blueprint) -> Decoder:
    config = config.over(Config({"rms_norm_eps": config.number("norm_eps")}))
    queries, kv, width = head_shape(config)
    usual = [FULL if i % 4 == 2 else SLIDING if i and i % 4 == 0 else CONV for i in range(config.layers)]

    def mixer(layer: Blueprint, kind: str) -> Layer:
        if kind == CONV:
            return lfm2.ShortConvolution(layer / "conv", config)
        window, gates = config.size("sliding_window") if kind == SLIDING else None, config.flag("use_attention_gate")
        heads = Heads(queries, kv, width, width**-0.5, width, HeadNorm(config.eps), window=window, head_gates=gates)
        return Attention(layer / "self_attn", config, heads, rope=layer_rope(config, kind))

    def block(layer: Blueprint, kind: str) -> Block | SandwichBlock:
        if config.flag("use_sandwich_norm"):
            return SandwichBlock(layer, config, mixer(layer, kind), lfm2.mlp(layer, config), norms=_SANDWICH_NORMS)
        return Block(layer, config, mixer(layer, kind), lfm2.mlp(layer, config), norms=lfm2.NORMS)

    kinds = config.layer_types((FULL, SLIDING, CONV), usual)
    return lfm2.decoder(weights, config, [*map(block, layer_weights(weights, config), kinds)])
