"""The parts that model families are built from: layers, ops, and the recorder that turns them into GPU programs."""

from pyweb.nn.blueprint import Blueprint
from pyweb.nn.config import Config
from pyweb.nn.encoder import EncoderBlock, Mlp
from pyweb.nn.experts import SparseMlp
from pyweb.nn.layers import (
    Attention,
    Block,
    Decoder,
    GatedMlp,
    SandwichBlock,
    head_shape,
    layer_weights,
    layer_windows,
    qwen_windows,
)
from pyweb.nn.rope import layer_rope, rope_settings

__all__ = [
    "Attention",
    "Block",
    "Blueprint",
    "Config",
    "Decoder",
    "EncoderBlock",
    "GatedMlp",
    "Mlp",
    "SandwichBlock",
    "SparseMlp",
    "head_shape",
    "layer_rope",
    "layer_weights",
    "layer_windows",
    "qwen_windows",
    "rope_settings",
]
