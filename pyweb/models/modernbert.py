"""ModernBERT: an encoder with RoPE, a gated MLP, a norm before each layer, and mostly windows that reach both ways."""

from pyweb.errors import LoadError
from pyweb.nn import Blueprint, Config, head_shape, ops
from pyweb.nn.graph import Graph, Value
from pyweb.nn.head import HostLayerNorm
from pyweb.nn.ops.activations import ACTIVATIONS
from pyweb.nn.rope import rotations

DEFAULTS = {
    "max_position_embeddings": 8192,
    "hidden_activation": "gelu",
    "classifier_activation": "gelu",
    "norm_eps": 1e-5,
    "local_attention": 128,
    "global_attn_every_n_layers": 3,
    "global_rope_theta": 160_000.0,
    "local_rope_theta": 10_000.0,
}
FULL, SLIDING = "full_attention", "sliding_attention"


class Block:
    def __init__(self, weights: Blueprint, config: Config, kind: str, first: bool) -> None:
        hidden, inner, (heads, _, width) = config.hidden, config.size("intermediate_size"), head_shape(config)
        window = config.size("local_attention") // 2 + 1 if kind == SLIDING else None
        theta = Config({"rope_theta": config.number("local_rope_theta" if window else "global_rope_theta")})
        rope = config.section("rope_scaling").over(config.section("rope_parameters").section(kind)).over(theta)
        self.attention_norm = None if first else _norm(weights, "attn_norm", config)
        self.qkv = weights.linear(hidden, {"attn.Wqkv": 3 * hidden}, config.flag("attention_bias"))
        self.rotations = rotations(rope.over(config), width, weights)
        self.cache = weights.kv_cache(ops.Heads(heads, heads, width, width**-0.5, rotated=width, window=window))
        self.out = weights.linear(hidden, {"attn.Wo": hidden}, config.flag("attention_bias"))
        self.mlp_norm = _norm(weights, "mlp_norm", config)
        self.gate, self.up = weights.linear_halves(hidden, "mlp.Wi", inner)
        self.activation = config.choice("hidden_activation", ACTIVATIONS)
        self.down = weights.linear(inner, {"mlp.Wo": hidden})

    def __call__(self, x: Value) -> Value:
        qkv = ops.linear(self.attention_norm(x) if self.attention_norm else x, self.qkv)
        x = ops.linear(ops.attention(qkv, self.cache, self.rotations), self.out, residual=x)
        return ops.linear(ops.gated(self.mlp_norm(x), self.gate, self.up, self.activation), self.down, residual=x)


class Encoder:
    def __init__(self, weights: Blueprint, config: Config) -> None:
        period = config.size("global_attn_every_n_layers")
        kinds = config.layer_types((FULL, SLIDING), [SLIDING if i % period else FULL for i in range(config.layers)])
        self.vocabulary, self.hidden = config.size("vocab_size"), config.hidden
        self.table = weights.table("embeddings.tok_embeddings", self.vocabulary, self.hidden)
        self.first_norm = _norm(weights, "embeddings.norm", config)
        self.last_norm = _norm(weights, "final_norm", config)
        self.blocks = [Block(weights / f"layers.{i}", config, kind, first=i == 0) for i, kind in enumerate(kinds)]

    def forward(self, graph: Graph) -> Value:
        x = self.first_norm(ops.embed(graph, self.table))
        for block in self.blocks:
            x = block(x)
        return x

    def states(self, x: Value) -> Value:
        return self.last_norm(x)


def network(config: Config, weights: Blueprint) -> Encoder:
    config.refuse("norm_bias", "mlp_bias")
    hidden, (heads, _, width) = config.hidden, head_shape(config)
    if heads * width != hidden or width % 2:
        raise LoadError(f"config.json has {heads} heads, which must share {hidden} channels in even parts; correct it")
    weights.attend_both_ways()
    if weights.reranks:
        activation = config.choice("classifier_activation", ACTIVATIONS)
        weights.head += [
            weights.dense("head.dense", hidden, hidden, activation, config.flag("classifier_bias")),
            HostLayerNorm(weights.host_array("head.norm.weight", hidden), config.number("norm_eps")),
            weights.dense("classifier", hidden, 1),
        ]
    return Encoder(weights / "model", config)


def _norm(weights: Blueprint, name: str, config: Config) -> ops.LayerNorm:
    weight = weights.array(f"{name}.weight", config.hidden)
    return ops.LayerNorm(weight, weights.zeros(config.hidden), config.number("norm_eps"))
