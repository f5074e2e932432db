"""Translates a GGUF file's metadata to Transformers' `config.json`, with llama.cpp's defaults for missing keys."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pyweb.weights.gguf.reader import Metadata, TensorInfo

Json = dict[str, Any]
Factors = Mapping[str, Sequence[float]]
"""The values of a file's `ROPE_TENSORS`, by name."""

_FREQUENCIES, _SHORT, _LONG = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
ROPE_TENSORS = (_FREQUENCIES, _SHORT, _LONG)
"""RoPE's divisors, which GGUF stores as tensors and so not in the header."""
_MAX_LAYERS = 1024
_GEMMA3_27B_LAYERS = 62
_GEMMA3_SCALED_CONTEXT = 131_072
_NEUTRAL = {
    "attention.scale": 0.0,
    "attention.clamp_kqv": 0.0,
    "attention.max_alibi_bias": 0.0,
    "attention.temperature_scale": 0.0,
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.yarn_log_multiplier": 0.0,
}
_KV_HEADS, _INNER = "attention.head_count_kv", "feed_forward_length"
"""These keys may hold a number for each layer, which may differ only if the architecture `reads` that key."""
_EXPERTS, _ROTATED = "expert_count", "rope.dimension_count"
_YARN_EXTRAS = ("yarn_ext_factor", "yarn_attn_factor")


class Architecture(NamedTuple):
    model_type: str
    """Transformers' name for it."""
    settings: Callable[[Metadata, Json, Factors], Json] = lambda model, config, factors: {}
    """Its own part of the config, given the part that all have."""
    reads: tuple[str, ...] = ()
    """The keys and RoPE tensors that it handles itself. In other architectures, an unusual value of one is refused."""
    interleaved: bool = False
    """Whether llama.cpp permutes its query and key rows, so that RoPE pairs neighbours instead of halves."""
    norm_offset: float = 0.0
    """What llama.cpp adds to the weights of its norms."""
    unused: str = "(?!)"
    """A pattern for the names of the tensors that its files may have and that a text model has no use for."""


def architecture(metadata: Metadata) -> str:
    if (kind := metadata.text("general.type", "model")) in ("adapter", "mmproj", "imatrix"):
        raise metadata.unsupported("general.type", kind, "whole language models only")
    return metadata.choice("general.architecture", ARCHITECTURES)


