"""Chooses the kernel that computes a product, and the shape of its tiles."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyweb.host.protocols import Capabilities
from pyweb.nn.graph import Graph, ceil_div, power_of_two, round_up
from pyweb.nn.ops.matrix import Matrix
from pyweb.nn.ops.teams import Teams
from pyweb.weights.formats import GROUP

_MIN_GROUPS_PER_SPLIT = 8
_MAX_SPLITS = 6
_COST_PER_SPLIT = 0.03
"""The share of a product's time that each split of its columns adds, for merging."""
_MAX_SKINNY_ROWS = 32
_BUSY_THREADS = 24_000
"""From this many results on, a skinny product fills a large GPU without its widest teams."""
_MANY_ROW_THREADS = 160_000
"""From this many rows of weights times threads for each, a thread can take four rows and a large GPU is still full."""
_WORTH_ROUNDING = 4 << 20
"""With only 32 rows, a matrix of fewer weights than this gains less from 8 bits than the extra dispatches cost."""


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
    """A thread, or on matrix units a subgroup, keeps the sums of `own_tokens` by `own_outputs` in registers."""
    groups: int
    """Weight groups (32 columns each) that a workgroup takes in one pass along the columns."""
    teams: Teams
    splits: int = 1
    """Workgroups that share a tile's columns."""
    bits: int = 32
    """The size of an input's numbers. Below 32, they are rounded first."""
    integers: bool = False
    """Whether `matvec` rounds its input itself, to 16 bits, and multiplies in integers."""

    @property
    def fuses_norm(self) -> bool:
        """In a prompt's product every tile would repeat the norm's work, unless rounding the input does it once."""
        return self.tokens == 1 or self.kernel == "matmul_skinny" or self.bits < 32


