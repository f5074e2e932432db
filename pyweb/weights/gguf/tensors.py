"""Finds a model's tensors in a GGUF file, and undoes llama.cpp's changes to their names, shapes, rows and values."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyweb.weights.formats import Floats, TensorSpec
from pyweb.weights.gguf.config import ARCHITECTURES

_NAME = re.compile(r"(?:model\.)?(?:layers\.(\d+)\.)?(.+?)(\.weight|[._]bias)?")
_MODULES = {
    "embed_tokens": "token_embd",
    "embed_tokens_per_layer": "per_layer_token_embd",
    "per_layer_model_projection": "per_layer_model_proj",
    "per_layer_projection_norm": "per_layer_proj_norm",
    "embedding_norm": "token_embd_norm",
    "norm": "output_norm",
    "lm_head": "output",
    **dict.fromkeys(("input_layernorm", "operator_norm"), "attn_norm"),
    **dict.fromkeys(("post_attention_layernorm", "pre_feedforward_layernorm"), "ffn_norm"),
    "post_feedforward_layernorm": "post_ffw_norm",
    **{f"self_attn.{side}_proj": f"attn_{side}" for side in ("q", "k", "v", "qkv")},
    **{f"self_attn.{side}_{norm}": f"attn_{side}_norm" for side in "qk" for norm in ("norm", "layernorm")},
    **dict.fromkeys(("self_attn.o_proj", "self_attn.out_proj"), "attn_output"),
    **{
        f"{module}.{side}_proj": f"ffn_{side}{suffix}"
        for module, suffix in [
            ("mlp", ""),
            ("mlp.experts", "_exps"),
            ("block_sparse_moe.experts", "_exps"),
            ("mlp.shared_expert", "_shexp"),
        ]
        for side in ("gate", "up", "down")
    },
    "mlp.gate_up_proj": "ffn_up",
    **dict.fromkeys(("mlp.gate", "block_sparse_moe.router.layer"), "ffn_gate_inp"),
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w2": "ffn_down",
    "feed_forward.w3": "ffn_up",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.A_log": "ssm_a",
    **{f"linear_attn.{part}": f"ssm_{part}" for part in ("conv1d", "dt", "norm")},
    "layer_scalar": "layer_output_scale",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}
"""llama.cpp's name for each of Transformers' modules, without the layer that it is in."""
_OWN_ATTENTION_NORM = ("gemma3", "gemma4", "olmo2", "qwen35", "qwen35moe")
"""The architectures in which llama.cpp names `post_attention_layernorm` `post_attention_norm`, and not `ffn_norm`."""


@dataclass(frozen=True)
class Layout:
    """How a file holds one of the model's tensors."""

    name: str
    shape: tuple[int, ...]
    interleaved: int | None = None
    """The head size, if each head's rows are permuted so that RoPE pairs neighbours instead of halves."""
    half: int | None = None
    """For experts whose gate and up projections are fused, which half of each expert's rows to take."""
    norm_offset: float = 0.0
    """What was added to a norm's weights, for a model that multiplies by `1 + weight`."""

    def stored_rows(self, start: int, stop: int) -> NDArray[np.int64]:
        """Where the file has these rows of a matrix, or these numbers of a vector."""
        rows = np.arange(start, stop, dtype=np.int64)
        if self.half is not None:
            rows += (rows // (self.shape[1] // 2) + self.half) * (self.shape[1] // 2)
        if self.interleaved:
            channels = rows % self.interleaved
            halves, pairs = np.divmod(channels, self.interleaved // 2)
            rows += 2 * pairs + halves - channels
        return rows

    def vector(self, stored: Floats) -> Floats:
        values = stored[self.stored_rows(0, len(stored))] - np.float32(self.norm_offset)
        if self.name.endswith(".ssm_a"):  # The file has `-exp(A_log)`, which may have been rounded to zero.
            values = np.log(np.maximum(-values, np.finfo(np.float32).tiny))
        return values


def layouts(
    architecture: str, config: Mapping[str, Any], specs: Mapping[str, TensorSpec], stored: Collection[str]
) -> dict[str, Layout]:
    """The layout that each of `specs` should have in a file whose tensors are named `stored`."""
    own = ARCHITECTURES[architecture]

    def layout(tensor: str, shape: tuple[int, ...]) -> Layout:
        name = _stored_name(architecture, tensor)
        if name.endswith("_exps.weight"):
            experts = config["num_local_experts"]
            rows, fused = shape[0] // experts, name.replace("_gate_", "_up_").replace("_up_", "_gate_up_")
            if name not in stored and fused in stored:
                return Layout(fused, (experts, 2 * rows, shape[1]), half=int("_up_" in name))
            return Layout(name, (experts, rows, shape[1]))
        if len(shape) == 3 or name.endswith("_inp_shexp.weight"):  # A convolution and a lone gate lose their axis of 1.
            return Layout(name, (*shape[:-2], shape[-1]))
        if own.interleaved and tensor.split(".")[-2] in ("q_proj", "k_proj"):
            return Layout(name, shape, interleaved=config["head_dim"])
        is_shifted = tensor.endswith("norm.weight") and not name.endswith("ssm_norm.weight")
        return Layout(name, shape, norm_offset=own.norm_offset * is_shifted)

    return {tensor: layout(tensor, spec.shape) for tensor, spec in specs.items()}


def _stored_name(architecture: str, tensor: str) -> str:
    match = _NAME.fullmatch(tensor)
    assert match
    layer, module, suffix = match.groups()
    if module == "post_attention_layernorm" and architecture in _OWN_ATTENTION_NORM:
        module = "post_attention_norm"
    # llama.cpp adds a suffix to a name that has none, except to Qwen3.5's decay.
    suffix = suffix.replace("_", ".") if suffix else "" if module.endswith(".A_log") else ".weight"
    return (f"blk.{layer}." if layer else "") + _MODULES.get(module, module) + suffix
