"""Gemma 4: Gemma 3's block with normalized values, wider heads in its full layers, and soft-capped logits.

The small models also give each layer an embedding of its own (PLE), and their last layers have no keys or values: each
reads the cache of the last layer of its type that has them.
"""

from dataclasses import replace

from pyweb.errors import LoadError, Unsupported
from pyweb.nn import (
    Attention,
    Blueprint,
    Config,
    Decoder,
    GatedMlp,
    SandwichBlock,
    head_shape,
    layer_rope,
    layer_weights,
    ops,
)
from pyweb.nn.graph import Graph, Value

FULL, SLIDING = "full_attention", "sliding_attention"
DEFAULTS = {
    "vocab_size": 262_144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "hidden_activation": "gelu_pytorch_tanh",
    "max_position_embeddings": 131_072,
    "sliding_window": 512,
    "vocab_size_per_layer_input": 262_144,
    "hidden_size_per_layer_input": 256,
    "tie_word_embeddings": True,
    "rope_parameters": {
        SLIDING: {"rope_theta": 1e4},
        FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
}


class PerLayerEmbeddings:
    """Every layer's embedding, side by side: a row of a second table, plus a projection of the token's embedding.

    Transformers scales the projection by `hidden ** -0.5` and the sum by `2 ** -0.5`. A norm follows each, so here
    those norms' epsilons are divided by the scales' squares instead.
    """

    def __init__(self, weights: Blueprint, config: Config, width: int) -> None:
        if (rows := config.size("vocab_size_per_layer_input")) < config.size("vocab_size"):
            raise Unsupported("vocab_size_per_layer_input in config.json leaves out tokens; pyweb needs a row for each")
        self.table, self.scale = weights.table("embed_tokens_per_layer", rows, config.layers * width), width**0.5
        self.project = weights.linear(config.hidden, {"per_layer_model_projection": config.layers * width})
        self.norm = weights.rms_norm("per_layer_projection_norm", width, config.eps * config.hidden)

    def __call__(self, x: Value) -> Value:
        return ops.head_norm(ops.linear(x, self.project), self.norm, ops.embed(x.graph, self.table, self.scale))


class Block:
    def __init__(self, weights: Blueprint, config: Config, attention: Attention, index: int, width: int) -> None:
        """`width` is that of the layer's own embedding, or 0 if it has none."""
        wide = config.flag("use_double_wide_mlp") and not attention.cache.heads.appends
        sized = Config({"intermediate_size": config.size("intermediate_size") * (1 + wide)}).over(config)
        mlp = GatedMlp(weights / "mlp", sized, activation="hidden_activation")
        self.layers, self.scale = SandwichBlock(weights, config, attention, mlp), weights.array("layer_scalar", 1)
        if width:
            self.gate = weights.linear(config.hidden, {"per_layer_input_gate": width})
            self.project = weights.linear(width, {"per_layer_projection": config.hidden})
            self.norm = weights.rms_norm("post_per_layer_input_norm", config.hidden, config.eps * 2)
            self.activation, self.first_column = mlp.activation, index * width

    def __call__(self, x: Value, embeddings: Value | None = None) -> Value:
        if embeddings is None:
            return self.layers(x, self.scale)
        x = self.layers(x)
        gated = ops.multiply(ops.linear(x, self.gate, activation=self.activation), embeddings, self.first_column)
        return self.norm(ops.linear(gated, self.project)).computed(residual=x, scale=self.scale)


class Gemma4(Decoder):
    blocks: list[Block]

    def __init__(self, weights: Blueprint, config: Config) -> None:
        width = config.get("hidden_size_per_layer_input", int) and config.size("hidden_size_per_layer_input")
        layers = zip(layer_weights(weights, config), _attentions(weights, config), strict=True)
        blocks = [Block(layer, config, attention, i, width) for i, (layer, attention) in enumerate(layers)]
        super().__init__(weights, config, blocks, table_scale=config.hidden**0.5)
        self.per_layer = PerLayerEmbeddings(weights / "model", config, width) if width else None
        self.cap = config.number("final_logit_softcapping") if config.has("final_logit_softcapping") else None

    def forward(self, graph: Graph) -> Value:
        x = self.embed(graph)
        embeddings = self.per_layer(x) if self.per_layer else None  # [rows, layers * width]
        for block in self.blocks:
            x = block(x, embeddings)
        return x

    def logits(self, x: Value) -> Value:
        return ops.soft_cap(super().logits(x), self.cap) if self.cap else super().logits(x)


def network(config: Config, weights: Blueprint) -> Decoder:
    config.refuse("enable_moe_block")
    if weights.dash:
        raise Unsupported("DASH is not supported for Gemma 4; use it without routers")
    config.choice("use_bidirectional_attention", ["vision"], "vision")  # which leaves text causal
    return Gemma4(weights, Config({"use_bidirectional_attention": False}).over(config))


def _attentions(weights: Blueprint, config: Config) -> list[Attention]:
    usual = [SLIDING if (i + 1) % 6 else FULL for i in range(config.layers)]
    kinds = [*config.layer_types((FULL, SLIDING), usual)[:-1], FULL]  # Transformers overrules the last type too.
    first_shared = config.layers - config.get("num_kv_shared_layers", int, 0)
    attentions, sources = [], dict[str, Attention]()
    for i, (layer, kind) in enumerate(zip(layer_weights(weights, config), kinds, strict=True)):
        heads, source = _heads(config, i, kind), sources.get(kind) if i >= first_shared else None
        if i >= first_shared:
            if not source:
                raise LoadError(f"num_kv_shared_layers in config.json leaves no {kind} layer with keys; correct it")
            heads = replace(source.cache.heads, kv_projections=0)
        attentions.append(Attention(layer / "self_attn", config, heads, rope=layer_rope(config, kind), source=source))
        sources[kind] = source or attentions[-1]
    return attentions


def _heads(config: Config, layer: int, kind: str) -> ops.Heads:
    """The published configs name the full layers' shape `global`. Transformers now saves it layer by layer."""
    keys_are_values, own = kind == FULL and config.flag("attention_k_eq_v"), Config({})
    if config.has("per_layer_config"):  # Its keys are numbers, which may be padded with zeros.
        for key in config.get("per_layer_config", dict):
            if key.lstrip("0") == str(layer).lstrip("0"):
                own = config.section("per_layer_config").section(key)
    elif kind == FULL:
        has_own_kv = keys_are_values and config.has("num_global_key_value_heads")
        kv = config.size("num_global_key_value_heads") if has_own_kv else None
        own = Config({"head_dim": config.size("global_head_dim"), "num_key_value_heads": kv})
    queries, kv, width = head_shape(own.over(config))
    window, norm = config.size("sliding_window") if kind == SLIDING else None, ops.HeadNorm(config.eps, values=True)
    return ops.Heads(queries, kv, width, 1.0, width, norm, window=window, kv_projections=1 if keys_are_values else 2)
