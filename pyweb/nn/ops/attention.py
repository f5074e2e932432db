"""Attention over the paged KV cache.

The prologue normalizes and rotates the queries and keys, and appends the keys and values to the cache. A long context
is then split into chunks that run in parallel, and their softmaxes are merged, as in flash-decoding.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pyweb.nn import wgsl
from pyweb.nn.graph import Tensor, Value, Workspace, ceil_div
from pyweb.nn.ops.activations import sigmoid
from pyweb.nn.ops.attention_kernels import (
    launch_decode,
    launch_prefill,
    launch_prefill_rounded,
    launch_prologue,
    rounding_pays,
)
from pyweb.nn.ops.dash import ReadSet, priors_reference
from pyweb.nn.ops.heads import Heads
from pyweb.nn.ops.norm import norm_reference
from pyweb.nn.step import PAGE, Rows, Step, live_rows, sequences_of
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import Floats

_LARGEST_F16 = 65504.0
_MAX_UNTILED_ROWS = 16
"""Drafts and short chunks of a prompt would leave most of a tile empty, so each of their rows attends alone."""
_Q8_BIAS = (127 - 15) << 3
"""The top 12 bits of the f32 number 2 ** -15, which is a q8 cache's smallest scale."""
wgsl.share(LARGEST_F16=_LARGEST_F16, Q8_BIAS=_Q8_BIAS)

KV_CACHE_TYPES = {"f16": np.float16, "q8": np.int8}
"""The formats of a KV cache, and what a channel takes in each."""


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
    may_round: bool = False,
) -> Value:
    """Appends the step's keys and values to `cache`, and attends to all of it, or to `reads`.

    `rotations` is `[position, pair, cos or sin]`; `norm_weight` is the queries' weight, then the keys';
    `position_bias` is `[bucket, query head]`.
    With `may_round`, a long prompt's distant positions may be taken in 8 bits.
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
            tensors["queries"] = launch_prologue(graph, heads, kv_heads, tensors)
        graph.barrier()  # Each chunk of an encoder's long text reads the keys of all the others.
        if graph.on_cpu:
            graph.compute(out, attention_reference, heads, *inputs.values(), dash, blocks, position_bias)
        elif folded or dash:
            launch_decode(graph, heads, kv_heads, tensors | {"read_set": blocks}, dash)
        elif may_round and rounding_pays(graph, heads):
            launch_prefill_rounded(graph, heads, kv_heads, tensors)
        else:
            launch_prefill(graph, heads, kv_heads, tensors)
        graph.barrier()  # An encoder's next layer overwrites the cache.
    return out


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
