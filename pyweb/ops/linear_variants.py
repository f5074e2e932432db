"""Which kernel computes a product, and in what tiles."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyweb.graph import ceil_div, round_up
from pyweb.host.protocols import Capabilities
from pyweb.ops.matrix import Matrix
from pyweb.ops.teams import Teams
from pyweb.weights.formats import GROUP

_CORES = 128
"""Of a large GPU. WebGPU does not tell; a smaller one has so many rounds of tiles that the last is a detail."""
_LEAST_GROUPS_A_SPLIT = 8
_COST_OF_A_SPLIT = 0.03


@dataclass(frozen=True)
class Variant:
    kernel: str
    why: str
    tokens: int
    """Rows of the step that a workgroup takes."""
    outputs: int
    """Rows of weights that a workgroup takes, over all sides."""
    own_tokens: int
    own_outputs: int
    """How many of each one thread keeps sums for."""
    groups: int
    """Groups of columns in one pass."""
    teams: Teams
    splits: int = 1
    """Workgroups that share a tile's columns."""


@dataclass(frozen=True)
class _Tile:
    side: int
    own_tokens: int
    own_outputs: int
    groups: int
    speed: float
    """As measured on a full GPU, relative to the largest."""
    to_a_core: int
    """How many it takes to keep a core busy."""


_SMALL, _MEDIUM, _LARGE = _Tile(32, 2, 4, 2, 0.5, 4), _Tile(64, 4, 8, 1, 0.9, 3), _Tile(128, 8, 8, 1, 1.0, 1)


def choose_variant(gpu: Capabilities, tokens: int, sides: Sequence[Matrix]) -> Variant:
    outputs, groups = sides[0].rows * len(sides), ceil_div(sides[0].cols, GROUP)
    if gpu.kind == "software":
        rows, why = min(tokens, 8), "no barriers, which a software adapter pays dearly for"
        return Variant("matmul_plain", why, rows, 64, rows, 4, 1, Teams(16, 1, False))
    if tokens == 1:
        return _matvec(gpu, outputs, groups)
    return _matmul(gpu, tokens, outputs, groups, can_split=len(sides) == 1)


def _matvec(gpu: Capabilities, outputs: int, groups: int) -> Variant:
    """Few outputs are bound by latency, so every lane asks for its share at once. Many want more rows a staging."""
    own_outputs, groups_in_flight = (4, 1) if outputs >= 16_384 else (2, 2)
    teams = Teams.of(gpu, threads=128, lanes=16 if outputs > 4096 else 32)
    passes = ceil_div(groups, teams.lanes * groups_in_flight)
    staged = ceil_div(groups, passes * teams.lanes) * teams.lanes
    return Variant("matvec", f"one row: {teams}", 1, teams.count * own_outputs, 1, own_outputs, staged, teams)


def _matmul(gpu: Capabilities, tokens: int, outputs: int, groups: int, can_split: bool) -> Variant:
    """The tile and the number of splits that waste least, counting the cores that idle in the last round."""

    def cost(choice: tuple[_Tile, int]) -> float:
        tile, splits = choice
        workgroups = ceil_div(tokens, tile.side) * ceil_div(outputs, tile.side) * splits
        rounded = round_up(workgroups, _CORES * tile.to_a_core)
        return rounded * tile.side**2 / splits / tile.speed * (1 + _COST_OF_A_SPLIT * splits)

    tiles = [_SMALL] if tokens <= 32 else [_MEDIUM, _LARGE] if gpu.workgroup_bytes >= 32 << 10 else [_MEDIUM]
    most_splits = min(max(groups // _LEAST_GROUPS_A_SPLIT, 1), 6) if can_split else 1
    tile, splits = min(((tile, splits) for tile in tiles for splits in range(1, most_splits + 1)), key=cost)
    teams = Teams(tile.side**2 // tile.own_tokens // tile.own_outputs, 1, False)
    why = f"tiles of {tile.side} by {tile.side} in {splits} split(s), which fit workgroup memory and leave fewest idle"
    return Variant("matmul", why, tile.side, tile.side, tile.own_tokens, tile.own_outputs, tile.groups, teams, splits)
