"""One file an operation: it checks shapes, picks a kernel variant, and holds the kernel's NumPy twin."""

from pyweb.ops.attention import attention
from pyweb.ops.embed import embed
from pyweb.ops.heads import HeadNorm, Heads
from pyweb.ops.kv_cache import KvCache
from pyweb.ops.linear import Linear, gated, linear
from pyweb.ops.matrix import Matrix
from pyweb.ops.norm import Normed, RmsNorm
from pyweb.ops.take import take_rows

__all__ = [
    "HeadNorm",
    "Heads",
    "KvCache",
    "Linear",
    "Matrix",
    "Normed",
    "RmsNorm",
    "attention",
    "embed",
    "gated",
    "linear",
    "take_rows",
]
