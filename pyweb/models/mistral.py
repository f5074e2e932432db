"""Mistral: Llama's block, with a sliding window in the first models."""

from pyweb.nn import Attention, Block, Blueprint, Config, Decoder, GatedMlp, head_shape, layer_weights, layer_windows
from pyweb.nn.ops import Heads

DEFAULTS = {
    "vocab_size": 32_000,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "sliding_window": 4096,
}


def network(config: Config, weights: Blueprint, temperature: tuple[float, int] | None = None) -> Decoder:
    queries, kv, width = head_shape(config)

    def block(layer: Blueprint, window: int | None) -> Block:
        heads = Heads(queries, kv, width, scale=width**-0.5, rotated=width, window=window, temperature=temperature)
        return Block(layer, config, Attention(layer / "self_attn", config, heads), GatedMlp(layer / "mlp", config))

    return Decoder(weights, config, [*map(block, layer_weights(weights, config), layer_windows(config))])
