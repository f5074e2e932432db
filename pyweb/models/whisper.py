"""Whisper: an encoder that reads a window's spectrogram, and a decoder that attends to it as it writes the text."""

from dataclasses import replace

import numpy as np

from pyweb.errors import LoadError, Unsupported
from pyweb.nn import Blueprint, Config, EncoderBlock, Mlp, ops
from pyweb.nn.graph import Graph, Value, round_up
from pyweb.nn.ops.activations import ACTIVATIONS
from pyweb.nn.ops.cross_attention import cross_attention, store_for_cross_attention
from pyweb.nn.step import MAX_ROWS, MAX_SEQUENCES, PAGE

DEFAULTS = {
    "max_position_embeddings": 448,
    "max_target_positions": 448,
    "max_source_positions": 1500,
    "num_mel_bins": 80,
    "activation_function": "gelu",
}
_EPS = 1e-5


def _heads(config: Config, side: str, kv_cache: str = "f16") -> ops.Heads:
    hidden, count = config.size("d_model"), config.size(f"{side}_attention_heads")
    if hidden % count:
        raise LoadError(f"config.json has {count} {side} heads, which do not divide its d_model; correct it")
    return ops.Heads(count, count, hidden // count, (hidden // count) ** -0.5, rotated=0, kv_cache=kv_cache)


def _projections(weights: Blueprint, hidden: int, *names: str) -> ops.Linear:
    """One product for several projections. That of the keys has no bias."""
    weight = weights.linear(hidden, dict.fromkeys(names, hidden)).weight
    return ops.Linear(weight, weights.spaced_vector([None if n == "k_proj" else f"{n}.bias" for n in names], hidden))


def _block(weights: Blueprint, config: Config, side: str, cache: ops.KvCache) -> EncoderBlock:
    hidden, activation = config.size("d_model"), config.choice("activation_function", ACTIVATIONS)
    qkv = _projections(weights / "self_attn", hidden, "q_proj", "k_proj", "v_proj")
    mlp = Mlp(weights, hidden, config.size(f"{side}_ffn_dim"), activation, "fc1", "fc2")
    norms = "self_attn_layer_norm", "final_layer_norm"
    return EncoderBlock(weights, cache, qkv, mlp, out="self_attn.out_proj", norms=norms, eps=_EPS)


def _layers(weights: Blueprint, config: Config, side: str) -> list[Blueprint]:
    return [weights / f"layers.{i}" for i in range(config.size(f"{side}_layers", most=1024))]


class Encoder:
    def __init__(self, weights: Blueprint, config: Config) -> None:
        self.width, self.bins = config.size("d_model"), config.size("num_mel_bins")
        self.length = config.size("max_source_positions", most=MAX_ROWS // 2)
        """The states of a window. Each stands for two frames of the spectrogram."""
        self.first = weights.convolution("conv1", self.bins, self.width, 3, bias=True)
        self.second = weights.convolution("conv2", self.width, self.width, 3, bias=True)
        self.positions = weights.array("embed_positions.weight", self.length, self.width)
        self.cache = ops.KvCache(_heads(config, "encoder"), 2 * self.length)
        self.blocks = [_block(each, config, "encoder", self.cache) for each in _layers(weights, config, "encoder")]
        self.norm = weights.layer_norm("layer_norm", self.width, _EPS)

    def forward(self, spectrogram: Value) -> Value:
        x = ops.linear(ops.unfold(spectrogram, 3, padding=1, channels_first=True), self.first, activation="gelu")
        x = ops.unfold(x, 3, stride=2, padding=1, channels_first=True)  # [frames / 2, 3 * hidden]
        positions = ops.take_rows(x.graph, self.positions, by="position")
        x = ops.linear(x, self.second, activation="gelu", residual=positions)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


class DecoderBlock:
    """An encoder's block, with cross-attention between its own attention and its MLP."""

    def __init__(self, weights: Blueprint, config: Config, slots: int, cross_slots: int) -> None:
        hidden, heads, cross = (
            config.size("d_model"),
            _heads(config, "decoder", weights.kv_format),
            weights / "encoder_attn",
        )
        self.own = _block(weights, config, "decoder", ops.KvCache(heads, slots))
        self.cross_cache = ops.KvCache(replace(heads, kv_projections=0), cross_slots)
        self.cross_norm = weights.layer_norm("encoder_attn_layer_norm", hidden, _EPS)
        self.query, self.out = (cross.linear(hidden, {name: hidden}, bias=True) for name in ("q_proj", "out_proj"))
        self.key_value = _projections(cross, hidden, "k_proj", "v_proj")

    def __call__(self, x: Value) -> Value:
        x = self.own.attend(x)
        attended = cross_attention(ops.linear(self.cross_norm(x), self.query), self.cross_cache)
        return self.own.feed_forward(ops.linear(attended, self.out, residual=x))


class Whisper:
    def __init__(self, weights: Blueprint, config: Config) -> None:
        config.refuse("scale_embedding")
        self.vocabulary, self.hidden = config.size("vocab_size"), config.size("d_model")
        self.encoder, decoder = Encoder(weights / "model.encoder", config), weights / "model.decoder"
        positions = config.size("max_target_positions")
        self.length = min(positions, weights.context)
        """The most tokens of a window, with its prompt."""
        self.slots, self.cross_slots = round_up(self.length, PAGE), round_up(self.encoder.length, PAGE)
        """The slots that one window takes in each layer's KV cache, and in its cross-attention cache."""
        self.table = decoder.table("embed_tokens", self.vocabulary, self.hidden)
        self.positions = decoder.array("embed_positions.weight", positions, self.hidden)
        is_tied = config.flag("tie_word_embeddings", True)
        self.head = ops.Linear(self.table if is_tied else weights.table("proj_out", self.vocabulary, self.hidden))
        self.no_segment = weights.constant("no segment", (1, self.hidden), lambda: np.zeros(self.hidden, np.float32))
        slots = MAX_SEQUENCES * self.slots, MAX_SEQUENCES * self.cross_slots
        self.blocks = [DecoderBlock(each, config, *slots) for each in _layers(decoder, config, "decoder")]
        self.norm = decoder.layer_norm("layer_norm", self.hidden, _EPS)

    def store(self, states: Value) -> None:
        """Keeps every layer's keys and values for the encoder's states."""
        for block in self.blocks:
            store_for_cross_attention(ops.linear(states, block.key_value), block.cross_cache)

    def forward(self, graph: Graph) -> Value:
        x = ops.embed(graph, self.table, positions=self.positions, segments=[self.no_segment])
        for block in self.blocks:
            x = block(x)
        return x

    def states(self, x: Value) -> Value:
        return self.norm(x)

    def logits(self, x: Value) -> Value:
        return ops.linear(self.norm(x), self.head)


def network(config: Config, weights: Blueprint) -> Whisper:
    if weights.embeds:
        raise Unsupported("Whisper is a speech model, which reads no text; use a language model")
    weights.transcribes = True
    return Whisper(weights, config)
