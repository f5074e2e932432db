"""Which kernel computes a product, and in what tiles."""

from collections.abc import Sequence
from dataclasses import dataclass

from pyweb.graph import ceil_div
from pyweb.host.protocols import Capabilities
from pyweb.ops.matrix import Matrix
from pyweb.ops.teams import Teams
from pyweb.weights.formats import GROUP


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


def choose_variant(gpu: Capabilities, tokens: int, sides: Sequence[Matrix]) -> Variant:
    """Few outputs take small tiles, so that there are enough workgroups; many take large ones, which share more."""
    outputs, groups = sides[0].rows * len(sides), ceil_div(sides[0].cols, GROUP)
    if gpu.kind == "software":
        return plain(min(tokens, 8), own_outputs=4)
    if tokens == 1:
        if outputs >= 16_384:
            return matvec(gpu, groups, threads=128, lanes=16, own_outputs=4, depth=1)
        return matvec(gpu, groups, threads=128, lanes=16 if outputs > 4096 else 32, own_outputs=2, depth=2)
    if tokens <= 32:
        return gemm(tokens=32, outputs=32, own_tokens=2, own_outputs=4, groups=2)
    if tokens * outputs >= 1 << 21 and gpu.workgroup_bytes >= 24 << 10:
        return gemm(tokens=64, outputs=128, own_tokens=8, own_outputs=8, groups=1)
    return gemm(tokens=64, outputs=64, own_tokens=4, own_outputs=8, groups=1)


def plain(tokens: int, own_outputs: int) -> Variant:
    why = "no barriers, which a software adapter pays dearly for"
    return Variant("matmul_plain", why, tokens, 16 * own_outputs, tokens, own_outputs, 1, Teams(16, 1, False))


def gemm(tokens: int, outputs: int, own_tokens: int, own_outputs: int, groups: int) -> Variant:
    threads = tokens // own_tokens * outputs // own_outputs
    why = f"tiles of {tokens} by {outputs}, {groups * GROUP} columns a pass, to fit workgroup memory"
    return Variant("matmul", why, tokens, outputs, own_tokens, own_outputs, groups, Teams(threads, 1, False))


def matvec(gpu: Capabilities, groups: int, threads: int, lanes: int, own_outputs: int, depth: int) -> Variant:
    """`depth` bounds how many groups of a row each lane has in flight."""
    teams = Teams.of(gpu, threads, lanes)
    room = (gpu.workgroup_bytes - 2 * teams.scratch_bytes - threads * 4) // (9 * 16)
    passes = ceil_div(groups, teams.lanes * min(depth, room // teams.lanes))
    staged = ceil_div(groups, passes * teams.lanes) * teams.lanes
    return Variant("matvec", f"one row: {teams}", 1, teams.count * own_outputs, 1, own_outputs, staged, teams)
