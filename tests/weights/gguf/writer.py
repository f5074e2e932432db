"""Writes a checkpoint as a GGUF file, by llama.cpp's conventions. The fixtures hold llama.cpp's results for them."""

import json
import math
import re

import gguf
import numpy as np
import safetensors

ARCHITECTURES = {"llama": "LLAMA", "qwen2": "QWEN2", "qwen3": "QWEN3", "gemma3_text": "GEMMA3"}
ARCHITECTURES |= {
    "smollm3": "SMOLLM3",
    "granite": "GRANITE",
    "olmo2": "OLMO2",
    "ministral3": "MISTRAL3",
    "phi3": "PHI3",
    "gemma4_text": "GEMMA4",
    "gemma4_unified_text": "GEMMA4",
    "lfm2": "LFM2",
    "granitemoe": "GRANITE_MOE",
    "qwen3_moe": "QWEN3MOE",
    "qwen3_5_text": "QWEN35",
    "qwen3_5_moe_text": "QWEN35MOE",
}
PERMUTED = ("llama", "smollm3", "granite", "granitemoe", "mistral3")
CONTROL, USER_DEFINED, NORMAL, UNUSED = (
    gguf.TokenType[name] for name in ("CONTROL", "USER_DEFINED", "NORMAL", "UNUSED")
)