def model_config(metadata: Metadata, tensors: Mapping[str, TensorInfo], factors: Factors) -> Json:
    name = architecture(metadata)
    model, own = metadata.under(name), ARCHITECTURES[name]
    hidden, heads = model.size("embedding_length"), model.size("attention.head_count")
    width = model.size("attention.key_length", hidden // heads)
    _refuse_variants(model, width, own.reads)
    rows, eps = metadata.length("tokenizer.ggml.tokens"), None
    if name == "gemma3":  # Ollama's files have no epsilon, and may list an image token that has no row.
        eps = 1e-6
        if (table := tensors.get("token_embd.weight")) and table.shape[0] == rows - 1:
            rows -= 1
    config: Json = {
        "model_type": own.model_type,
        "vocab_size": rows,
        "hidden_size": hidden,
        "intermediate_size": None if _INNER in own.reads else model.size(_INNER),
        "num_hidden_layers": model.size("block_count", most=_MAX_LAYERS),
        "num_attention_heads": heads,
        "num_key_value_heads": None
        if _KV_HEADS in own.reads
        else _same(model, _KV_HEADS, _by_layer(model, _KV_HEADS, heads)),
        "head_dim": width,
        "max_position_embeddings": model.size("context_length"),
        "rms_norm_eps": model.number("attention.layer_norm_rms_epsilon", eps),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
        "rope_parameters": {"rope_theta": model.number("rope.freq_base", 10_000.0), **_scaling(model, factors)},
    }
    config |= own.settings(model, config, factors)
    if name == "gemma4":  # Only a missing tensor says that the full layers' keys give their values too.
        config["attention_k_eq_v"] = f"blk.{config['layer_types'].index('full_attention')}.attn_v.weight" not in tensors
    return config


def _by_layer(model: Metadata, key: str, default: int | None = None) -> list[int]:
    layers = model.size("block_count", most=_MAX_LAYERS)
    if not model.is_list(key):
        return [model.size(key, default)] * layers
    if any(type(size) is not int or size < 0 for size in model.numbers(key, layers)):
        raise model.wrong(key, "a list of whole numbers")
    return [*map(int, model.numbers(key, layers))]


def _same(model: Metadata, key: str, sizes: Sequence[int]) -> int:
    if not sizes[0] or len(set(sizes)) > 1:
        raise model.unsupported(key, sizes, "only models with the same number in every layer")
    return sizes[0]


def _refuse_variants(model: Metadata, width: int, reads: tuple[str, ...]) -> None:
    """Refuses models that borrow a supported architecture's name but compute something else, such as Mixtral."""
    for key, usual in {_EXPERTS: 0, "attention.value_length": width, _ROTATED: width}.items():
        if key not in reads and (value := model.whole(key, usual)) != usual:
            raise model.unsupported(key, value, f"only {usual}")
    for key, neutral in _NEUTRAL.items():
        if key not in reads and (number := model.number(key, neutral)) != neutral:
            raise model.unsupported(key, number, "only models without it")
    if pooling := model.whole("pooling_type", 0):  # The file lacks the prompts that such a model needs.
        raise model.unsupported("pooling_type", pooling, "embedding models only as sentence-transformers checkpoints")
    if not model.flag("attention.causal", True):
        raise model.unsupported("attention.causal", False, "only causal models from GGUF files")


def _scaling(model: Metadata, factors: Factors) -> Json:
    scaling, rope_factors = model.under("rope.scaling"), factors.get(_FREQUENCIES)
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


def _gemma3(model: Metadata, config: Json, factors: Factors) -> Json:
    layers, window = config["num_hidden_layers"], model.whole("attention.sliding_window", 0)
    pattern = "attention.sliding_window_pattern"
    if model.is_list(pattern):
        sliding = list(map(bool, model.numbers(pattern, layers)))
    else:
        period = model.size(pattern, 6)
        sliding = [(layer + 1) % period != 0 for layer in range(layers)]
    # GGUF does not store the query scale. Only the 27B model's differs, and llama.cpp tells it by its layer count.
    hidden_per_head = config["hidden_size"] // config["num_attention_heads"]
    # Ollama's files name the bases otherwise or not at all, and then leave out the scaling of the models from 4B up.
    full = config["rope_parameters"]
    if "rope.freq_base" not in model:
        full = full | {"rope_theta": model.number("rope.global.freq_base", 1e6)}
        large = config["max_position_embeddings"] >= _GEMMA3_SCALED_CONTEXT or "mm.tokens_per_image" in model
        if large and "rope.scaling.factor" not in model:
            full |= {"rope_type": "linear", "factor": 8.0}
    local_base = model.number("rope.freq_base_swa", model.number("rope.local.freq_base", 10_000.0))
    return {
        "hidden_activation": "gelu_pytorch_tanh",
        "query_pre_attn_scalar": hidden_per_head if layers == _GEMMA3_27B_LAYERS else config["head_dim"],
        "final_logit_softcapping": model.number("final_logit_softcapping", 0.0) or None,
        "sliding_window": window or None,
        "layer_types": ["sliding_attention" if slides and window else "full_attention" for slides in sliding],
        "rope_parameters": {
            "full_attention": full,
            "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
        },
    }


def _gemma4(model: Metadata, config: Json, factors: Factors) -> Json:
    """Settings with no `_swa` are the full layers'. Huge divisors in `rope_freqs` keep most pairs from turning."""
    layers, width = config["num_hidden_layers"], model.size("attention.key_length_swa")
    for key in "attention.value_length_swa", "rope.dimension_count_swa":
        if (value := model.whole(key, width)) != width:
            raise model.unsupported(key, value, f"only {width}")
    sliding, shared = (
        model.numbers("attention.sliding_window_pattern", layers),
        model.whole("attention.shared_kv_layers", 0),
    )
    if sliding[-1]:
        raise model.unsupported("attention.sliding_window_pattern", sliding, "only models that end with a full layer")
    inner, kv = _by_layer(model, _INNER), _by_layer(model, _KV_HEADS, config["num_attention_heads"])
    double_wide = inner[-1] != inner[0]
    if inner != [inner[0] * (1 + (double_wide and i >= layers - shared)) for i in range(layers)]:
        raise model.unsupported(_INNER, inner, "only one size, or twice that in the layers that share keys")
    widths = [width if slides else config["head_dim"] for slides in sliding]
    return {
        "intermediate_size": inner[0],
        "use_double_wide_mlp": double_wide,
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": model.whole("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": model.number("final_logit_softcapping", 0.0) or None,
        "sliding_window": model.size("attention.sliding_window"),
        "layer_types": ["sliding_attention" if slides else "full_attention" for slides in sliding],
        "per_layer_config": {str(i): {"head_dim": widths[i], "num_key_value_heads": kv[i]} for i in range(layers)},
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": model.number("rope.freq_base_swa", 10_000.0)},
        },
    }


