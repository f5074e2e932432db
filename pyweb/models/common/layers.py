"""The blocks that most families share."""

from collections.abc import Callable, Sequence

from pyweb import ops
from pyweb.errors import LoadError, Unsupported
from pyweb.graph import Graph, Value
from pyweb.models.common.blueprint import Blueprint
from pyweb.models.common.config import Config
from pyweb.models.common.rope import rotations
from pyweb.ops.activations import ACTIVATIONS

_WIDEST_HEAD = 256


def head_counts(config: Config) -> tuple[int, int]:
    """Query heads and KV heads."""
    queries = config.size("num_attention_heads")
    kv = config.size("num_key_value_heads", queries)
    if queries % kv:
        raise LoadError(f"config.json has {queries} attention heads, which its {kv} KV heads do not divide")
    return queries, kv


def qwen_windows(config: Config) -> list[int | None]:
    """Each layer's sliding window, as Qwen's configs give them."""
    sliding = config.flag("use_sliding_window") and config.has("sliding_window")
    dense_layers = config.get("max_window_layers", int, 28) if sliding else config.layers
    default = ["full_attention" if i < dense_layers else "sliding_attention" for i in range(config.layers)]
    kinds = config.layer_types(("full_attention", "sliding_attention"), default)
    return [config.size("sliding_window") if sliding and kind == "sliding_attention" else None for kind in kinds]


class Attention:
    def __init__(self, weights: Blueprint, hidden: int, heads: ops.Heads, rope: Config, bias: bool = False) -> None:
        if heads.width > _WIDEST_HEAD or heads.rotated % 2:
            raise Unsupported(f"heads of {heads.width} channels are not supported, only even widths to {_WIDEST_HEAD}")
        kv = heads.kv * heads.width
        self.qkv = weights.linear(
            hidden, {"q_proj": heads.queries * heads.query_stride, "k_proj": kv, "v_proj": kv}, bias
        )
        norms = {"q_norm.weight": heads.width, "k_norm.weight": heads.width}
        self.qk_norm = weights.vector(norms) if heads.norm else None
        self.rotations = rotations(rope, heads.rotated, weights)
        self.cache = weights.kv_cache(heads)
        self.out = weights.linear(heads.queries * heads.width, {"o_proj": hidden}, bias)

    def __call__(self, x: ops.Normed, residual: Value | None = None) -> Value:
        qkv = ops.linear(x, self.qkv)  # [rows, (query heads + 2 * KV heads) * head width]
        attended = ops.attention(qkv, self.cache, self.rotations, self.qk_norm)  # [rows, query heads * head width]
        return ops.linear(attended, self.out, residual=residual)  # [rows, hidden]


class GatedMlp:
    def __init__(self, weights: Blueprint, config: Config, bias: bool = False) -> None:
        inner = config.size("intermediate_size")
        self.activation = config.choice("hidden_act", ACTIVATIONS, "silu")
        self.gate = weights.linear(config.hidden, {"gate_proj": inner}, bias)
        self.up = weights.linear(config.hidden, {"up_proj": inner}, bias)
        self.down = weights.linear(inner, {"down_proj": config.hidden}, bias)

    def __call__(self, x: ops.Normed, residual: Value | None = None) -> Value:
        inner = ops.gated(x, self.gate, self.up, self.activation)  # [rows, intermediate]
        return ops.linear(inner, self.down, residual=residual)  # [rows, hidden]


class Block:
    """Attention and then an MLP, each of which reads the normalized stream and adds to it."""

    def __init__(self, weights: Blueprint, config: Config, attention: Attention, mlp: GatedMlp) -> None:
        eps = config.number("rms_norm_eps", 1e-6)
        self.attention, self.mlp = attention, mlp
        self.attention_norm = weights.rms_norm("input_layernorm", config.hidden, eps)
        self.mlp_norm = weights.rms_norm("post_attention_layernorm", config.hidden, eps)

    def __call__(self, x: Value) -> Value:
        x = self.attention(self.attention_norm(x), residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class Decoder:
    """A token table, a stack of blocks, and an output head."""

    def __init__(self, weights: Blueprint, config: Config, blocks: Sequence[Callable[[Value], Value]]) -> None:
        self.vocabulary, self.hidden = config.size("vocab_size"), config.hidden
        self.table = weights.table("model.embed_tokens", self.vocabulary, self.hidden)
        self.blocks = blocks
        self.norm = weights.rms_norm("model.norm", self.hidden, config.number("rms_norm_eps", 1e-6))
        tied = config.flag("tie_word_embeddings")
        self.head = ops.Linear(self.table if tied else weights.table("lm_head", self.vocabulary, self.hidden))

    def forward(self, graph: Graph) -> Value:
        x = ops.embed(graph, self.table)  # [rows, hidden]
        for block in self.blocks:
            x = block(x)
        return x

    def logits(self, x: Value) -> Value:
        return ops.linear(self.norm(x), self.head)  # [rows, vocabulary]
