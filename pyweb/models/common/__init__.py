"""What the families are built from."""

from pyweb.models.common.blueprint import Blueprint
from pyweb.models.common.config import Config
from pyweb.models.common.layers import Attention, Block, GatedMlp, head_shape, layer_weights, qwen_windows
from pyweb.models.common.networks import Decoder
from pyweb.models.common.rope import rope_settings

__all__ = [
    "Attention",
    "Block",
    "Blueprint",
    "Config",
    "Decoder",
    "GatedMlp",
    "head_shape",
    "layer_weights",
    "qwen_windows",
    "rope_settings",
]
