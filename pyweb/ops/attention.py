"""Attention over the KV cache: the prologue, the split over chunks of positions, and their merge."""

from typing import Any

import numpy as np

from pyweb.graph import Graph, Tensor, Value, ceil_div, power_of_two
from pyweb.ops.activations import sigmoid
from pyweb.ops.heads import Heads, prologue_reference
from pyweb.ops.kv_cache import KvCache
from pyweb.ops.routing import ReadSet, priors_reference
from pyweb.ops.teams import Teams
from pyweb.step import PAGE, Step, live_rows
from pyweb.weights.formats import Floats
from pyweb.weights.routing import DashConfig

_LARGEST_F16 = 65504
_BUSY_WORKGROUPS = 512
"""Enough to occupy a large GPU. Splitting further only makes the merge the cost."""
_UNSPLIT_POSITIONS = 256


def attention(
    qkv: Value,
    cache: KvCache,
    rotations: Tensor | None,
    norm_weight: Tensor | None = None,
    reads: ReadSet | None = None,
) -> Value:
    """Appends the step's keys and values to `cache`, and attends to all of it, or to `reads`.

    `rotations` is `[position, pair, cos or sin]`; `norm_weight` is the queries' weight, then the keys'.
    """
    graph, heads = qkv.graph, cache.heads
    assert qkv.width == heads.projected
    assert (rotations is None, norm_weight is None) == (heads.rotated == 0, heads.norm is None)
    out = graph.value(qkv.rows, heads.queries * heads.width)
    dash, blocks = (reads.dash.without_layers(), reads.blocks) if reads else (None, None)
    for kv_heads, stored in cache.parts.items():
        if graph.on_cpu:
            graph.compute(
                out, attention_reference, heads, graph.step, qkv, stored, rotations, norm_weight, dash, blocks
            )
            continue
        tensors = {"qkv": qkv, "cache": stored, "rotations": rotations, "norm_weight": norm_weight, "out": out}
        if qkv.rows > 1:
            tensors["queries"] = _prologue(graph, heads, kv_heads, tensors)
        if qkv.rows > 1 and not dash:
            _in_tiles(graph, heads, kv_heads, tensors)
        else:
            _row_by_row(graph, heads, kv_heads, tensors | {"read_set": blocks}, dash)
    return out


