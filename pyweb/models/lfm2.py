"""LFM2 and 2.5: mostly gated short convolutions, and in the rest attention with QK norm."""

from collections.abc import Callable, Sequence

from pyweb.nn import Attention, Block, Blueprint, Config, Decoder, GatedMlp, head_shape, layer_weights, ops
from pyweb.nn.graph import Value, round_up

DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "conv_L_cache": 3,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "block_multiple_of": 256,
    "tie_word_embeddings": True,
}
FULL, CONV = "full_attention", "conv"
NORMS = "operator_norm", "ffn_norm"


class ShortConvolution:
    """Mixes each channel with its last few values. Those are all that it remembers, however long the sequence."""

    def __init__(self, weights: Blueprint, config: Config) -> None:
        hidden, taps, bias = config.hidden, config.size("conv_L_cache", most=ops.MAX_TAPS), config.flag("conv_bias")
        self.project = weights.linear(hidden, {"in_proj": 3 * hidden}, bias)
        self.taps = weights.array("conv.weight", hidden, 1, taps)
        self.bias = weights.array("conv.bias", hidden) if bias else None
        self.state = weights.recurrent_state((taps - 1) * hidden)
        self.out = weights.linear(hidden, {"out_proj": hidden}, bias)

    def __call__(self, x: ops.Normed, residual: Value | None = None) -> Value:
        mixed = ops.gated_convolution(ops.linear(x, self.project), self.state, self.taps, self.bias)  # [rows, hidden]
        return ops.linear(mixed, self.out, residual=residual)


def network(config: Config, weights: Blueprint) -> Decoder:
    # LFM's configs have names of their own for some settings, which are mapped to the usual ones here.
    tied = config.flag("tie_word_embeddings") and config.flag("tie_embedding", True)
    settings = {"rms_norm_eps": config.number("norm_eps"), "intermediate_size": _intermediate_size(config)}
    config = Config(settings | {"tie_word_embeddings": tied, "attention_bias": False}).over(config)
    queries, kv, width = head_shape(config)
    heads = ops.Heads(queries, kv, width, width**-0.5, rotated=width, norm=ops.HeadNorm(config.eps))
    attending = config.get("full_attn_idxs", list, [*range(config.layers)])
    kinds = config.layer_types((FULL, CONV), [FULL if i in attending else CONV for i in range(config.layers)])

    def block(layer: Blueprint, kind: str) -> Block:
        mixer = (
            Attention(layer / "self_attn", config, heads, norm_names=("q_layernorm", "k_layernorm"), out="out_proj")
            if kind == FULL
            else ShortConvolution(layer / "conv", config)
        )
        return Block(layer, config, mixer, mlp(layer, config), norms=NORMS)

    return decoder(weights, config, [*map(block, layer_weights(weights, config), kinds)])


def mlp(layer: Blueprint, config: Config) -> GatedMlp:
    return GatedMlp(layer / "feed_forward", Config({"hidden_act": "silu"}).over(config), gate="w1", up="w3", down="w2")


def decoder(weights: Blueprint, config: Config, blocks: Sequence[Callable[[Value], Value]]) -> Decoder:
    return Decoder(weights, config, blocks, norm="model.embedding_norm")


def _intermediate_size(config: Config) -> int:
    size = config.size("block_ff_dim" if config.has("block_ff_dim") else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim"):
        return size
    if config.is_null("block_ffn_dim_multiplier"):
        return 2 * size // 3
    return round_up(int(config.number("block_ffn_dim_multiplier") * (2 * size // 3)), config.size("block_multiple_of"))
