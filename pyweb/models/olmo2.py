"""OLMo 2: each layer is normalized after it runs, and so are its queries and its keys, over all heads at once."""

from pyweb.errors import Unsupported
from pyweb.nn import Attention, Blueprint, Config, Decoder, GatedMlp, head_shape, layer_weights, ops
from pyweb.nn.graph import Value

DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 2048}


class Block:
    def __init__(self, weights: Blueprint, config: Config, heads: ops.Heads) -> None:
        inside, width = weights / "self_attn", heads.queries * heads.width
        self.attention, self.mlp = Attention(inside, config, heads), GatedMlp(weights / "mlp", config)
        self.qk_norms = [inside.rms_norm(name, width, config.eps) for name in ("q_norm", "k_norm")]
        self.zeros = weights.zeros(width)
        self.after_attention, self.after_mlp = (
            weights.rms_norm(f"post_{name}_layernorm", config.hidden, config.eps)
            for name in ("attention", "feedforward")
        )

    def __call__(self, x: Value) -> Value:
        qkv = ops.norm_first_parts(ops.linear(x, self.attention.qkv), self.qk_norms, self.zeros)
        x = self.after_attention(self.attention.attend(qkv)).computed(residual=x)
        return self.after_mlp(self.mlp(x)).computed(residual=x)


def network(config: Config, weights: Blueprint) -> Decoder:
    queries, kv, width = head_shape(config)
    # The QK norm needs a row of three equal parts: fewer KV heads, or a router's columns, would break that.
    if kv != queries:
        raise Unsupported(
            f"OLMo 2 with grouped-query attention (num_key_value_heads {kv}) is not supported; use its 1B, 7B or 13B"
        )
    if weights.dash:
        raise Unsupported("DASH is not supported for OLMo 2; use it without routers")
    heads = ops.Heads(queries, kv, width, scale=width**-0.5, rotated=width)
    return Decoder(weights, config, [Block(layer, config, heads) for layer in layer_weights(weights, config)])