def _row_by_row(
    graph: Graph, heads: Heads, kv_heads: range, tensors: dict[str, Tensor | None], dash: DashConfig | None
) -> None:
    lanes = Teams.of(graph.gpu, 256, power_of_two(heads.octets)).lanes
    teams = Teams.of(graph.gpu, 32 if graph.gpu.kind == "software" else min(256, 32 * lanes), lanes)
    own_octets = ceil_div(heads.octets, teams.lanes)
    while teams.threads * (own_octets * 32 + 8) + teams.scratch_bytes > graph.gpu.workgroup_bytes:
        teams = Teams.of(graph.gpu, teams.threads // 2, teams.lanes)
    reach = dash.rows_read + 3 if dash else _reach(graph, heads)  # a window is read in aligned fours
    unsplit, strides = reach <= _UNSPLIT_POSITIONS, ceil_div(reach, max(teams.count * 4, 64))
    # Heads that share a workgroup share its reads, as far as registers go. A short cache wants workgroups instead.
    short = unsplit or strides * len(kv_heads) * heads.group * graph.rows <= _BUSY_WORKGROUPS
    most_heads = 1 if short else max(1, 8 // own_octets)
    together = max(count for count in range(1, most_heads + 1) if heads.group % count == 0)
    blocks = len(kv_heads) * heads.group // together
    chunks = 1 if unsplit else min(strides, ceil_div(_BUSY_WORKGROUPS, blocks * graph.rows))
    why = f"flash-decoding in {chunks} chunk(s): {teams}"
    variant = {"teams": teams, "together": together, "dash": dash, "folded": graph.rows == 1}
    _split(graph, "attend_decode", (chunks, blocks, graph.rows), tensors, why, heads, kv_heads, **variant)


def _prologue(graph: Graph, heads: Heads, kv_heads: range, tensors: dict[str, Tensor | None]) -> Value:
    queries = graph.value(graph.rows, heads.queries, heads.octets * 8)
    teams = Teams.of(graph.gpu, 64, 1 if graph.gpu.kind == "software" else min(64, power_of_two(heads.octets)))
    grid = (ceil_div(len(kv_heads) * (heads.group + 2), teams.count), graph.rows)
    graph.launch(
        "prologue", grid, tensors | {"queries": queries}, str(teams), heads=heads, kv_heads=kv_heads, teams=teams
    )
    return queries


def _in_tiles(graph: Graph, heads: Heads, kv_heads: range, tensors: dict[str, Tensor | None]) -> None:
    software = graph.gpu.kind == "software"
    # Narrower teams make for more queries a tile, which pays once reading the cache is the cost.
    widest = 8 if _reach(graph, heads) > 1024 and heads.octets <= 16 else 16
    threads, lanes = 32 if software else 128, min(max(power_of_two(heads.octets), 4), widest)
    tiles = ceil_div(graph.rows * heads.group, threads // lanes * 4)
    wanted = 1 if software else 2 * _BUSY_WORKGROUPS // (tiles * len(kv_heads))
    chunks = max(1, min(wanted, _reach(graph, heads) // _UNSPLIT_POSITIONS))
    why = f"a prompt: tiles of {threads // lanes * 4} queries in {chunks} chunk(s)"
    grid3 = (chunks, len(kv_heads), tiles)
    _split(graph, "attend_prompt", grid3, tensors, why, heads, kv_heads, teams=Teams(threads, lanes, False))


def _reach(graph: Graph, heads: Heads) -> int:
    return min(graph.depth, heads.window or graph.depth)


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
    """Launches a kernel whose grid begins with chunks of positions, and the merge if there are several."""
    chunks = grid[0]
    shape = {"heads": heads, "kv_heads": kv_heads, "chunks": chunks}
    if chunks > 1:
        tensors = tensors | {"partials": graph.value(graph.rows, heads.queries, chunks, heads.octets * 8 + 4)}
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
) -> Floats:
    rows = live_rows(step)
    q, gate, k, v = prologue_reference(heads, rows, qkv, rotations, norm_weight)
    start, position, visible = (rows[name].astype(np.int64) for name in ("start", "position", "visible"))
    new = np.stack([k, v], axis=2).clip(-_LARGEST_F16, _LARGEST_F16).astype(np.float16)
    cache[step["pages"][(start + position) // PAGE], :, :, (start + position) % PAGE, : heads.width] = new

    first = start + (np.maximum(position + 1 - heads.window, 0) if heads.window else 0)
    stop = start + visible
    slots = np.arange(first.min(), stop.max())
    seen = cache[step["pages"][slots // PAGE], :, :, slots % PAGE, : heads.width]  # [slots, kv, 2, width]
    priors = np.float32(0) if dash is None or blocks is None else priors_reference(dash, position, blocks, slots)
    bias = np.where((slots < first[:, None]) | (slots >= stop[:, None]), np.float32(-np.inf), priors)
    out = np.empty_like(q)
    for kv_head in range(heads.kv):
        group = slice(kv_head * heads.group, (kv_head + 1) * heads.group)
        scores = q[:, group].transpose(1, 0, 2) @ seen[:, kv_head, 0].T * heads.scale  # [group, rows, slots]
        scores += bias
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        out[:, group] = (weights @ seen[:, kv_head, 1] / weights.sum(axis=-1, keepdims=True)).transpose(1, 0, 2)
    if heads.gated:
        out *= sigmoid(gate)
    return out.reshape(len(rows), -1)
