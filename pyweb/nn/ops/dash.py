"""DASH: a layer's router picks the few blocks of the cache that each token reads, besides a window of recent rows."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyweb.nn import wgsl
from pyweb.nn.graph import Tensor, Value, Workspace, ceil_div, power_of_two, round_up
from pyweb.nn.ops.norm import norm_reference
from pyweb.nn.ops.teams import Teams
from pyweb.nn.step import MAX_SEQUENCES, PAGE, Step, live_rows
from pyweb.weights.dash import CANDIDATES, DashConfig
from pyweb.weights.formats import Floats

LARGEST = 10_000
"""Index values and their products are clamped to this."""
wgsl.share(DASH_LARGEST=LARGEST, DASH_CANDIDATES=CANDIDATES)


@dataclass(eq=False)
class DashRouter:
    """One layer's router, and its index of the KV cache, which is paged as the cache is."""

    dash: DashConfig
    vectors: Tensor
    """`q_norm`, `k_norm` and `head_cls`; then `idx_scale`, `floor` and `sigma`."""
    rotations: Tensor
    pool = "full"

    def __post_init__(self) -> None:
        self.keys = Tensor((0, PAGE, self.dash.width))
        """Every position's index key, so that a block can be summarized again after the cache is cut inside it."""
        self.summaries = Tensor((0, PAGE // self.dash.block, self.dash.width))
        self.tensors = [self.keys, self.summaries]

    def grow(self, workspace: Workspace, pages: int) -> None:
        for tensor in self.tensors:
            workspace.enlarge(tensor, pages)


@dataclass(frozen=True)
class ReadSet:
    """The blocks of the KV cache that a router chose for each row."""

    dash: DashConfig
    blocks: Value
    """For each row, `top_k` pairs of a block (or -1) and its prior (an attention bias): sinks, then best first."""


def dash_route(projected: Value, router: DashRouter) -> ReadSet:
    """Chooses each row's blocks. The last columns of `projected` are the row's index query and index key."""
    graph, rows, dash = projected.graph, projected.rows, router.dash
    out = graph.value(rows, dash.top_k * 2)
    if graph.on_cpu:
        state = router.vectors, router.rotations, router.keys, router.summaries
        graph.compute(out, dash_route_reference, dash, graph.step, projected, *state)
        return ReadSet(dash, out)

    software, blocks = graph.gpu.kind == "software", round_up(ceil_div(graph.depth, dash.block), 4)
    tensors = {name: getattr(router, name) for name in ("vectors", "rotations", "keys", "summaries")}
    tensors |= {"projected": projected, "scores": graph.value(rows, blocks), "out": out}
    teams = Teams.of(graph.gpu, 32 if software else 128, 1 if software else min(16, power_of_two(dash.width // 4)))
    # The layers' names are left out of the constants, since the shaders do not depend on them.
    settings, folded = dash.without_layers(), graph.decodes
    shape = {"dash": settings, "teams": teams, "columns": projected.width}
    if not folded:
        grid = ceil_div(rows, dash.block) + 1, min(rows, MAX_SEQUENCES)
        graph.launch("dash_index", grid, tensors, str(teams), **shape)
    # Each workgroup computes the index query again, so a prompt's many rows take larger shares of the blocks.
    share = teams.count * (4 if folded else 32)
    grid = ceil_div(blocks, share) + folded, rows
    graph.launch("dash_score", grid, tensors, str(teams), blocks=blocks, share=share, folded=folded, **shape)
    # This many threads balance the two rounds of ranking, given that at least half of `blocks` are in use.
    threads = min(max(power_of_two(math.isqrt(CANDIDATES * blocks // 2)), 32), 256)
    why = "ranking by counting"
    graph.launch("dash_choose", (rows,), tensors, why, dash=settings, blocks=blocks, threads=threads)
    return ReadSet(dash, out)


def dash_route_reference(
    dash: DashConfig, step: Step, projected: Floats, vectors: Floats, rotations: Floats, keys: Floats, summaries: Floats
) -> Floats:
    rows, size = live_rows(step), dash.block
    positions, starts = rows["position"].astype(np.int64), rows["start"].astype(np.int64)
    keys, summaries = keys.reshape(-1, dash.width), summaries.reshape(-1, dash.width)

    def stored_at(slots: NDArray[np.int64]) -> NDArray[np.int64]:
        places: NDArray[np.int64] = step["pages"]["full"][slots // PAGE].astype(np.int64) * PAGE + slots % PAGE
        return places

    q_norm, k_norm, head_cls, constants = np.split(vectors, np.arange(1, 4) * dash.width)
    plain_queries, plain_keys = np.split(projected[:, -2 * dash.width :], 2, axis=1)
    queries = index_reference(plain_queries, q_norm, dash.eps, rotations[positions])
    places = stored_at(starts + positions)
    keys[places] = index_reference(plain_keys, k_norm, dash.eps, rotations[positions])
    finished = places[(positions + 1) % size == 0] // size
    summaries[finished] = summarize(keys.reshape(-1, size, dash.width)[finished], head_cls)
    chosen = [
        read_set(dash, query, summaries[stored_at(start + np.arange(0, position, size)) // size], position, constants)
        for query, start, position in zip(queries, starts, positions.tolist(), strict=True)
    ]
    return np.reshape(chosen, (len(positions), -1))


def index_reference(x: Floats, weight: Floats, eps: float, rotations: Floats) -> Floats:
    """Index queries or keys, `[rows, width]`, from their projections and each row's `[pair, cos or sin]`."""
    first, second = np.split(norm_reference(x, weight, eps, offset=1.0), 2, axis=-1)
    cos, sin = np.moveaxis(rotations, -1, 0)
    rotated: Floats = np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.clip(-LARGEST, LARGEST)


def summarize(keys: Floats, head_cls: Floats) -> Floats:
    """Each block's summary, `[blocks, width]`: a softmax-weighted mean of its index keys, `[blocks, rows, width]`."""
    logits = (keys @ head_cls).clip(-LARGEST, LARGEST) / np.float32(len(head_cls) ** 0.5)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    summaries: Floats = np.einsum("br,brw->bw", weights / weights.sum(axis=-1, keepdims=True), keys)
    return summaries


def read_set(dash: DashConfig, query: Floats, summaries: Floats, position: int, constants: Floats) -> Floats:
    """The blocks that the token at `position` reads, each with its attention bias: `[top_k, block or prior]`."""
    idx_scale, floor, sigma = constants
    candidates = ceil_div(max(position + 1 - dash.window, 0), dash.block)
    sinks = min(dash.sink_blocks, candidates)
    chosen = np.tile(np.array([-1, 0], np.float32), (dash.top_k, 1))
    chosen[:sinks, 0] = range(sinks)
    if min(candidates, dash.top_k) > sinks:
        scores = idx_scale * (summaries[sinks:candidates] @ query).clip(-LARGEST, LARGEST) / len(query) ** 0.5
        best = np.argsort(-scores, kind="stable")[:CANDIDATES]
        logs = np.log(np.maximum(_entmax(scores[best].astype(np.float64)), floor))[: dash.top_k - sinks]
        chosen[sinks : sinks + len(logs)] = np.stack([best[: len(logs)] + sinks, (logs - logs.mean()) / sigma], axis=1)
    return chosen


def _entmax(descending: NDArray[np.float64]) -> NDArray[np.float64]:
    """entmax-1.5 of sorted scores. Each size of the support gives a threshold, and the largest valid size is right."""
    halves, sizes = (descending - descending[0]) / 2, np.arange(1, len(descending) + 1)
    means = np.cumsum(halves) / sizes
    thresholds = means - np.sqrt(np.maximum(1 / sizes - (np.cumsum(halves**2) / sizes - means**2), 0))
    probabilities: NDArray[np.float64] = np.maximum(halves - thresholds[(thresholds <= halves).sum() - 1], 0) ** 2
    return probabilities


def priors_reference(
    dash: DashConfig, positions: NDArray[np.int64], blocks: Floats, slots: NDArray[np.int64]
) -> Floats:
    """The attention bias `[rows, slots]`: 0 in the window, a chosen block's prior, and minus infinity elsewhere."""
    chosen = blocks.reshape(len(positions), -1, 2)
    by_block = np.full((len(positions), slots.max() // dash.block + 2), -np.inf, np.float32)  # last column: no block
    np.put_along_axis(by_block, chosen[..., 0].astype(np.int64), chosen[..., 1], axis=1)
    return np.where(slots > positions[:, None] - dash.window, np.float32(0), by_block[:, slots // dash.block])
