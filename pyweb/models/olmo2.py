"""OLMo 2: each layer is normalized after it runs, and so are its queries and its keys, over all heads at once."""

from pyweb.nn import Attention, Blueprint, Config, Decoder, GatedMlp, head_shape, layer_weights, ops
from pyweb.nn.graph import Value

DEFAULTS = {"rms_norm_eps": 1e-5, "max_position_embeddings": 2048}


class Block:
    def __init__(self, weights: Blueprint, config: Config, heads: ops.Heads) -> None:
        inside, self.qk_widths = weights / "self_attn", (heads.queries * heads.width, heads.kv * heads.width)
        self.attention, self.mlp = Attention(inside, config, heads), GatedMlp(weights / "mlp", config)
        qk_weights = inside.vector(dict(zip(("q_norm.weight", "k_norm.weight"), self.qk_widths, strict=True)))
        self.qk_norm = ops.RmsNorm(qk_weights, config.eps)
        self.after_attention, self.after_mlp = (
            weights.rms_norm(f"post_{name}_layernorm", config.hidden, config.eps)
            for name in ("attention", "feedforward")
        )

    def __call__(self, x: Value) -> Value:
        qkv = ops.norm_first_parts(ops.linear(x, self.attention.qkv), self.qk_norm, self.qk_widths)
        x = self.after_attention(self.attention.attend(qkv)).computed(residual=x)
        return self.after_mlp(self.mlp(x)).computed(residual=x)


def network(config: Config, weights: Blueprint) -> Decoder:
    queries, kv, width = head_shape(config)
    heads = ops.Heads(queries, kv, width, scale=width**-0.5, rotated=width)
    return Decoder(weights, config, [Block(layer, config, heads) for layer in layer_weights(weights, config)])
