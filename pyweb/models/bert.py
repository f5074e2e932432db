"""BERT: learnt positions, attention in both directions, and a layer norm after each addition."""

from pyweb.errors import Unsupported
from pyweb.nn import Blueprint, Config, head_shape, ops
from pyweb.nn.graph import Graph, Tensor, Value
from pyweb.nn.ops.activations import ACTIVATIONS

DEFAULTS = {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu"}
_MAX_TYPES = 64


class Block:
    attention_modules = "self.query", "self.key", "self.value", "output.dense", "output.LayerNorm"
    bias_buckets: tuple[int, ...] = ()

    def __init__(self, weights: Blueprint, config: Config, position_bias: Tensor | None = None) -> None:
        hidden, inner, eps = config.hidden, config.size("intermediate_size"), config.number("layer_norm_eps")
        (heads, _, width), inside, (*qkv, out, norm) = head_shape(config), weights / "attention", self.attention_modules
        self.qkv, self.position_bias = inside.linear(hidden, dict.fromkeys(qkv, hidden), bias=True), position_bias
        self.cache = weights.kv_cache(ops.Heads(heads, heads, width, width**-0.5, 0, bias_buckets=self.bias_buckets))
        self.out = inside.linear(hidden, {out: hidden}, bias=True)
        self.attention_norm = inside.layer_norm(norm, hidden, eps)
        self.up = weights.linear(hidden, {"intermediate.dense": inner}, bias=True)
        self.activation = config.choice("hidden_act", ACTIVATIONS)
        self.down = weights.linear(inner, {"output.dense": hidden}, bias=True)
        self.mlp_norm = weights.layer_norm("output.LayerNorm", hidden, eps)

    def __call__(self, x: Value) -> Value:
        attended = ops.attention(ops.linear(x, self.qkv), self.cache, rotations=None, position_bias=self.position_bias)
        x = self.attention_norm(ops.linear(attended, self.out, residual=x))
        inner = ops.linear(x, self.up, activation=self.activation)
        return self.mlp_norm(ops.linear(inner, self.down, residual=x))


class Encoder:
    def __init__(self, weights: Blueprint, config: Config, first_position: int = 0) -> None:
        config.refuse("is_decoder")
        config.choice("position_embedding_type", ["absolute"], "absolute")
        if config.hidden != head_shape(config)[0] * head_shape(config)[2]:
            raise Unsupported(
                "this shape of BERT is not supported; its heads times their width must equal its hidden size"
            )
        weights.attend_both_ways()
        self.vocabulary, self.hidden = config.size("vocab_size"), config.hidden
        positions, inputs = config.size("max_position_embeddings"), weights / "embeddings"
        self.table = inputs.table("word_embeddings", self.vocabulary, self.hidden)
        self.positions = inputs.array(
            "position_embeddings.weight", positions, self.hidden, rows=range(first_position, positions)
        )
        self.segments = self._segments(inputs, config)
        self.norm = inputs.layer_norm("LayerNorm", self.hidden, config.number("layer_norm_eps"))
        self.blocks = self._blocks(weights / "encoder", config)

    def _segments(self, weights: Blueprint, config: Config) -> list[Tensor]:
        """The vector of each token type. Only a reranker's texts have more than the first."""
        types = config.size("type_vocab_size", most=_MAX_TYPES)
        return [
            weights.array("token_type_embeddings.weight", types, self.hidden, rows=range(i, i + 1))
            for i in range(types if weights.reranks else 1)
        ]

    def _blocks(self, weights: Blueprint, config: Config) -> list[Block]:
        return [Block(weights / f"layer.{i}", config) for i in range(config.layers)]

    def forward(self, graph: Graph) -> Value:
        x = self.norm(ops.embed(graph, self.table, positions=self.positions, segments=self.segments))
        for block in self.blocks:
            x = block(x)
        return x

    def states(self, x: Value) -> Value:
        return x


def network(config: Config, weights: Blueprint) -> Encoder:
    encoder = Encoder(weights, config)
    if weights.reranks:
        hidden = config.hidden
        weights.head += [weights.dense("pooler.dense", hidden, hidden, "tanh"), weights.dense("classifier", hidden, 1)]
    return encoder
