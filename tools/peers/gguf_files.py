"""GGUF files of real shapes with random weights, which pyweb and its peers both read."""

from pathlib import Path

import gguf
import numpy as np

from pyweb.models import wanted_tensors
from pyweb.weights.gguf.tensors import layouts
from tools.common.shapes import SHAPES
from tools.common.synthetic import random_nibbles, random_scales, random_vector, synthetic_tokens

_random = np.random.default_rng(1)


def _q4_0(rows: int, cols: int) -> list[np.ndarray]:
    return [random_scales(rows, cols, 4.3)[..., None].view(np.uint8), random_nibbles(rows, cols).reshape(rows, -1, 16)]


def _q4_k(rows: int, cols: int) -> list[np.ndarray]:
    """Each group's 6-bit minimum equals its scale, and `dmin` is 8 times `d`, so that the weights' mean is zero."""
    supers = random_scales(rows, cols, 4.3 * 36)[:, ::8, None] * np.float16([1, 8])
    low, high = _random.integers(0, 256, (2, rows, cols // 256, 4), dtype=np.uint8)
    return [supers.view(np.uint8), low, low, high % 16 * 17, random_nibbles(rows, cols).reshape(rows, -1, 128)]


def _q6_k(rows: int, cols: int) -> list[np.ndarray]:
    values_and_scales = _random.integers(0, 256, (rows, cols // 256, 208), dtype=np.uint8)
    return [values_and_scales, random_scales(rows, cols, 18.5 * 74)[:, ::8, None].copy().view(np.uint8)]


def _q4_k_m_type(name: str, layers: int) -> str:
    """Follows llama-quantize: more bits for the output head, and for V and the down projection of half the layers."""
    if "v_proj" in name or "down_proj" in name:
        layer, eighth = int(name.split(".")[2]), layers // 8
        return "Q6_K" if layer < eighth or layer >= 7 * layers // 8 or (layer - eighth) % 3 == 2 else "Q4_K"
    return "Q6_K" if "embed" in name else "Q4_K"


def write_gguf(shape: str, quant: str, path: Path) -> None:
    """Writes a file of Qwen3 or of Granite's experts, in `Q4_0` throughout or in `Q4_K_M`."""
    config = SHAPES[shape]
    writer = gguf.GGUFWriter(path, config["model_type"])
    for add, setting in [
        (writer.add_block_count, "num_hidden_layers"),
        (writer.add_context_length, "max_position_embeddings"),
        (writer.add_embedding_length, "hidden_size"),
        (writer.add_feed_forward_length, "intermediate_size"),
        (writer.add_head_count, "num_attention_heads"),
        (writer.add_head_count_kv, "num_key_value_heads"),
        (writer.add_key_length, "head_dim"),
        (writer.add_value_length, "head_dim"),
        (writer.add_layer_norm_rms_eps, "rms_norm_eps"),
        (writer.add_rope_freq_base, "rope_theta"),
    ]:
        add(config[setting])
    if "num_local_experts" in config:
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_logit_scale(1.0)
    _add_tokenizer(writer, synthetic_tokens(config["vocab_size"]))

    specs = wanted_tensors(config)
    for name, layout in layouts(config["model_type"], config, specs, ()).items():
        if (spec := specs[name]).role == "vector":
            writer.add_tensor(layout.name, random_vector(spec.shape, neutral=1.0))
            continue
        kind = _q4_k_m_type(name, config["num_hidden_layers"]) if quant == "Q4_K_M" else quant
        fields = {"Q4_0": _q4_0, "Q4_K": _q4_k, "Q6_K": _q6_k}[kind](*spec.shape)
        blocks = np.concatenate(fields, axis=2).reshape(*layout.shape[:-1], -1)
        writer.add_tensor(layout.name, blocks, raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, tokens: list[str]) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if "<|" in token else gguf.TokenType.NORMAL for token in tokens])
    writer.add_token_merges(["z q"])
    writer.add_eos_token_id(len(tokens) - 1)
    writer.add_add_bos_token(False)
