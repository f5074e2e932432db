"""Products with weight matrices, fused with the norm before them and the activation or residual after them."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from pyweb.host.protocols import STORAGE_BUFFERS, Capabilities
from pyweb.nn.graph import Tensor, Value, ceil_div, round_up
from pyweb.nn.ops.activations import ACTIVATIONS
from pyweb.nn.ops.matrix import Matrix, Source
from pyweb.nn.ops.norm import Normed, RmsNorm
from pyweb.nn.ops.teams import Teams
from pyweb.weights.formats import GROUP, Floats

_CORES = 128
"""A large GPU's core count, since WebGPU reports none. A small GPU runs many waves of tiles, so it matters less."""
_MIN_GROUPS_PER_SPLIT = 8
_COST_PER_SPLIT = 0.03
_MERGE_THREADS = 256
_MAX_SKINNY_ROWS = 32
_BUSY_THREADS = 24_000


@dataclass(frozen=True)
class Variant:
    """The kernel that computes a product, and its tile."""

    kernel: str
    why: str
    tokens: int
    """Rows of the step that a workgroup takes."""
    outputs: int
    """Rows of weights that a workgroup takes, over all sides."""
    own_tokens: int
    own_outputs: int
    """A thread keeps the sums of `own_tokens` by `own_outputs` in registers."""
    groups: int
    """Weight groups (32 columns each) that a workgroup takes in one pass along the columns."""
    teams: Teams
    splits: int = 1
    """Workgroups that share a tile's columns."""

    @property
    def fuses_norm(self) -> bool:
        """In a prompt's product, every tile would repeat the norm's work."""
        return self.tokens == 1 or self.kernel == "matmul_skinny"


@dataclass(frozen=True)
class _Tile:
    side: int
    own_tokens: int
    own_outputs: int
    speed: float
    """The tile's measured throughput on a fully occupied GPU, relative to the largest tile's."""
    per_core: int
    """How many such workgroups keep a core busy."""


_MEDIUM, _LARGE = _Tile(64, 4, 8, 0.9, 3), _Tile(128, 8, 8, 1.0, 1)


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None = None


@dataclass(frozen=True)
class Segment:
    """A run of outputs whose weights lie in one buffer per side. A side is a matrix: a gated product has two."""

    column: int
    outputs: int
    first_workgroup: int
    sources: tuple[tuple[str, Source], ...]
    """Each side's binding and layout."""


@dataclass(frozen=True)
class _Epilogue:
    """The operands of shaders/lib/epilogue.wgsl."""

    out: Value
    biases: tuple[Tensor | None, ...]
    activation: str | None
    residual: Value | None

    @property
    def tensors(self) -> dict[str, Tensor | None]:
        return {"out": self.out, "residual": self.residual, **{f"bias{i}": bias for i, bias in enumerate(self.biases)}}

    @property
    def constants(self) -> dict[str, Hashable]:
        present = {"biases": tuple(bias is not None for bias in self.biases), "residual": self.residual is not None}
        return {"outputs": self.out.shape[-1], "activation": self.activation, **present}


def linear(x: Value | Normed, layer: Linear, *, activation: str | None = None, residual: Value | None = None) -> Value:
    """`activation(x @ weight.T + bias) + residual`"""
    return _product(x, (layer,), activation, residual)


def gated(x: Value | Normed, gate: Linear, up: Linear, activation: str) -> Value:
    """`activation(gate(x)) * up(x)`"""
    return _product(x, (gate, up), activation, None)


def _product(given: Value | Normed, sides: tuple[Linear, ...], activation: str | None, residual: Value | None) -> Value:
    x, norm = (given.x, given.norm) if isinstance(given, Normed) else (given, None)
    graph, outputs = x.graph, sides[0].weight.rows
    assert all((side.weight.rows, side.weight.cols) == (outputs, x.width) for side in sides)
    assert residual is None or residual.shape == (x.rows, outputs)
    variant = None if graph.on_cpu else choose_variant(graph.gpu, x.rows, [side.weight for side in sides])
    if isinstance(given, Normed) and not (variant and variant.fuses_norm):
        x, norm = given.computed(), None
    out = graph.value(x.rows, outputs)
    if variant is None:
        operands = [operand for side in sides for operand in (side.weight.expanded, side.bias)]
        graph.compute(out, product_reference, x, activation, residual, *operands)
        return out

    epilogue = _Epilogue(out, tuple(side.bias for side in sides), activation, residual)
    if variant.splits == 1:
        _launch(x, norm, sides, variant, epilogue)
        return out
    partials = graph.value(x.rows, variant.splits, outputs)
    _launch(x, norm, sides, variant, _Epilogue(partials, (None,), None, None))
    grid, tensors = (ceil_div(outputs, _MERGE_THREADS), x.rows), epilogue.tensors | {"partials": partials}
    shape = {"splits": variant.splits, "threads": _MERGE_THREADS}
    graph.launch("matmul_merge", grid, tensors, "a thread a number", **shape, **epilogue.constants)
    return out


