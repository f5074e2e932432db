"""What the families are built from."""

from pyweb.nn.blueprint import Blueprint
from pyweb.nn.config import Config
from pyweb.nn.layers import Attention, Block, Decoder, GatedMlp, head_shape, layer_weights, qwen_windows
from pyweb.nn.rope import rope_settings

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
