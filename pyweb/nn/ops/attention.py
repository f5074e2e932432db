"""Attention over the paged KV cache.

The prologue normalizes and rotates the queries and keys, and appends the keys and values to the cache. A long context
is then split into chunks that run in parallel, and their softmaxes are merged, as in flash-decoding.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyweb.nn import wgsl
from pyweb.nn.graph import Graph, Tensor, Value, Workspace, ceil_div, power_of_two
from pyweb.nn.ops.activations import sigmoid
from pyweb.nn.ops.dash import ReadSet, priors_reference
from pyweb.nn.ops.norm import norm_reference
from pyweb.nn.ops.teams import Teams
from pyweb.nn.step import PAGE, Rows, Step, live_rows, sequences_of
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import Floats

_LARGEST_F16 = 65504.0
_BUSY_WORKGROUPS = 512
"""This many workgroups occupy a large GPU. Splitting a context further only adds to the cost of merging."""
_BUSY_LARGE_TILES = 256
"""This many of a prompt's largest tiles occupy a large GPU, since each takes a core to itself."""
_THREADS_WITHOUT_SUBGROUPS = 128
"""Browsers without subgroups clear workgroup memory slowly, so decoding uses a smaller workgroup there."""
_MAX_PREFETCHING_OCTETS = 2
"""A lane with more octets of queries than this has no registers left for fetching ahead."""
_UNSPLIT_POSITIONS = 256
"""A context this short is not split, which saves the merge's dispatch."""
_MAX_UNTILED_ROWS = 16
"""Drafts and short chunks of a prompt would leave most of a tile empty, so each of their rows attends alone."""
_Q8_BIAS = (127 - 15) << 3
"""The top 12 bits of the f32 number 2 ** -15, which is a q8 cache's smallest scale."""
wgsl.share(LARGEST_F16=_LARGEST_F16, Q8_BIAS=_Q8_BIAS)

KV_CACHE_TYPES = {"f16": np.float16, "q8": np.int8}
"""The formats of a KV cache, and what a channel takes in each."""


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