def _lfm2(model: Metadata, config: Json, factors: Factors) -> Json:
    """A layer with no KV heads is a convolution."""
    if window := model.whole("attention.sliding_window", 0):
        raise model.unsupported("attention.sliding_window", window, "only LFM2 models without it")
    kv = _by_layer(model, _KV_HEADS, config["num_attention_heads"])
    return {
        "layer_types": ["full_attention" if count else "conv" for count in kv],
        "num_key_value_heads": _same(model, _KV_HEADS, [count for count in kv if count] or kv),
        "conv_L_cache": model.size("shortconv.l_cache"),
        "norm_eps": config["rms_norm_eps"],
        "block_auto_adjust_ff_dim": False,
    }


def _granite(model: Metadata, config: Json, factors: Factors) -> Json:
    """A Granite 4 with no Mamba layers or experts is stored as a Granite 3. A multiplier of zero means none."""
    if not model.flag("rope.scaling.finetuned", True):  # Granite's switch for RoPE
        raise model.unsupported("rope.scaling.finetuned", False, "only Granite models with RoPE from GGUF files")
    return {
        "attention_multiplier": model.number("attention.scale", 0.0) or config["head_dim"] ** -0.5,
        "embedding_multiplier": model.number("embedding_scale", 0.0) or 1.0,
        "residual_multiplier": model.number("residual_scale", 0.0) or 1.0,
        "logits_scaling": model.number("logit_scale"),
    }


def _experts(model: Metadata) -> Json:
    return {"num_local_experts": model.size(_EXPERTS), "num_experts_per_tok": model.size("expert_used_count")}


def _granite_moe(model: Metadata, config: Json, factors: Factors) -> Json:
    return _granite(model, config, factors) | _experts(model)


def _qwen3_moe(model: Metadata, config: Json, factors: Factors) -> Json:
    inner = model.size("expert_feed_forward_length")
    return _experts(model) | {"moe_intermediate_size": inner, "norm_topk_prob": True}


def _qwen35(model: Metadata, config: Json, factors: Factors) -> Json:
    ssm, values = model.under("ssm"), model.size("ssm.time_step_rank")
    return {
        "num_hidden_layers": config["num_hidden_layers"] - model.whole("nextn_predict_layers", 0),
        "full_attention_interval": model.size("full_attention_interval", 4),
        "linear_num_key_heads": ssm.size("group_count"),
        "linear_num_value_heads": values,
        "linear_key_head_dim": ssm.size("state_size"),
        "linear_value_head_dim": ssm.size("inner_size") // values,
        "linear_conv_kernel_dim": ssm.size("conv_kernel"),
        "linear_value_heads_tiled": True,
        "rope_parameters": _partial_rope(model, config),
    }


