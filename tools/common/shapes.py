"""The configs of real models, cut down to the settings that affect speed."""

from typing import Any


def _decoder(
    family: str, vocabulary: int, hidden: int, inner: int, layers: int, heads: tuple[int, int, int]
) -> dict[str, Any]:
    return {
        "model_type": family,
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)),
        "max_position_embeddings": 40_960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }


SHAPES = {
    "tiny": _decoder("qwen3", 1024, 256, 512, 2, (4, 2, 64)),
    "qwen3-0.6b": _decoder("qwen3", 151_936, 1024, 3072, 28, (16, 8, 128)),
    "qwen3-4b": _decoder("qwen3", 151_936, 2560, 9728, 36, (32, 8, 128)),
    "qwen3.5-0.8b": _decoder("qwen3_5_text", 248_320, 1024, 3584, 24, (8, 2, 256)) | {"linear_num_value_heads": 16},
    "gemma-3-1b": _decoder("gemma3_text", 262_144, 1152, 6912, 26, (4, 1, 256)) | {"sliding_window": 512},
    "granite-1b-a400m": _decoder("granitemoe", 49_155, 1024, 512, 24, (16, 8, 64))
    | {"num_local_experts": 32, "num_experts_per_tok": 8, "attention_multiplier": 0.125},
    "minilm": {
        "model_type": "bert",
        "vocab_size": 30_522,
        "hidden_size": 384,
        "intermediate_size": 1536,
        "num_hidden_layers": 6,
        "num_attention_heads": 12,
    },
}
