"""The layers that most families share, and the decoder that stacks them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

from pyweb.errors import LoadError, Unsupported
from pyweb.nn import ops
from pyweb.nn.blueprint import Blueprint
from pyweb.nn.config import Config
from pyweb.nn.graph import Graph, Tensor, Value
from pyweb.nn.ops.activations import ACTIVATIONS
from pyweb.nn.rope import longest_context, rope_settings, rotations

_WIDEST_HEAD = 512
_GEMMAS_NORMS = [f"{name}_layernorm" for name in ("input", "post_attention", "pre_feedforward", "post_feedforward")]


def head_shape(config: Config) -> tuple[int, int, int]:
    """Query heads, KV heads, and the width of each."""
    queries = config.size("num_attention_heads")
    kv, width = config.size("num_key_value_heads", queries), config.size("head_dim", config.hidden // queries)
    if queries % kv:
        raise LoadError(f"config.json has {queries} attention heads, which its {kv} KV heads do not divide; correct it")
    if width > _WIDEST_HEAD:
        raise Unsupported(f"heads of {width} channels are not supported; pyweb runs up to {_WIDEST_HEAD}")
    return queries, kv, width


def layer_windows(
    config: Config, enabled: bool = True, slides: Callable[[int], bool] = lambda layer: True
) -> list[int | None]:
    """Each layer's sliding window. `slides` says which layers have one, if the config does not list their types."""
    has_window = enabled and config.has("sliding_window") and not config.is_null("sliding_window")
    window = config.size("sliding_window") if has_window else None
    if window and window >= longest_context(config):  # Phi-3.5's way to say that it has none
        window = None
    default = ["sliding_attention" if window and slides(i) else "full_attention" for i in range(config.layers)]
    kinds = config.layer_types(("full_attention", "sliding_attention"), default)
    return [window if kind == "sliding_attention" else None for kind in kinds]


def qwen_windows(config: Config) -> list[int | None]:
    """Each layer's sliding window, as Qwen's configs give them."""
    enabled, config = config.flag("use_sliding_window"), config.over(Config({"sliding_window": 4096}))
    return layer_windows(config, enabled, lambda layer: layer >= config.get("max_window_layers", int, 28))


class Layer(Protocol):
    def __call__(self, x: ops.Normed, residual: Value | None = None) -> Value:
        """`layer(x) + residual`. The norm and the addition are fused into the layer's products."""


class Attention:
    def __init__(
        self,
        weights: Blueprint,
        config: Config,
        heads: ops.Heads,
        *,
        rope: Config | None = None,
        qkv_bias: bool = False,
        norm_names: tuple[str, str] = ("q_norm", "k_norm"),
        fused: str | None = None,
        out: str = "o_proj",
        source: "Attention | None" = None,
    ) -> None:
        """`source` is the earlier layer whose keys and values this one reads, if it has none of its own."""
        if heads.rotated % 2 or heads.rotated > heads.width:
            raise LoadError(
                f"config.json would rotate {heads.rotated} of a head's {heads.width} channels; "
                f"RoPE needs an even number up to {heads.width}"
            )
        kv, bias = heads.kv * heads.width, config.flag("attention_bias")
        projections = {"q_proj": heads.queries * heads.query_stride}
        projections |= dict.fromkeys(["k_proj", "v_proj"][: heads.kv_projections], kv)
        if fused:  # the one module that has all three
            projections = {fused: sum(projections.values())}
        self.router = _router(weights, heads)
        index = {"router.qk_proj": 2 * self.router.dash.width} if self.router else {}
        unbiased = ({"g_proj": heads.queries} if heads.head_gates else {}) | index
        self.qkv = weights.linear(config.hidden, projections | unbiased, bias or qkv_bias, unbiased=len(unbiased))
        norms = {f"{name}.weight": heads.width for name in norm_names[: 1 + heads.appends]}
        self.qk_norm = weights.vector(norms) if heads.norm else None
        self.rotations = rotations(rope or rope_settings(config), heads.rotated, weights) if heads.rotated else None
        self.cache = weights.kv_cache(replace(heads, spare=sum(index.values())))
        if source:
            self.cache.parts = source.cache.parts
        self.out = weights.linear(heads.queries * heads.width, {out: config.hidden}, bias)

    def __call__(self, x: ops.Normed, residual: Value | None = None) -> Value:
        return self.attend(ops.linear(x, self.qkv), residual)

    def attend(self, qkv: Value, residual: Value | None = None) -> Value:
        """All that follows the projection `qkv`, which is `[rows, (query heads + 2 * KV heads) * head width]`."""
        reads = ops.dash_route(qkv, self.router) if self.router else None
        quantized = self.out.weight.quantized
        # [rows, query heads * width]
        attended = ops.attention(qkv, self.cache, self.rotations, self.qk_norm, reads, may_round=quantized)
        return ops.linear(attended, self.out, residual=residual)  # [rows, hidden]


def _router(weights: Blueprint, heads: ops.Heads) -> ops.DashRouter | None:
    dash, own = weights.dash, weights / "router"
    if dash is None or weights.module not in dash.layers:
        return None
    if heads.window:
        raise LoadError(f"the pack routes {weights.module}, which has a sliding window; run fit-router again")
    vectors = own.vector(dict.fromkeys(["q_norm", "k_norm", "head_cls"], dash.width) | {"constants": 3})
    router = ops.DashRouter(dash, vectors, rotations(Config({"rope_theta": dash.theta}), dash.width, own))
    weights.caches.append(router)
    return router