def _qwen35_moe(model: Metadata, config: Json, factors: Factors) -> Json:
    shared = {"shared_expert_intermediate_size": model.size("expert_shared_feed_forward_length")}
    return _qwen35(model, config, factors) | _qwen3_moe(model, config, factors) | shared


def _partial_rope(model: Metadata, config: Json) -> Json:
    """The family rounds `head_dim * factor` down, so half a channel is added to keep it from losing a whole one."""
    rotated = model.size(_ROTATED, config["head_dim"])
    return {**config["rope_parameters"], "partial_rotary_factor": min((rotated + 0.5) / config["head_dim"], 1.0)}


def _olmo2(model: Metadata, config: Json, factors: Factors) -> Json:
    if window := model.whole("attention.sliding_window", 0):
        raise model.unsupported("attention.sliding_window", window, "OLMo 2, which has none, but not OLMo 3")
    return {}


def _mistral3(model: Metadata, config: Json, factors: Factors) -> Json:
    scales = {"mscale": 1.0, "mscale_all_dim": model.number("rope.scaling.yarn_log_multiplier", 0.0)}
    if beta := model.number("attention.temperature_scale", 0.0):
        original = model.size("rope.scaling.original_context_length", config["max_position_embeddings"])
        scales |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
    return {"rope_parameters": config["rope_parameters"] | scales}


def _phi3(model: Metadata, config: Json, factors: Factors) -> Json:
    rope = _partial_rope(model, config)
    if factors:
        rope |= {"rope_type": "longrope", "short_factor": factors.get(_SHORT), "long_factor": factors.get(_LONG)}
        rope["attention_factor"] = model.number("rope.scaling.attn_factor", 1.0)
    original = model.size("rope.scaling.original_context_length", config["max_position_embeddings"])
    window = model.whole("attention.sliding_window", 0) or None
    return {"rope_parameters": rope, "original_max_position_embeddings": original, "sliding_window": window}


ARCHITECTURES = {
    "llama": Architecture("llama", reads=(_FREQUENCIES,), interleaved=True),
    "qwen2": Architecture("qwen2"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe", _qwen3_moe, (_EXPERTS, _INNER)),
    "qwen35": Architecture("qwen3_5_text", _qwen35, (_ROTATED,), norm_offset=1.0),
    "qwen35moe": Architecture("qwen3_5_moe_text", _qwen35_moe, (_ROTATED, _EXPERTS, _INNER), norm_offset=1.0),
    # Ollama's files also hold the image encoder.
    "gemma3": Architecture("gemma3_text", _gemma3, norm_offset=1.0, unused=r"(v|mm)\..*"),
    # Files may keep the checkpoint's key and value weights of the layers that share another's.
    "gemma4": Architecture(
        "gemma4_text", _gemma4, (_KV_HEADS, _INNER, _FREQUENCIES), unused=r"blk\.\d+\.attn_(k|v|k_norm)\.weight"
    ),
    "lfm2": Architecture("lfm2", _lfm2, (_KV_HEADS,)),
    "smollm3": Architecture("smollm3", interleaved=True),
    "granite": Architecture("granite", _granite, ("attention.scale",), interleaved=True),
    "granitemoe": Architecture("granitemoe", _granite_moe, ("attention.scale", _EXPERTS), interleaved=True),
    "olmo2": Architecture("olmo2", _olmo2),
    "mistral3": Architecture(
        "ministral3", _mistral3, ("attention.temperature_scale", "rope.scaling.yarn_log_multiplier"), interleaved=True
    ),
    "phi3": Architecture("phi3", _phi3, (_ROTATED, "rope.scaling.attn_factor", _SHORT, _LONG)),
}
