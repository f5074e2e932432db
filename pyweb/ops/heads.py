"""The shape of an attention layer, and the prologue that gets its heads ready."""

from dataclasses import dataclass

import numpy as np

from pyweb.graph import ceil_div
from pyweb.ops.norm import norm_reference
from pyweb.step import Rows
from pyweb.weights.formats import Floats


@dataclass(frozen=True)
class HeadNorm:
    """RMS normalization of each query and key head, with `offset + weight`."""

    eps: float
    offset: float = 0.0
    after_rotation: bool = False


@dataclass(frozen=True)
class Heads:
    """A row of projections is all query heads, then the key heads, then the value heads."""

    queries: int
    kv: int
    width: int
    scale: float
    rotated: int
    """How many of a head's first channels turn with the position."""
    norm: HeadNorm | None = None
    gated: bool = False
    """Whether each query is followed by a gate, whose sigmoid scales the head's output."""
    window: int | None = None
    """How many positions back a token sees, its own included."""
    spare: int = 0
    """Columns after the value heads that are not attention's: a router's, which ride in the same product."""

    @property
    def group(self) -> int:
        """Query heads to a KV head."""
        return self.queries // self.kv

    @property
    def octets(self) -> int:
        """Kernels move a head eight channels at a time, and pad the last eight with zeros."""
        return ceil_div(self.width, 8)

    @property
    def query_stride(self) -> int:
        return self.width * (2 if self.gated else 1)

    @property
    def projected(self) -> int:
        return self.queries * self.query_stride + 2 * self.kv * self.width + self.spare

    def products(self, depth: int) -> int:
        """The multiplications for one token, that deep in the cache."""
        return 2 * self.queries * self.width * min(depth, self.window or depth)


def prologue_reference(
    heads: Heads, rows: Rows, qkv: Floats, rotations: Floats | None, norm_weight: Floats | None
) -> tuple[Floats, Floats, Floats, Floats]:
    """Queries, their gates, keys and values, each `[rows, heads, width]`."""
    q, kv, _ = np.split(qkv, [heads.queries * heads.query_stride, heads.projected - heads.spare], axis=1)
    q, gate = np.split(q.reshape(len(rows), heads.queries, -1), [heads.width], -1)
    k, v = np.split(kv.reshape(len(rows), -1, heads.width), 2, axis=1)

    def rotate(x: Floats) -> Floats:
        if rotations is None:
            return x
        cos, sin = np.moveaxis(rotations[rows["position"], None], -1, 0)
        first, second, rest = np.split(x, [heads.rotated // 2, heads.rotated], axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)

    def prepare(x: Floats, which: int) -> Floats:
        if heads.norm is None or norm_weight is None:
            return rotate(x)
        weight = norm_weight.reshape(2, -1)[which]
        if heads.norm.after_rotation:
            return norm_reference(rotate(x), weight, heads.norm.eps, heads.norm.offset)
        return rotate(norm_reference(x, weight, heads.norm.eps, heads.norm.offset))

    return prepare(q, 0), gate, prepare(k, 1), v