class GatedMlp:
    def __init__(
        self,
        weights: Blueprint,
        config: Config,
        *,
        bias: bool = False,
        activation: str = "hidden_act",
        fused: str | None = None,
        gate: str = "gate_proj",
        up: str = "up_proj",
        down: str = "down_proj",
    ) -> None:
        """`fused` names the one module that has both the gate and the up projection, if they are stored so."""
        inner = config.size("intermediate_size")
        self.activation = config.choice(activation, ACTIVATIONS, "silu")
        if fused:
            self.gate, self.up = weights.linear_halves(config.hidden, fused, inner)
        else:
            self.gate = weights.linear(config.hidden, {gate: inner}, bias)
            self.up = weights.linear(config.hidden, {up: inner}, bias)
        self.down = weights.linear(inner, {down: config.hidden}, bias)

    def __call__(self, x: Value | ops.Normed, residual: Value | None = None) -> Value:
        inner = ops.gated(x, self.gate, self.up, self.activation)  # [rows, intermediate]
        return ops.linear(inner, self.down, residual=residual)  # [rows, hidden]


class Block:
    """A layer that mixes tokens and then an MLP, each of which reads the normalized residual stream and adds to it."""

    def __init__(
        self,
        weights: Blueprint,
        config: Config,
        mixer: Layer,
        mlp: Layer,
        norm_offset: float = 0.0,
        norms: Sequence[str] = ("input_layernorm", "post_attention_layernorm"),
    ) -> None:
        self.mixer, self.mlp = mixer, mlp
        self.mixer_norm, self.mlp_norm = (weights.rms_norm(n, config.hidden, config.eps, norm_offset) for n in norms)

    def __call__(self, x: Value) -> Value:
        x = self.mixer(self.mixer_norm(x), residual=x)
        return self.mlp(self.mlp_norm(x), residual=x)


class SandwichBlock:
    """A `Block` that also normalizes each layer's output before it is added. `norms` are in the order of their use."""

    def __init__(
        self,
        weights: Blueprint,
        config: Config,
        mixer: Layer,
        mlp: Layer,
        norm_offset: float = 0.0,
        norms: Sequence[str] = _GEMMAS_NORMS,
    ) -> None:
        self.mixer, self.mlp = mixer, mlp
        self.before_mixer, self.after_mixer, self.before_mlp, self.after_mlp = (
            weights.rms_norm(name, config.hidden, config.eps, norm_offset) for name in norms
        )

    def __call__(self, x: Value, scale: Tensor | None = None) -> Value:
        x = self.after_mixer(self.mixer(self.before_mixer(x))).computed(residual=x)
        return self.after_mlp(self.mlp(self.before_mlp(x))).computed(residual=x, scale=scale)


def layer_weights(weights: Blueprint, config: Config) -> list[Blueprint]:
    return [weights / f"model.layers.{i}" for i in range(config.layers)]


class Network(Protocol):
    """What a family's `network` function returns."""

    vocabulary: int
    hidden: int

    def forward(self, graph: Graph) -> Value:
        """The step's rows through every layer: `[rows, hidden]`."""

    def states(self, x: Value) -> Value:
        """The last hidden states, which embeddings are pooled from, given the result of `forward`."""


class Decoder:
    """A token table, a stack of causal blocks, and an output head."""

    def __init__(
        self,
        weights: Blueprint,
        config: Config,
        blocks: Sequence[Callable[[Value], Value]],
        *,
        norm: str = "model.norm",
        norm_offset: float = 0.0,
        table_scale: float = 1.0,
        logit_scale: float = 1.0,
    ) -> None:
        if weights.causal:
            config.refuse("use_bidirectional_attention")
        if weights.causal and not config.flag("is_causal", True):
            raise Unsupported("is_causal in config.json is false; pyweb attends in both directions only in encoders")
        self.vocabulary, self.hidden = config.size("vocab_size"), config.hidden
        self.table, self.table_scale = weights.table("model.embed_tokens", self.vocabulary, self.hidden), table_scale
        self.blocks = blocks
        self.norm = weights.rms_norm(norm, self.hidden, config.eps, norm_offset)
        if logit_scale != 1 and not weights.embeds:  # The last norm's weights scale the logits at no cost.
            weights.scales[self.norm.weight] = logit_scale
        own_head = not (config.flag("tie_word_embeddings") or weights.embeds)
        self.head = ops.Linear(weights.table("lm_head", self.vocabulary, self.hidden) if own_head else self.table)

    def embed(self, graph: Graph) -> Value:
        return ops.embed(graph, self.table, self.table_scale, given=graph.given_rows)  # [rows, hidden]

    def forward(self, graph: Graph) -> Value:
        x = self.embed(graph)
        for block in self.blocks:
            x = block(x)
        return x

    def states(self, x: Value) -> Value:
        return self.norm(x).computed()

    def logits(self, x: Value) -> Value:
        return ops.linear(self.norm(x), self.head)  # [rows, vocabulary]
