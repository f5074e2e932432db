"""Chooses attention's kernels, their tiles, and how many chunks the context is split into."""

import math
from typing import Any

from pyweb.host.protocols import Capabilities
from pyweb.nn.graph import Graph, Tensor, Value, ceil_div, power_of_two
from pyweb.nn.ops.heads import Heads
from pyweb.nn.ops.teams import Teams
from pyweb.nn.step import PAGE, USUAL_ROWS
from pyweb.weights.dash import DashConfig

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
UNROUNDED_DEPTH = 2048
"""Up to this many positions, attending in 8 bits gains less than its extra dispatches cost."""
MAX_DISTANT_CHUNKS = 8
NEAR = 256
"""The latest positions are never rounded. They get much of the attention, and rounding them costs ten times the KL."""
_INT8_WORKGROUP_BYTES = {64: 26 << 10, 128: 43 << 10}
"""The widths of head that attend_int8.wgsl takes, and its workgroup memory for each."""


def launch_decode(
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


def launch_prologue(graph: Graph, heads: Heads, kv_heads: range, tensors: dict[str, Tensor | None]) -> Value:
    queries = graph.value(graph.rows, heads.queries, heads.octets * 8)
    # On a software adapter one thread takes a whole head, unless that is so wide that compiling would take minutes.
    alone = graph.gpu.kind == "software" and heads.octets <= 16
    teams = Teams.of(graph.gpu, 64, 1 if alone else min(64, power_of_two(heads.octets)))
    grid = (ceil_div(len(kv_heads) * (heads.group + 2 * heads.appends), teams.count), graph.rows)
    graph.launch(
        "prologue", grid, tensors | {"queries": queries}, str(teams), heads=heads, kv_heads=kv_heads, teams=teams
    )
    return queries


def launch_prefill(graph: Graph, heads: Heads, kv_heads: range, tensors: dict[str, Tensor | None]) -> None:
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
    chunks = max(1, min(wanted, _fitting_chunks(graph, heads), _reach(graph, heads) // _UNSPLIT_POSITIONS))
    why = f"a prompt: tiles of {teams.count * own} queries in {chunks} chunk(s)"
    grid3 = (chunks, len(kv_heads), tiles)
    _split(graph, kernel, grid3, tensors, why, heads, kv_heads, teams=teams, own_queries=own)


def can_round(heads: Heads, gpu: Capabilities) -> bool:
    memory = _INT8_WORKGROUP_BYTES.get(heads.width, math.inf)
    plain = not (heads.window or heads.bias_buckets)
    return plain and memory <= gpu.workgroup_bytes and heads.octets <= gpu.subgroup_size


def rounding_pays(graph: Graph, heads: Heads) -> bool:
    large = graph.rows >= USUAL_ROWS and graph.depth > UNROUNDED_DEPTH
    return large and graph.tuning.uses_int8 and can_round(heads, graph.gpu) and _fitting_chunks(graph, heads) > 1


def launch_prefill_rounded(graph: Graph, heads: Heads, kv_heads: range, tensors: dict[str, Tensor | None]) -> None:
    """The first chunk is each row's near positions, in f32. The others share the distant ones, in 8 bits."""
    near, far = Teams(128, heads.octets, False), Teams.of(graph.gpu, PAGE // 4 * heads.octets, heads.octets)
    near_tiles, far_tiles = (ceil_div(graph.rows * heads.group, size) for size in (near.count * 4, far.count * 8))
    wanted = min(max(_BUSY_LARGE_TILES // (far_tiles * heads.kv), 1), MAX_DISTANT_CHUNKS)
    chunks = min(1 + wanted, _fitting_chunks(graph, heads))
    tensors = tensors | {"partials": graph.value(*_partials_shape(graph, heads, chunks))}
    shared = {"heads": heads, "kv_heads": kv_heads, "chunks": chunks, "near": NEAR}
    grid, why = (1, len(kv_heads), near_tiles), "a long prompt's near positions"
    graph.launch("attend_prefill", grid, tensors, why, **shared, teams=near, own_chunks=1)
    grid, why = (chunks - 1, len(kv_heads), far_tiles), f"a long prompt's distant positions, in 8 bits: {far}"
    graph.launch("attend_int8", grid, tensors, why, **shared, teams=far, own_chunks=chunks - 1)
    _merge(graph, tensors, heads, kv_heads, chunks)


def _reach(graph: Graph, heads: Heads) -> int:
    """The most positions that a row attends to."""
    return min(graph.depth, heads.window or graph.depth)


def _partials_shape(graph: Graph, heads: Heads, chunks: int) -> tuple[int, ...]:
    """The shape of the chunks' partial results: each one's values, then a quad for its softmax's maximum and sum."""
    return graph.rows, heads.queries, chunks, heads.octets * 8 + 4


def _fitting_chunks(graph: Graph, heads: Heads) -> int:
    return graph.gpu.binding_bytes // Tensor(_partials_shape(graph, heads, 1)).nbytes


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
    if chunks > 1:
        tensors = tensors | {"partials": graph.value(*_partials_shape(graph, heads, chunks))}
    graph.launch(kernel, grid, tensors, why, heads=heads, kv_heads=kv_heads, chunks=chunks, **constants)
    if chunks > 1:
        _merge(graph, tensors, heads, kv_heads, chunks)


def _merge(graph: Graph, tensors: dict[str, Tensor | None], heads: Heads, kv_heads: range, chunks: int) -> None:
    grid = len(kv_heads) * heads.group, graph.rows
    graph.launch("attend_merge", grid, tensors, "a thread a quad", heads=heads, kv_heads=kv_heads, chunks=chunks)
