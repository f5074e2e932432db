"""Qwen3.5: mostly Gated DeltaNet layers, and in the rest gated attention that rotates a part of each head."""

from collections.abc import Callable

from pyweb.errors import LoadError, Unsupported
from pyweb.nn import (
    Attention,
    Block,
    Blueprint,
    Config,
    Decoder,
    GatedMlp,
    head_shape,
    layer_weights,
    ops,
    rope_settings,
)
from pyweb.nn.graph import Value
from pyweb.nn.layers import Layer

DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32_768,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}
FULL, LINEAR = "full_attention", "linear_attention"


class GatedDeltaNet:
    """In place of a KV cache, each head keeps a matrix from keys to values, which every token decays and corrects."""

    def __init__(self, weights: Blueprint, config: Config) -> None:
        config.choice("hidden_act", ["silu"], "silu")
        heads = ops.DeltaHeads(
            keys=config.size("linear_num_key_heads"),
            values=config.size("linear_num_value_heads"),
            key_width=config.size("linear_key_head_dim", most=256),
            value_width=config.size("linear_value_head_dim"),
            taps=config.size("linear_conv_kernel_dim", most=ops.MAX_TAPS),
            tiled=config.flag("linear_value_heads_tiled"),
        )
        if heads.values % heads.keys or heads.key_width % 4 or heads.value_width % 4:
            raise Unsupported(
                "this shape of linear attention is not supported; "
                "the key heads must divide the value heads, and both widths must be multiples of 4"
            )
        inner = heads.values * heads.value_width
        sizes = {
            "in_proj_qkv": heads.channels,
            "in_proj_z": inner,
            "in_proj_b": heads.values,
            "in_proj_a": heads.values,
        }
        self.project = weights.linear(config.hidden, sizes)
        self.taps = weights.array("conv1d.weight", heads.channels, 1, heads.taps)
        self.decay = weights.vector({"A_log": heads.values, "dt_bias": heads.values})
        self.state = weights.delta_state(heads)
        self.norm = weights.rms_norm("norm", heads.value_width, config.eps)
        self.out = weights.linear(inner, {"out_proj": config.hidden})

    def __call__(self, x: ops.Normed, residual: Value | None = None) -> Value:
        projected = ops.linear(x, self.project)  # [rows, queries, keys and values | gates | beta | dt]
        recalled = ops.delta_rule(projected, self.state, self.taps, self.decay)  # [rows, value heads * width]
        gated = ops.gated_head_norm(recalled, self.norm, projected, first_gate=self.state.heads.channels)
        return ops.linear(gated, self.out, residual=residual)


def network(config: Config, weights: Blueprint) -> Decoder:
    return decoder(config, weights, lambda module: GatedMlp(module, config))


def decoder(config: Config, weights: Blueprint, mlp: Callable[[Blueprint], Layer]) -> Decoder:
    queries, kv, width = head_shape(config)
    rotated = int(width * rope_settings(config).number("partial_rotary_factor"))
    norm, axes = ops.HeadNorm(config.eps, offset=1.0), _rope_axes(config, rotated // 2)
    heads = ops.Heads(queries, kv, width, width**-0.5, rotated, norm=norm, gated=True, rope_axes=axes)
    period = config.size("full_attention_interval")
    kinds = config.layer_types((FULL, LINEAR), [LINEAR if (i + 1) % period else FULL for i in range(config.layers)])

    def block(layer: Blueprint, kind: str) -> Block:
        mixer = (
            Attention(layer / "self_attn", config, heads)
            if kind == FULL
            else GatedDeltaNet(layer / "linear_attn", config)
        )
        return Block(layer, config, mixer, mlp(layer / "mlp"), norm_offset=1.0)

    return Decoder(weights, config, [*map(block, layer_weights(weights, config), kinds)], norm_offset=1.0)


def _rope_axes(config: Config, pairs: int) -> tuple[int, ...]:
    """Interleaved M-RoPE: pairs of channels take time, row and column in turn. Past their shares, all take time."""
    shares = rope_settings(config).get("mrope_section", list, [11, 11, 10])
    if len(shares) < 3 or not all(type(share) is int for share in shares):
        raise LoadError(f"mrope_section in config.json is {shares!r:.60}; it must be three whole numbers")
    return tuple(pair % 3 if pair < 3 * shares[pair % 3] else 0 for pair in range(pairs))