@dataclass(frozen=True)
class Tile:
    """A shape for one of the tiled kernels."""

    kernel: str
    bits: int
    tokens: int
    outputs: int
    own_tokens: int
    own_outputs: int
    groups: int
    per_core: int
    """How many such workgroups keep a core busy."""

    def count(self, tokens: int, outputs: int) -> int:
        return ceil_div(tokens, self.tokens) * ceil_div(outputs, self.outputs)

    def variant(self, gpu: Capabilities, splits: int = 1) -> Variant:
        lanes = gpu.subgroup_size if self is UNITS else 1
        teams = Teams(self.tokens * self.outputs // self.own_tokens // self.own_outputs * lanes, lanes, lanes > 1)
        why = f"{self.bits}-bit inputs, in tiles of {self.tokens} by {self.outputs} and {splits} split(s)"
        shape = self.tokens, self.outputs, self.own_tokens, self.own_outputs, self.groups
        return Variant(self.kernel, why, *shape, teams, splits, self.bits)


MEDIUM = Tile("matmul", 32, 64, 64, 4, 8, groups=1, per_core=3)
LARGE = Tile("matmul", 32, 128, 128, 8, 8, groups=1, per_core=1)
_MEDIUM_SPEED = 0.9
"""The medium tile's throughput on a fully occupied GPU, relative to the large one's."""
SHORT_INT8 = Tile("matmul_int8", 8, 32, 64, 4, 4, groups=2, per_core=5)
INT8 = Tile("matmul_int8", 8, 64, 64, 4, 8, groups=2, per_core=5)
UNITS = Tile("matmul_units", 16, 128, 128, 64, 32, groups=1, per_core=2)


def choose_variant(graph: Graph, tokens: int, sides: Sequence[Matrix]) -> Variant:
    gpu, outputs, groups = graph.gpu, sides[0].rows * len(sides), ceil_div(sides[0].cols, GROUP)
    if gpu.kind == "software":
        return _plain(tokens)
    if tokens == 1:
        return _matvec(graph, outputs, sides)
    # Only a plain product can be split, since a gated one needs its whole sums for the activation.
    most = min(max(groups // _MIN_GROUPS_PER_SPLIT, 1), _MAX_SPLITS) if len(sides) == 1 else 1
    if tile := _rounding_tile(graph, tokens, sides):
        return tile.variant(gpu, min(max(graph.tuning.cores * tile.per_core // tile.count(tokens, outputs), 1), most))
    if tokens <= _MAX_SKINNY_ROWS:
        return _skinny(gpu, tokens, outputs)

    def cost(choice: tuple[Tile, int]) -> float:
        """The time that a tile and a number of splits take, counting the cores that idle in the last wave."""
        tile, splits = choice
        rounded = round_up(tile.count(tokens, outputs) * splits, graph.tuning.cores * tile.per_core)
        speed = _MEDIUM_SPEED if tile is MEDIUM else 1
        return rounded * tile.tokens * tile.outputs / splits / speed * (1 + _COST_PER_SPLIT * splits)

    tile, splits = min(((tile, splits) for tile in f32_tiles(gpu) for splits in range(1, most + 1)), key=cost)
    return tile.variant(gpu, splits)


def choose_for_experts(graph: Graph, choices: int, sides: Sequence[Matrix]) -> Variant:
    """A tile holds the choices of one expert, so it is sized for an expert's usual share of them."""
    gpu, experts = graph.gpu, sides[0].experts
    share, outputs = ceil_div(choices, experts), sides[0].expert_rows * len(sides) * min(choices, experts)
    if gpu.kind == "software":
        return _plain(1 if share <= 2 else 8)
    if share <= 2:
        return _matvec(graph, outputs, sides)
    # Experts' shares are uneven, so tiles of half the usual one leave fewest places empty.
    if share >= SHORT_INT8.tokens // 2 and graph.tuning.uses_int8 and _are_quantized(sides):
        return (INT8 if share >= 2 * INT8.tokens else SHORT_INT8).variant(gpu)
    return _skinny(gpu, share, outputs) if share <= _MAX_SKINNY_ROWS else MEDIUM.variant(gpu)


def f32_tiles(gpu: Capabilities) -> list[Tile]:
    return [MEDIUM, LARGE] if gpu.workgroup_bytes >= 32 << 10 else [MEDIUM]


def _are_quantized(sides: Sequence[Matrix]) -> bool:
    return all(side.quantized for side in sides)


def _rounding_tile(graph: Graph, tokens: int, sides: Sequence[Matrix]) -> Tile | None:
    """The tile of a kernel that rounds its input, if one is allowed and faster. Unquantized weights allow none."""
    if tokens < SHORT_INT8.tokens or not _are_quantized(sides):
        return None
    if tokens >= UNITS.tokens and graph.gpu.matrix_units and graph.tuning.uses_matrix_units:
        return UNITS
    if tokens >= INT8.tokens and graph.tuning.uses_int8:
        return INT8
    return SHORT_INT8 if graph.tuning.uses_int8 and sides[0].rows * sides[0].cols >= _WORTH_ROUNDING else None


def _plain(tokens: int) -> Variant:
    rows, why = min(tokens, 8), "no barriers, which a software adapter pays dearly for"
    return Variant("matmul_plain", why, rows, 64, rows, 4, 1, Teams(16, 1, False))


def _matvec(graph: Graph, outputs: int, sides: Sequence[Matrix]) -> Variant:
    """The variant for one row of input.

    A small matrix is bound by latency, so many threads share each of its rows, and take it in few passes. In a large
    one each thread takes more rows, so that the input is copied to workgroup memory less often.
    Browsers without subgroups clear workgroup memory slowly, so there a pass is short.
    """
    gpu, one_pass = graph.gpu, max(power_of_two(ceil_div(sides[0].cols, GROUP)), 16)
    if not gpu.subgroup_size:
        row_threads = 16
    elif one_pass <= 32:
        row_threads = one_pass
    elif outputs > 4096:
        row_threads = 16 if outputs >= 16_384 else 32
    else:
        row_threads = 128 if one_pass == 128 and gpu.workgroup_bytes >= 32 << 10 else 64
    teams = Teams.of(gpu, max(128, 2 * row_threads), row_threads)
    own_outputs = 4 if teams.subgroups and outputs * row_threads >= _MANY_ROW_THREADS else 2
    integers = teams.subgroups and graph.tuning.uses_int8 and _are_quantized(sides)
    why = f"one row, in {'integers' if integers else 'f32'}: {teams}"
    shape = teams.threads // row_threads * own_outputs, 1, own_outputs, row_threads
    return Variant("matvec", why, 1, *shape, teams, integers=integers)


def _skinny(gpu: Capabilities, tokens: int, outputs: int) -> Variant:
    """The variant for 2 to 32 rows of input.

    A large product takes eight rows at a time in narrow teams, which dequantize and sum across lanes least.
    A smaller one takes wider teams, to have enough threads to occupy a GPU.
    """
    own_tokens, lanes = 4, 16 if outputs * tokens >= _BUSY_THREADS or gpu.workgroup_bytes < 32 << 10 else 32
    if tokens >= 8 and outputs * tokens >= 4 * _BUSY_THREADS:
        own_tokens, lanes = 8, 8
    teams = Teams.of(gpu, 128, lanes)
    why = f"{own_tokens} rows at a time: {teams}"
    return Variant("matmul_skinny", why, own_tokens, teams.count * 4, own_tokens, 4, 1, teams)
