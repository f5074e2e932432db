"""Translates a GGUF file's metadata to Transformers' `config.json`, with llama.cpp's defaults for missing keys."""

from collections.abc import Collection, Sequence
from typing import Any

from pyweb.weights.gguf.reader import Metadata

_FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
"""Transformers' `model_type` for each GGUF architecture."""
_MAX_LAYERS = 1024
_GEMMA3_27B_LAYERS = 62
_NEUTRAL = {
    "attention.scale": 0.0,
    "attention.clamp_kqv": 0.0,
    "attention.max_alibi_bias": 0.0,
    "rope.scaling.attn_factor": 1.0,
}
_YARN_EXTRAS = ("yarn_log_multiplier", "yarn_ext_factor", "yarn_attn_factor")


def architecture(metadata: Metadata) -> str:
    if (kind := metadata.text("general.type", "model")) in ("adapter", "mmproj", "imatrix"):
        raise metadata.unsupported("general.type", kind, "whole language models only")
    return metadata.choice("general.architecture", _FAMILIES)


def model_config(metadata: Metadata, tensors: Collection[str], rope_factors: Sequence[float] = ()) -> dict[str, Any]:
    name = architecture(metadata)
    model = metadata.under(name)
    hidden, heads = model.size("embedding_length"), model.size("attention.head_count")
    width = model.size("attention.key_length", hidden // heads)
    _refuse_variants(model, width)
    config: dict[str, Any] = {
        "model_type": _FAMILIES[name],
        "vocab_size": metadata.length("tokenizer.ggml.tokens"),
        "hidden_size": hidden,
        "intermediate_size": model.size("feed_forward_length"),
        "num_hidden_layers": model.size("block_count", most=_MAX_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": model.size("attention.head_count_kv", heads),
        "head_dim": width,
        "max_position_embeddings": model.size("context_length"),
        "rms_norm_eps": model.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_parameters": {"rope_theta": model.number("rope.freq_base", 10_000.0), **_scaling(model, rope_factors)},
    }
    return config | _gemma3(model, config) if name == "gemma3" else config


def _refuse_variants(model: Metadata, width: int) -> None:
    """Refuses models that borrow a supported architecture's name but compute something else, such as Mixtral."""
    for key, usual in {"expert_count": 0, "attention.value_length": width, "rope.dimension_count": width}.items():
        if (value := model.whole(key, usual)) != usual:
            raise model.unsupported(key, value, f"only {usual}")
    for key, neutral in _NEUTRAL.items():
        if (number := model.number(key, neutral)) != neutral:
            raise model.unsupported(key, number, "only models without it")
    if pooling := model.whole("pooling_type", 0):  # The file lacks the prompts that such a model needs.
        raise model.unsupported("pooling_type", pooling, "embedding models only as sentence-transformers checkpoints")
    if not model.flag("attention.causal", True):
        raise model.unsupported("attention.causal", False, "only causal models from GGUF files")


def _scaling(model: Metadata, rope_factors: Sequence[float]) -> dict[str, Any]:
    scaling = model.under("rope.scaling")
    kind = scaling.choice("type", ("none", "linear", "yarn"), "linear")
    factor = 1.0 if kind == "none" else scaling.number("factor", model.number("rope.scale_linear", 0.0)) or 1.0
    if kind == "yarn":
        if rope_factors:
            raise scaling.unsupported("type", kind, "it only without a rope_freqs tensor")
        for key in _YARN_EXTRAS:
            if key in scaling:
                raise scaling.unsupported(key, scaling.number(key), "only models without it")
        return {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": scaling.size("original_context_length", model.size("context_length")),
            "beta_fast": scaling.number("yarn_beta_fast", 32.0),
            "beta_slow": scaling.number("yarn_beta_slow", 1.0),
        }
    if rope_factors:  # For Llama 3's scaling, the file keeps only the resulting factor of each frequency.
        return {"rope_type": "factors", "factors": [each * factor for each in rope_factors]}
    return {"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor}


def _gemma3(model: Metadata, config: dict[str, Any]) -> dict[str, Any]:
    layers, window = config["num_hidden_layers"], model.whole("attention.sliding_window", 0)
    pattern = "attention.sliding_window_pattern"
    if model.is_list(pattern):
        sliding = list(map(bool, model.numbers(pattern, layers)))
    else:
        period = model.size(pattern, 6)
        sliding = [(layer + 1) % period != 0 for layer in range(layers)]
    # GGUF does not store the query scale. Only the 27B model's differs, and llama.cpp tells it by its layer count.
    hidden_per_head = config["hidden_size"] // config["num_attention_heads"]
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": hidden_per_head if layers == _GEMMA3_27B_LAYERS else config["head_dim"],
        "final_logit_softcapping": model.number("final_logit_softcapping", 0.0) or None,
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if slides and window else "full_attention" for slides in sliding],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": model.number("rope.freq_base_swa", 10_000.0)},
        },
    }