def write_gguf(path, metadata, tensors, **options):
    """A tensor is an array, or ggml's blocks and their type. A setting of None is left out."""
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None and key != "general.architecture":
            whole = type(value) is int and value >= 0
            writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if whole else gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def from_checkpoint(folder, pre_tokenizer="gpt-2", dtype=np.float32):
    """A checkpoint's GGUF metadata and tensors, with matrices in `dtype`."""
    config = json.loads((folder / "config.json").read_text("utf-8"))
    config = config.get("text_config", config)
    architecture = gguf.MODEL_ARCH[ARCHITECTURES[config["model_type"]]]
    name = gguf.MODEL_ARCH_NAMES[architecture]
    metadata = {"general.architecture": name} | {f"{name}.{key}": value for key, value in _settings(config).items()}
    metadata |= _vocabulary(folder, config["vocab_size"], pre_tokenizer)

    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    tensors = {}
    for original, values in _with_stacked_experts(_tensors(folder)):
        if "vision" in original or "visual" in original or original.startswith("multi_modal_projector."):
            continue
        original = original.replace("language_model.", "").replace("layer_scalar", "layer_scalar.weight")
        values = values[:, 0] if original.endswith("conv.conv.weight") else values
        if name in PERMUTED and (count := heads.get(original.split(".")[-2])):
            values = values.reshape(count, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if name == "gemma3" and original.endswith("norm.weight"):
            values = values + 1
            if "q_norm" in original:  # GGUF has no setting for the queries' scale.
                values *= (config["head_dim"] / config["query_pre_attn_scalar"]) ** 0.5
        if name.startswith("qwen35"):
            original, values = _qwen35_tensor(config, original, values)
        stored = names.get_name(original, [".weight", ".bias"])
        tensors[stored] = values.astype(dtype) if values.ndim > 1 and "_inp" not in stored else values
    if name == "gemma4":
        pairs = metadata["gemma4.attention.key_length"] // 2
        turning = np.arange(pairs) < pairs * _rope(config)["partial_rotary_factor"]
        tensors["rope_freqs.weight"] = np.where(turning, 1, 1e30).astype(np.float32)
    if (rope := _rope(config)).get("rope_type") == "llama3":
        tensors["rope_freqs.weight"] = _llama3_factors(rope, _head_width(config))
    if rope.get("rope_type") == "longrope":
        tensors |= {f"rope_factors_{kind}.weight": np.float32(rope[f"{kind}_factor"]) for kind in ("short", "long")}
    return metadata, tensors


def _tensors(folder):
    shards = [safetensors.deserialize(path.read_bytes()) for path in folder.glob("*.safetensors")]
    for name, tensor in sorted(entry for shard in shards for entry in shard):
        data = np.frombuffer(tensor["data"], np.uint8)
        yield name, gguf.quants.dequantize(data, gguf.GGMLQuantizationType[tensor["dtype"]]).reshape(tensor["shape"])


def _with_stacked_experts(tensors):
    separate = {}
    for name, values in tensors:
        if found := re.fullmatch(r"(.+\.experts)\.(\d+)(\..+)", name):
            separate.setdefault(found[1] + found[3], {})[int(found[2])] = values
        elif found := re.fullmatch(r"(.+)\.block_sparse_moe\.(in|out)put_linear\.weight", name):
            sides = ("gate", "up") if found[2] == "in" else ("down",)
            for side, part in zip(sides, np.split(values, len(sides), axis=1), strict=True):
                yield f"{found[1]}.mlp.experts.{side}_proj.weight", np.ascontiguousarray(part)
        else:
            yield name, values
    for name, experts in separate.items():
        yield name, np.stack([experts[i] for i in range(len(experts))])


def _qwen35_tensor(config, name, values):
    keys, count, width = (config[f"linear_{key}"] for key in ("num_key_heads", "num_value_heads", "value_head_dim"))
    heads = np.arange(count).reshape(keys, -1).T.ravel()
    channels = (heads[:, None] * width + np.arange(width)).ravel()
    first_value = 2 * keys * config["linear_key_head_dim"]
    mixed = np.concatenate([np.arange(first_value), first_value + channels])
    match name.partition("linear_attn.")[2].removesuffix(".weight"):
        case "in_proj_qkv":
            return name, values[mixed]
        case "conv1d":
            return name, values[mixed, 0]
        case "in_proj_z":
            return name, values[channels]
        case "in_proj_a" | "in_proj_b":
            return name, values[heads]
        case "out_proj":
            return name, np.ascontiguousarray(values[:, channels])
        case "A_log":
            return name, -np.exp(values[heads])
        case "dt_bias":
            return name.replace("dt_bias", "dt_proj.bias"), values[heads]
        case "" if name.endswith("norm.weight"):
            return name, values + 1
    return name, values[0] if "shared_expert_gate" in name else values


def _head_width(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _rope(config, layer_type="full_attention"):
    rope = config.get("rope_parameters") or {"rope_theta": config["rope_theta"]}
    return rope.get(layer_type, rope)


def _settings(config):
    rope = _rope(config)
    settings = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": _head_width(config),
        "attention.value_length": _head_width(config),
        "attention.layer_norm_rms_epsilon": config.get("rms_norm_eps") or config["norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if rope.get("rope_type") in ("linear", "yarn"):
        settings["rope.scaling.type"] = rope["rope_type"]
        settings["rope.scaling.factor"] = float(rope["factor"])
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if config["model_type"] == "gemma3_text":
        settings["attention.sliding_window"] = config["sliding_window"]
        settings["attention.sliding_window_pattern"] = config["layer_types"].index("full_attention") + 1
        settings["rope.freq_base_swa"] = float(_rope(config, "sliding_attention")["rope_theta"])
    if config["model_type"].startswith("gemma4"):
        settings |= _gemma4_settings(config)
    if config["model_type"] == "lfm2":
        counts = [config["num_key_value_heads"] * (kind != "conv") for kind in config["layer_types"]]
        inner = -(-(2 * config["intermediate_size"] // 3) // config["block_multiple_of"]) * config["block_multiple_of"]
        settings |= {"attention.head_count_kv": counts, "feed_forward_length": inner}
        settings["shortconv.l_cache"] = config["conv_L_cache"]
    if "moe" in config["model_type"]:
        settings["expert_count"] = config.get("num_local_experts") or config["num_experts"]
        settings["expert_used_count"] = config["num_experts_per_tok"]
        settings["expert_feed_forward_length"] = config.get("moe_intermediate_size")
        settings["expert_shared_feed_forward_length"] = config.get("shared_expert_intermediate_size")
    if config["model_type"].startswith("qwen3_5"):
        keys = {"conv_kernel": "conv_kernel_dim", "state_size": "key_head_dim", "group_count": "num_key_heads"}
        settings |= {f"ssm.{key}": config[f"linear_{name}"] for key, name in keys.items()}
        settings["ssm.time_step_rank"] = config["linear_num_value_heads"]
        settings["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        settings["full_attention_interval"] = config["layer_types"].index("full_attention") + 1
        settings["rope.dimension_count"] = int(_head_width(config) * rope["partial_rotary_factor"])
        settings["rope.dimension_sections"] = [*rope["mrope_section"], 0]
    if config["model_type"] in ("granite", "granitemoe"):
        keys = {"attention.scale": "attention_multiplier", "embedding_scale": "embedding_multiplier"}
        keys |= {"residual_scale": "residual_multiplier", "logit_scale": "logits_scaling"}
        settings |= {key: config[name] for key, name in keys.items()}
        settings["attention.head_count_kv"] = [config["num_key_value_heads"]] * config["num_hidden_layers"]
    if config["model_type"] == "ministral3":
        settings["rope.scaling.yarn_log_multiplier"] = rope["mscale_all_dim"]
        settings["attention.temperature_scale"] = rope["llama_4_scaling_beta"]
    if config["model_type"] == "phi3":
        original = settings["rope.scaling.original_context_length"] = config["original_max_position_embeddings"]
        settings["rope.scaling.attn_factor"] = math.log(config["max_position_embeddings"], original) ** 0.5
        settings["rope.dimension_count"] = int(_head_width(config) * rope["partial_rotary_factor"])
        settings["attention.sliding_window"] = 0
    return settings


def _gemma4_settings(config):
    sliding = [kind == "sliding_attention" for kind in config["layer_types"]]
    full, shared = config | next(iter(config["per_layer_config"].values())), config["num_kv_shared_layers"]
    doubled = [config["use_double_wide_mlp"] and i >= len(sliding) - shared for i in range(len(sliding))]
    widths = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(widths, full["head_dim"]),
        **{f"{key}_swa": config["head_dim"] for key in widths},
        "feed_forward_length": [config["intermediate_size"] * (1 + each) for each in doubled],
        "attention.head_count_kv": [(config if slides else full)["num_key_value_heads"] for slides in sliding],
        "attention.shared_kv_layers": shared,
        "attention.sliding_window": config["sliding_window"],
        "attention.sliding_window_pattern": sliding,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.freq_base_swa": float(_rope(config, "sliding_attention")["rope_theta"]),
    }


def _llama3_factors(rope, width):
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, width, 2) / width)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low), 0, 1)
    return (1 / ((1 - kept) / rope["factor"] + kept)).astype(np.float32)


def _vocabulary(folder, rows, pre_tokenizer):
    definition = json.loads((folder / "tokenizer.json").read_text(encoding="utf-8"))
    settings = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    entries = [(f"[PAD{row}]", UNUSED) for row in range(rows)]
    for token, row in definition["model"]["vocab"].items():
        entries[row] = token, NORMAL
    for added in definition["added_tokens"]:
        entries[added["id"]] = added["content"], CONTROL if added["special"] else USER_DEFINED
    tokens = [token for token, _ in entries]
    template = folder / "chat_template.jinja"
    vocabulary = {
        "model": "gpt2",
        "pre": pre_tokenizer,
        "tokens": tokens,
        "token_type": [int(kind) for _, kind in entries],
        "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in definition["model"]["merges"]],
        "add_bos_token": (definition["post_processor"] or {}).get("special_tokens", {}) != {},
        **{f"{end}_token_id": tokens.index(token) for end in ("bos", "eos") if (token := settings.get(f"{end}_token"))},
    }
    return {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()} | {
        "tokenizer.chat_template": template.read_text("utf-8") if template.exists() else settings.get("chat_template")
    }
