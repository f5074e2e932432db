"""Finds a model's tensors in a GGUF file, and undoes llama.cpp's changes to their names, shapes, rows and values."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf.constants import MODEL_ARCH_NAMES
from gguf.tensor_mapping import get_tensor_name_map
from numpy.typing import NDArray

from pyweb.weights.formats import Floats, TensorSpec
from pyweb.weights.gguf.config import ARCHITECTURES

_SUFFIXES = (".weight", ".bias")
_RENAMED = {"block_sparse_moe.experts.": "mlp.experts.", ".dt_bias": ".dt_proj.bias"}
"""What the `gguf` library's table of names knows some tensors by."""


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
    own, (known_as,) = (
        ARCHITECTURES[architecture],
        (key for key, name in MODEL_ARCH_NAMES.items() if name == architecture),
    )
    names = get_tensor_name_map(known_as, config["num_hidden_layers"])

    def layout(tensor: str, shape: tuple[int, ...]) -> Layout:
        spelling = tensor
        for ours, theirs in _RENAMED.items():
            spelling = spelling.replace(ours, theirs)
        # llama.cpp adds a suffix to a name that has none, except to Qwen3.5's decay.
        suffix = "" if spelling.endswith((*_SUFFIXES, ".A_log")) else ".weight"
        name = names.get_name(spelling + suffix, _SUFFIXES) or tensor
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
