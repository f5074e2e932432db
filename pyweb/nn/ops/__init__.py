"""The ops. Each checks its shapes, picks a kernel variant, and has a NumPy reference that is also the `cpu` device."""

from pyweb.nn.ops.attention import KvCache, attention
from pyweb.nn.ops.convolution import MAX_TAPS, RecurrentState, gated_convolution
from pyweb.nn.ops.dash import DashRouter, dash_route
from pyweb.nn.ops.delta_rule import DeltaHeads, DeltaState, delta_rule
from pyweb.nn.ops.elementwise import multiply, soft_cap
from pyweb.nn.ops.experts import Experts, mix_experts
from pyweb.nn.ops.heads import HeadNorm, Heads
from pyweb.nn.ops.linear import Linear, gated, linear
from pyweb.nn.ops.matrix import Matrix
from pyweb.nn.ops.norm import LayerNorm, Normed, RmsNorm, gated_head_norm, head_norm, norm_first_parts
from pyweb.nn.ops.rows import copy_page, embed, put_rows, sum_rows, take_rows
from pyweb.nn.ops.unfold import unfold

__all__ = [
    "MAX_TAPS",
    "DashRouter",
    "DeltaHeads",
    "DeltaState",
    "Experts",
    "HeadNorm",
    "Heads",
    "KvCache",
    "LayerNorm",
    "Linear",
    "Matrix",
    "Normed",
    "RecurrentState",
    "RmsNorm",
    "attention",
    "copy_page",
    "dash_route",
    "delta_rule",
    "embed",
    "gated",
    "gated_convolution",
    "gated_head_norm",
    "head_norm",
    "linear",
    "mix_experts",
    "multiply",
    "norm_first_parts",
    "put_rows",
    "soft_cap",
    "sum_rows",
    "take_rows",
    "unfold",
]
