"""One file an operation: it checks shapes, picks a kernel variant, and holds the kernel's NumPy twin."""

from pyweb.ops.attention import attention
from pyweb.ops.delta_rule import DeltaHeads, DeltaState, delta_rule
from pyweb.ops.embed import embed
from pyweb.ops.heads import HeadNorm, Heads
from pyweb.ops.kv_cache import KvCache
from pyweb.ops.linear import Linear, gated, linear
from pyweb.ops.matrix import Matrix
from pyweb.ops.norm import LayerNorm, Normed, RmsNorm, gated_head_norm
from pyweb.ops.pool import sum_rows
from pyweb.ops.routing import DashRouter, dash_route
from pyweb.ops.take import take_rows

__all__ = [
    "DashRouter",
    "DeltaHeads",
    "DeltaState",
    "HeadNorm",
    "Heads",
    "KvCache",
    "LayerNorm",
    "Linear",
    "Matrix",
    "Normed",
    "RmsNorm",
    "attention",
    "dash_route",
    "delta_rule",
    "embed",
    "gated",
    "gated_head_norm",
    "linear",
    "sum_rows",
    "take_rows",
]