def _launch(x: Value, norm: RmsNorm | None, sides: tuple[Linear, ...], variant: Variant, epilogue: _Epilogue) -> None:
    graph = x.graph
    shared = epilogue.tensors | {"step": graph.step if x.rows > 1 else None, "x": x}
    shared["norm_weight"] = norm.weight if norm else None
    segments_per_dispatch = (STORAGE_BUFFERS - sum(tensor is not None for tensor in shared.values())) // len(sides)
    for runs in _runs_of_outputs(sides, segments_per_dispatch):
        segments: list[Segment] = []
        tensors, workgroups = dict(shared), 0
        for start, stop in runs:
            parts = {f"w{len(segments)}_{i}": side.weight.part_at(start) for i, side in enumerate(sides)}
            tensors |= {name: part.tensor for name, part in parts.items()}
            sources = tuple((name, part.source(start)) for name, part in parts.items())
            segments.append(Segment(start, stop - start, workgroups, sources))
            workgroups += ceil_div(stop - start, variant.outputs // len(sides))
        graph.launch(
            variant.kernel,
            (workgroups, ceil_div(x.rows, variant.tokens), variant.splits),
            tensors,
            variant.why,
            tile=variant,
            segments=tuple(segments),
            cols=x.width,
            eps=norm and norm.eps,
            norm_offset=norm and norm.offset,
            **epilogue.constants,
        )


def _runs_of_outputs(sides: tuple[Linear, ...], at_once: int) -> Iterator[list[tuple[int, int]]]:
    """Cuts the outputs wherever a matrix goes on in another buffer, and yields as many runs as a dispatch can bind."""
    cuts = sorted({0} | {part.stop for side in sides for part in side.weight.parts})
    runs = list(itertools.pairwise(cuts))
    return (runs[i : i + at_once] for i in range(0, len(runs), at_once))


def choose_variant(gpu: Capabilities, tokens: int, sides: Sequence[Matrix]) -> Variant:
    outputs, groups = sides[0].rows * len(sides), ceil_div(sides[0].cols, GROUP)
    if gpu.kind == "software":
        rows, why = min(tokens, 8), "no barriers, which a software adapter pays dearly for"
        return Variant("matmul_plain", why, rows, 64, rows, 4, 1, Teams(16, 1, False))
    if tokens == 1:
        return _matvec(gpu, outputs, groups)
    if tokens <= _MAX_SKINNY_ROWS:
        return _skinny(gpu, tokens, outputs)
    return _matmul(gpu, tokens, outputs, groups, can_split=len(sides) == 1)


def _matvec(gpu: Capabilities, outputs: int, groups: int) -> Variant:
    """A small matrix is bound by latency, so each lane has two loads in flight. A large one is bound by bandwidth, so
    each thread takes more rows and the input is copied to workgroup memory less often."""
    own_outputs, groups_in_flight = (4, 1) if outputs >= 16_384 else (2, 2)
    teams = Teams.of(gpu, threads=128, lanes=16 if outputs > 4096 else 32)
    passes = ceil_div(groups, teams.lanes * groups_in_flight)
    staged = ceil_div(groups, passes * teams.lanes) * teams.lanes
    return Variant("matvec", f"one row: {teams}", 1, teams.count * own_outputs, 1, own_outputs, staged, teams)


def _skinny(gpu: Capabilities, tokens: int, outputs: int) -> Variant:
    """A large product takes eight rows at a time in narrow teams, which dequantize and sum across lanes least.
    A smaller one takes wider teams, to have enough threads to occupy a GPU."""
    own_tokens, lanes = 4, 16 if outputs * tokens >= _BUSY_THREADS or gpu.workgroup_bytes < 32 << 10 else 32
    if tokens >= 8 and outputs * tokens >= 4 * _BUSY_THREADS:
        own_tokens, lanes = 8, 8
    teams = Teams.of(gpu, 128, lanes)
    why = f"{own_tokens} rows at a time: {teams}"
    return Variant("matmul_skinny", why, own_tokens, teams.count * 4, own_tokens, 4, 1, teams)


def _matmul(gpu: Capabilities, tokens: int, outputs: int, groups: int, can_split: bool) -> Variant:
    """Picks the tile and the number of splits that take least time, counting the cores that idle in the last wave."""

    def cost(choice: tuple[_Tile, int]) -> float:
        tile, splits = choice
        workgroups = ceil_div(tokens, tile.side) * ceil_div(outputs, tile.side) * splits
        rounded = round_up(workgroups, _CORES * tile.per_core)
        return rounded * tile.side**2 / splits / tile.speed * (1 + _COST_PER_SPLIT * splits)

    tiles = [_MEDIUM, _LARGE] if gpu.workgroup_bytes >= 32 << 10 else [_MEDIUM]
    max_splits = min(max(groups // _MIN_GROUPS_PER_SPLIT, 1), 6) if can_split else 1
    tile, splits = min(((tile, splits) for tile in tiles for splits in range(1, max_splits + 1)), key=cost)
    teams = Teams(tile.side**2 // tile.own_tokens // tile.own_outputs, 1, False)
    why = f"tiles of {tile.side} by {tile.side} in {splits} split(s), which fit workgroup memory and leave fewest idle"
    return Variant("matmul", why, tile.side, tile.side, tile.own_tokens, tile.own_outputs, 1, teams, splits)


def product_reference(
    x: Floats,
    activation: str | None,
    residual: Floats | None,
    weight: Floats,
    bias: Floats | None,
    up_weight: Floats | None = None,
    up_bias: Floats | None = None,
) -> Floats:
    y: Floats = x @ weight.T if bias is None else x @ weight.T + bias
    if activation:
        y = ACTIVATIONS[activation](y)
    if up_weight is not None:
        y *= product_reference(x, None, None, up_weight, up_bias)
    return y if residual is None else y + residual
