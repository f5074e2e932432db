"""SmolLM3: Llama's block, with no rotation in every fourth layer (NoPE)."""

from pyweb.errors import LoadError
from pyweb.nn import Attention, Block, Blueprint, Config, Decoder, GatedMlp, head_shape, layer_weights, layer_windows
from pyweb.nn.ops import Heads

DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
    "tie_word_embeddings": True,
}


def network(config: Config, weights: Blueprint) -> Decoder:
    queries, kv, width = head_shape(config)
    period = config.size("no_rope_layer_interval")
    # Despite its name, this list has a 1 for each layer that does rotate.
    rotating = config.get("no_rope_layers", list, [(i + 1) % period for i in range(config.layers)])
    if len(rotating) < config.layers:
        raise LoadError(f"no_rope_layers in config.json is too short; give a 0 or 1 for each of {config.layers} layers")
    windows = layer_windows(config, config.flag("use_sliding_window"), lambda layer: not rotating[layer])

    def block(layer: Blueprint, rotates: object, window: int | None) -> Block:
        heads = Heads(queries, kv, width, scale=width**-0.5, rotated=width if rotates else 0, window=window)
        mlp = GatedMlp(layer / "mlp", config, bias=config.flag("mlp_bias"))
        return Block(layer, config, Attention(layer / "self_attn", config, heads), mlp)

    return Decoder(weights, config, [*map(block, layer_weights(weights, config), rotating, windows)])
