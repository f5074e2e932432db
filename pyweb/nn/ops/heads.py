"""The shape of an attention layer; shaders/lib/heads.wgsl is its counterpart."""

from dataclasses import dataclass

from pyweb.nn.graph import ceil_div


@dataclass(frozen=True)
class HeadNorm:
    """RMS normalization of each query and key head, with `offset + weight`."""

    eps: float
    offset: float = 0.0
    after_rotation: bool = False
    values: bool = False
    """Whether the value heads are normalized too, with no weight."""


@dataclass(frozen=True)
class Heads:
    """The shape of an attention layer. A row of its projection is the queries, keys, values and any head gates."""

    queries: int
    kv: int
    width: int
    scale: float
    rotated: int
    """How many of a head's first channels RoPE rotates."""
    norm: HeadNorm | None = None
    gated: bool = False
    """Whether each query is followed by a gate, whose sigmoid scales the head's output."""
    window: int | None = None
    """How many positions back a token sees, its own included. In an encoder it sees as far ahead."""
    spare: int = 0
    """The last columns, which attention skips. A DASH router's projection shares the QKV product."""
    head_gates: bool = False
    """Whether each query head has one gate for all its channels."""
    kv_projections: int = 2
    """2 for keys and values, 1 if the keys' projection gives the values too, and 0 to read another layer's cache."""
    temperature: tuple[float, int] | None = None
    """Llama 4's `(beta, period)`, which scale a query by `1 + beta * log(1 + position // period)`."""
    bias_buckets: tuple[int, ...] = ()
    """For a relative position bias, the least distance in each bucket. Keys ahead of the query have a second set."""
    rope_axes: tuple[int, ...] = ()
    """For multi-axis RoPE, what turns each pair of channels: 0 is time, 1 an image's row and 2 its column."""
    kv_cache: str = "f16"
    """One of `KV_CACHE_TYPES`."""

    @property
    def appends(self) -> bool:
        return self.kv_projections > 0

    @property
    def group(self) -> int:
        """The query heads that share one KV head (grouped-query attention)."""
        return self.queries // self.kv

    @property
    def pool(self) -> str:
        return "window" if self.window else "full"

    @property
    def octets(self) -> int:
        """A head's width in octets: kernels move eight channels at a time, and pad the last octet with zeros."""
        return ceil_div(self.width, 8)

    @property
    def query_stride(self) -> int:
        return self.width * (2 if self.gated else 1)

    @property
    def first_head_gate(self) -> int:
        return self.queries * self.query_stride + self.kv_projections * self.kv * self.width

    @property
    def projected(self) -> int:
        return self.first_head_gate + self.queries * self.head_gates + self.spare

    def products(self, depth: int) -> int:
        """The multiplications that one token takes with `depth` tokens in the cache."""
        return 2 * self.queries * self.width * min(depth, self.window or depth)