@dataclass(eq=False)
class KvCache:
    """One layer's keys and values. A layer that appends none has another layer's `parts`."""

    heads: Heads
    slots: int
    """The most that it will grow to."""
    parts: dict[range, Tensor] = field(default_factory=dict)
    """`[page, KV head, key or value, slot, channel]` for each range of KV heads that fits a binding."""

    @property
    def pool(self) -> str:
        return self.heads.pool

    @property
    def tensors(self) -> list[Tensor]:
        return [*self.parts.values()] if self.heads.appends else []

    def grow(self, workspace: Workspace, pages: int) -> None:
        device, width = workspace.device.capabilities, self.heads.octets * 8
        stored = KV_CACHE_TYPES[self.heads.kv_cache]
        # The heads are split as the largest pool will need, so that growing is one copy of each part.
        head_bytes = ceil_div(self.slots, PAGE) * 2 * PAGE * width * np.dtype(stored).itemsize
        together = max(1, device.binding_bytes // head_bytes)
        # NumPy has no fast f16, so the cpu device keeps f32 values that were rounded to the format.
        dtype = np.float32 if device.kind == "cpu" else stored
        for first in range(0, self.heads.kv, together):
            kv_heads = range(first, min(first + together, self.heads.kv))
            part = self.parts.setdefault(kv_heads, Tensor((0, len(kv_heads), 2, PAGE, width), dtype))
            workspace.enlarge(part, pages)


def attention(
    qkv: Value,
    cache: KvCache,
    rotations: Tensor | None,
    norm_weight: Tensor | None = None,
    reads: ReadSet | None = None,
    position_bias: Tensor | None = None,
) -> Value:
    """Appends the step's keys and values to `cache`, and attends to all of it, or to `reads`.

    `rotations` is `[position, pair, cos or sin]`; `norm_weight` is the queries' weight, then the keys';
    `position_bias` is `[bucket, query head]`.
    """
    graph, heads = qkv.graph, cache.heads
    assert qkv.width == heads.projected
    assert (rotations is None, norm_weight is None) == (heads.rotated == 0, heads.norm is None)
    assert (position_bias is None) == (not heads.bias_buckets)
    out = graph.value(qkv.rows, heads.queries * heads.width)
    dash, blocks = (reads.dash.without_layers(), reads.blocks) if reads else (None, None)
    step = graph.window_step if heads.window else graph.step
    folded = graph.decodes or (qkv.rows <= _MAX_UNTILED_ROWS and not dash)
    for kv_heads, stored in cache.parts.items():
        inputs = {"step": step, "qkv": qkv, "cache": stored, "rotations": rotations, "norm_weight": norm_weight}
        tensors = inputs | {"position_bias": position_bias, "out": out}
        if graph.on_cpu and graph.chunked:
            graph.compute(None, append_reference, heads, *inputs.values())
        elif not (graph.on_cpu or folded):
            tensors["queries"] = _prologue(graph, heads, kv_heads, tensors)
        graph.barrier()  # Each chunk of an encoder's long text reads the keys of all the others.
        if graph.on_cpu:
            graph.compute(out, attention_reference, heads, *inputs.values(), dash, blocks, position_bias)
        elif not (folded or dash):
            _prefill(graph, heads, kv_heads, tensors)
        else:
            _decode(graph, heads, kv_heads, tensors | {"read_set": blocks}, dash)
        graph.barrier()  # An encoder's next layer overwrites the cache.
    return out


def _decode(
    graph: Graph, heads: Heads, kv_heads: range, tensors: dict[str, Tensor | None], dash: DashConfig | None
) -> None:
    lanes = Teams.of(graph.gpu, 256, min(32, power_of_two(heads.octets))).lanes
    threads = 256 if graph.gpu.subgroup_size else _THREADS_WITHOUT_SUBGROUPS
    teams = Teams.of(graph.gpu, 32 if graph.gpu.kind == "software" else min(threads, 32 * lanes), lanes)
    own_octets = ceil_div(heads.octets, teams.lanes)
    while teams.threads * (own_octets * 32 + 8) + teams.scratch_bytes + heads.width * 8 > graph.gpu.workgroup_bytes:
        teams = Teams.of(graph.gpu, teams.threads // 2, teams.lanes)
    reach = dash.rows_read + 3 if dash else _reach(graph, heads)  # a window's start is rounded down to 4
    unsplit, strides = reach <= _UNSPLIT_POSITIONS, ceil_div(reach, max(teams.count * 4, 64))
    # Query heads in one workgroup share its reads of the cache, and as many are grouped as registers allow.
    # A short context has too few workgroups to occupy the GPU, so there each head gets its own.
    short = (1 if unsplit else strides) * len(kv_heads) * heads.group * graph.rows <= _BUSY_WORKGROUPS
    max_heads = 1 if short else max(1, 8 // own_octets)
    together = max(count for count in range(1, max_heads + 1) if heads.group % count == 0)
    blocks = len(kv_heads) * heads.group // together
    chunks = 1 if unsplit else min(strides, ceil_div(_BUSY_WORKGROUPS, blocks * graph.rows))
    why = f"flash-decoding in {chunks} chunk(s): {teams}"
    variant = {"teams": teams, "together": together, "dash": dash, "folded": "queries" not in tensors}
    prefetches = graph.decodes and heads.appends and not dash and together * own_octets <= _MAX_PREFETCHING_OCTETS
    variant |= {"decodes": graph.decodes, "single": graph.rows == 1, "prefetches": prefetches}
    _split(graph, "attend_decode", (chunks, blocks, graph.rows), tensors, why, heads, kv_heads, **variant)


def _prologue(graph: Graph, heads: Heads, kv_heads: range, tensors: dict[str, Tensor | None]) -> Value:
    queries = graph.value(graph.rows, heads.queries, heads.octets * 8)
    # On a software adapter one thread takes a whole head, unless that is so wide that compiling would take minutes.
    alone = graph.gpu.kind == "software" and heads.octets <= 16
    teams = Teams.of(graph.gpu, 64, 1 if alone else min(64, power_of_two(heads.octets)))
    grid = (ceil_div(len(kv_heads) * (heads.group + 2 * heads.appends), teams.count), graph.rows)
    graph.launch(
        "prologue", grid, tensors | {"queries": queries}, str(teams), heads=heads, kv_heads=kv_heads, teams=teams
    )
    return queries


def _prefill(graph: Graph, heads: Heads, kv_heads: range, tensors: dict[str, Tensor | None]) -> None:
    software, memory = graph.gpu.kind == "software", graph.gpu.workgroup_bytes >> 10
    fits = heads.width in (64, 128, 256) and memory >= 32 and not heads.bias_buckets
    if fits and not software and _reach(graph, heads) > _UNSPLIT_POSITIONS:
        # The largest tile needs 42 KiB of workgroup memory, and heads of 256 channels leave no registers for it.
        large = memory >= 48 and heads.width < 256
        kernel, teams, own = "attend_tiled", Teams(256 if large else 128, 16, False), 8 if large else 4
    else:
        # Narrower teams put more queries in a tile, which pays in a long context, where reading the cache dominates.
        widest = 8 if _reach(graph, heads) > 1024 and heads.octets <= 16 else 16
        lanes = min(max(power_of_two(heads.octets), 4), widest)
        kernel, teams, own = "attend_prefill", Teams(32 if software else 128, lanes, False), 4
    tiles = ceil_div(graph.rows * heads.group, teams.count * own)
    busy = _BUSY_LARGE_TILES if own == 8 else 2 * _BUSY_WORKGROUPS
    wanted = 1 if software else busy // (tiles * len(kv_heads))
    fitting = graph.gpu.binding_bytes // Tensor(_partials_shape(graph, heads, 1)).nbytes
    chunks = max(1, min(wanted, fitting, _reach(graph, heads) // _UNSPLIT_POSITIONS))
    why = f"a prompt: tiles of {teams.count * own} queries in {chunks} chunk(s)"
    grid3 = (chunks, len(kv_heads), tiles)
    _split(graph, kernel, grid3, tensors, why, heads, kv_heads, teams=teams, own_queries=own)


def _reach(graph: Graph, heads: Heads) -> int:
    """The most positions that a row attends to."""
    return min(graph.depth, heads.window or graph.depth)


def _partials_shape(graph: Graph, heads: Heads, chunks: int) -> tuple[int, ...]:
    """The shape of the chunks' partial results: each one's values, then a quad for its softmax's maximum and sum."""
    return graph.rows, heads.queries, chunks, heads.octets * 8 + 4


def _split(
    graph: Graph,
    kernel: str,
    grid: tuple[int, ...],
    tensors: dict[str, Tensor | None],
    why: str,
    heads: Heads,
    kv_heads: range,
    **constants: Any,
) -> None:
    """Launches an attention kernel over `grid[0]` chunks of the context, and then merges them if there are several."""
    chunks = grid[0]
    shape = {"heads": heads, "kv_heads": kv_heads, "chunks": chunks}
    if chunks > 1:
        tensors = tensors | {"partials": graph.value(*_partials_shape(graph, heads, chunks))}
    graph.launch(kernel, grid, tensors, why, **shape, **constants)
    if chunks > 1:
        graph.launch("attend_merge", (len(kv_heads) * heads.group, graph.rows), tensors, "a thread a quad", **shape)


def attention_reference(
    heads: Heads,
    step: Step,
    qkv: Floats,
    cache: Floats,
    rotations: Floats | None,
    norm_weight: Floats | None,
    dash: DashConfig | None = None,
    blocks: Floats | None = None,
    position_bias: Floats | None = None,
) -> Floats:
    rows = live_rows(step)
    q, gate = append_reference(heads, step, qkv, cache, rotations, norm_weight)
    start, position, visible = (rows[name].astype(np.int64) for name in ("start", "position", "visible"))
    pages = step["pages"][heads.pool]
    first = np.maximum(position + 1 - heads.window, 0) if heads.window else np.zeros_like(position)
    out = np.empty_like(q)
    for own in sequences_of(rows):
        positions = np.arange(first[own].min(), visible[own].max())
        slots = start[own.start] + positions
        seen = cache[pages[slots // PAGE], :, :, slots % PAGE, : heads.width]  # [positions, kv, 2, width]
        bias = np.where((positions < first[own, None]) | (positions >= visible[own, None]), -np.inf, np.float32(0))
        if dash is not None and blocks is not None:
            bias += priors_reference(dash, position[own], blocks[own], positions)
        for kv_head in range(heads.kv):
            group = slice(kv_head * heads.group, (kv_head + 1) * heads.group)
            scores = q[own, group].transpose(1, 0, 2) @ seen[:, kv_head, 0].T * heads.scale  # [group, rows, positions]
            scores += bias
            if position_bias is not None:
                scores += position_bias.T[group][:, _buckets(heads, positions - position[own, None])]
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            out[own, group] = (weights @ seen[:, kv_head, 1] / weights.sum(axis=-1, keepdims=True)).transpose(1, 0, 2)
    if gate.size:
        out *= sigmoid(gate)
    return out.reshape(len(rows), -1)


def _buckets(heads: Heads, ahead: NDArray[np.int64]) -> NDArray[np.intp]:
    """The bucket of the position bias for each key that is so far `ahead` of its query."""
    return np.searchsorted(heads.bias_buckets, abs(ahead), side="right") - 1 + len(heads.bias_buckets) * (ahead > 0)


def append_reference(
    heads: Heads, step: Step, qkv: Floats, cache: Floats, rotations: Floats | None, norm_weight: Floats | None
) -> tuple[Floats, Floats]:
    """Stores the step's keys and values, and returns its queries and their gates."""
    rows = live_rows(step)
    q, gate, k, v = prologue_reference(heads, rows, qkv, rotations, norm_weight)
    if heads.appends:
        slots = rows["start"] + rows["position"]
        new = np.stack([k, v], axis=2)
        cache[step["pages"][heads.pool][slots // PAGE], :, :, slots % PAGE, : heads.width] = _rounded(heads, new)
    return q, gate


def _rounded(heads: Heads, x: Floats) -> Floats:
    if heads.kv_cache == "f16":
        return x.clip(-_LARGEST_F16, _LARGEST_F16).astype(np.float16).astype(np.float32)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -heads.width % 8)])
    return round_to_q8(padded.reshape(-1, 8)).reshape(padded.shape)[..., : heads.width]


def round_to_q8(octets: Floats) -> Floats:
    """What a q8 cache keeps of `[octets, 8]`: each channel is a signed byte, times its octet's scale over 127.

    The scale is the largest magnitude, rounded up to a float of 5 + 3 bits. It takes no room of its own: channel `i`
    is rounded to the nearest odd number if bit `i` of the scale is set, and otherwise to the nearest even one.
    """
    largest = np.minimum(np.abs(octets).max(axis=1, keepdims=True), _LARGEST_F16).astype(np.float32)
    top_bits = np.maximum((largest.view(np.uint32) + 0xFFFFF) >> 20, _Q8_BIAS)
    scale, odd = (top_bits << 20).view(np.float32), ((top_bits - _Q8_BIAS) >> np.arange(8) & 1).astype(np.float32)
    nearest = 2 * np.round((octets / scale * 127 - odd) / 2) + odd
    rounded: Floats = np.clip(nearest, -126 - odd, 126 + odd) / 127 * scale
    return rounded


def _angles(heads: Heads, rows: Rows, rotations: Floats) -> Floats:
    """`[row, pair, cos or sin]`"""
    places = rows["position"][:, None]
    if heads.rope_axes:
        offsets = np.stack([np.zeros_like(rows["cell"]), rows["cell"] >> 16, rows["cell"] & 0xFFFF], axis=1)
        places = places - rows["lag"][:, None] + offsets[:, heads.rope_axes]
    angles: Floats = rotations[places, np.arange(rotations.shape[1])]
    return angles


def prologue_reference(
    heads: Heads, rows: Rows, qkv: Floats, rotations: Floats | None, norm_weight: Floats | None
) -> tuple[Floats, Floats, Floats, Floats]:
    """Queries, their gates, keys and values, each `[rows, heads, width]`."""
    cuts = [heads.queries * heads.query_stride, heads.first_head_gate, heads.projected - heads.spare]
    q, kv, head_gates, _ = np.split(qkv, cuts, axis=1)
    q, gate = np.split(q.reshape(len(rows), heads.queries, -1), [heads.width], -1)
    kv = kv.reshape(len(rows), heads.kv_projections * heads.kv, heads.width)
    k, v = kv[:, : heads.kv], kv[:, -heads.kv :]
    if heads.norm and heads.norm.values:
        v = norm_reference(v, np.ones(heads.width, np.float32), heads.norm.eps, offset=0.0)
    if heads.head_gates:
        gate = head_gates[..., None]

    def rotate(x: Floats) -> Floats:
        if rotations is None:
            return x
        cos, sin = np.moveaxis(_angles(heads, rows, rotations)[:, None], -1, 0)
        first, second, rest = np.split(x, [heads.rotated // 2, heads.rotated], axis=-1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)

    def prepare(x: Floats, which: int) -> Floats:
        if heads.norm is None or norm_weight is None:
            return rotate(x)
        weight = norm_weight.reshape(-1, heads.width)[which]
        if heads.norm.after_rotation:
            return norm_reference(rotate(x), weight, heads.norm.eps, heads.norm.offset)
        return rotate(norm_reference(x, weight, heads.norm.eps, heads.norm.offset))

    q = prepare(q, 0)
    if heads.temperature:
        beta, period = heads.temperature
        q = q * (1 + beta * np.log1p((rows["position"] // period).astype(np.float32)))[:, None, None]
    return q, gate, prepare(k, -1), v
