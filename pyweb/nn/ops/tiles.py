"""Chooses the kernel that computes a product, and the shape of its tiles."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyweb.host.protocols import Capabilities
from pyweb.nn.graph import ceil_div, round_up
from pyweb.nn.ops.matrix import Matrix
from pyweb.nn.ops.teams import Teams
from pyweb.weights.formats import GROUP

_CORES = 128
"""A large GPU's core count, since WebGPU reports none. A small GPU runs many waves of tiles, so it matters less."""
_MIN_GROUPS_PER_SPLIT = 8
_COST_PER_SPLIT = 0.03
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


def choose_variant(gpu: Capabilities, tokens: int, sides: Sequence[Matrix]) -> Variant:
    outputs, groups = sides[0].rows * len(sides), ceil_div(sides[0].cols, GROUP)
    if gpu.kind == "software":
        return _plain(tokens)
    if tokens == 1:
        return _matvec(gpu, outputs, groups)
    if tokens <= _MAX_SKINNY_ROWS:
        return _skinny(gpu, tokens, outputs)
    return _matmul(gpu, tokens, outputs, groups, can_split=len(sides) == 1)


def choose_for_experts(gpu: Capabilities, choices: int, sides: Sequence[Matrix]) -> Variant:
    """A tile holds the choices of one expert, so it is sized for an expert's usual share of them."""
    experts, groups = sides[0].experts, ceil_div(sides[0].cols, GROUP)
    share, outputs = ceil_div(choices, experts), sides[0].expert_rows * len(sides) * min(choices, experts)
    if gpu.kind == "software":
        return _plain(1 if share <= 2 else 8)
    if share <= 2:
        return _matvec(gpu, outputs, groups)
    if share <= _MAX_SKINNY_ROWS:
        return _skinny(gpu, share, outputs)
    return _tiled(_MEDIUM, splits=1)


def _plain(tokens: int) -> Variant:
    rows, why = min(tokens, 8), "no barriers, which a software adapter pays dearly for"
    return Variant("matmul_plain", why, rows, 64, rows, 4, 1, Teams(16, 1, False))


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
    return _tiled(*min(((tile, splits) for tile in tiles for splits in range(1, max_splits + 1)), key=cost))


def _tiled(tile: _Tile, splits: int) -> Variant:
    teams = Teams(tile.side**2 // tile.own_tokens // tile.own_outputs, 1, False)
    why = f"tiles of {tile.side} by {tile.side} in {splits} split(s), which fit workgroup memory and leave fewest idle"
    return Variant("matmul", why, tile.side, tile.side, tile.own_tokens, tile.own_outputs, 1, teams, splits)
