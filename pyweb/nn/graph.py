"""Records a forward pass once, as a flat program of dispatches that can be replayed.

Ops run over handles that have a shape but no values. On a GPU each records a kernel's launch, and on the `cpu` device a
call of its NumPy reference.
"""

import asyncio
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from pyweb.errors import Unsupported
from pyweb.host.protocols import WORKGROUPS_PER_DIMENSION, Blob, Buffer, Device, Dispatch, Pipeline, Program
from pyweb.nn import wgsl
from pyweb.nn.tuning import Tuning


def ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)


def round_up(amount: int, unit: int) -> int:
    return ceil_div(amount, unit) * unit


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


@dataclass(eq=False)
class Tensor:
    """A handle to an array on a device. `buffer` is None until it is allocated."""

    shape: tuple[int, ...]
    dtype: DTypeLike = np.float32
    buffer: Buffer = field(default=None, repr=False)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @property
    def storage(self) -> Buffer:
        """The buffer that its values are in now."""
        return self.buffer

    @property
    def array(self) -> NDArray[Any]:
        """The values, on the `cpu` device."""
        assert self.storage is not None
        return np.ndarray(self.shape, self.dtype, self.storage)


@dataclass(eq=False, kw_only=True)
class Value(Tensor):
    """A tensor that flows through a recording: one row for each row of the step."""

    graph: "Graph" = field(repr=False)
    base: Tensor | None = field(default=None, repr=False)
    """The tensor whose buffer it lies in. Linking a program enlarges that tensor if it is too small."""

    @property
    def storage(self) -> Buffer:
        return self.base.buffer if self.base else self.buffer

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        return self.shape[1]

    def store_in(self, tensor: Tensor) -> None:
        """Makes this a result that outlives the program, rather than a temporary."""
        self.base = tensor


class Workspace:
    """The device, memory and compiled pipelines that all of a model's programs share."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.tuning = Tuning()
        self.moves = 0
        """Counts the tensors that got a new buffer. A program that was linked before a move must be linked again."""
        self._tensors: set[Tensor] = set()
        self._scratch: list[Tensor] = []
        self._pipelines: dict[str, Pipeline] = {}

    @property
    def allocated_bytes(self) -> int:
        return sum(round_up(tensor.nbytes, 16) for tensor in [*self._tensors])

    def allocate(self, tensor: Tensor, data: bytes | Blob | None = None) -> Tensor:
        size, limit = round_up(tensor.nbytes, 16), self.device.capabilities.binding_bytes
        if size > limit:
            raise Unsupported(
                f"a buffer of {size:,} bytes is over this GPU's limit of {limit:,}; use a smaller context"
            )
        tensor.buffer = self.device.allocate(size)
        self._tensors.add(tensor)
        if data is not None:
            self.device.write(tensor.buffer, 0, data)
        return tensor

    def free(self, tensor: Tensor) -> None:
        self.device.free(tensor.buffer)
        self._tensors.remove(tensor)

    def enlarge(self, tensor: Tensor, length: int) -> None:
        """Gives `tensor` a first axis of at least `length`, and keeps what it holds. It need not be allocated yet."""
        if length <= tensor.shape[0]:
            return
        other = self.allocate(Tensor((length, *tensor.shape[1:]), tensor.dtype))
        tensor.shape, tensor.buffer, other.shape, other.buffer = other.shape, other.buffer, tensor.shape, tensor.buffer
        self._tensors.add(tensor)
        if other.buffer is None:
            self._tensors.remove(other)
        else:
            self.device.copy(other.buffer, tensor.buffer, other.nbytes)
            self.free(other)
            self.moves += 1

    def close(self) -> None:
        self.device.close()
        self.release()

    def release(self) -> None:
        """Frees everything now, since recordings have reference cycles and would be collected much later."""
        self._scratch.clear()
        self._pipelines.clear()
        while self._tensors:
            tensor = self._tensors.pop()
            self.device.free(tensor.buffer)
            tensor.buffer = None

    def scratch(self, rank: int) -> Tensor:
        """The `rank`th largest buffer for temporaries. Programs run one after another, so they all share these."""
        while len(self._scratch) <= rank:
            self._scratch.append(Tensor((0, 16), np.uint8))
        return self._scratch[rank]

    async def synchronize(self) -> None:
        """Waits for all submitted work, and raises any error that it caused."""
        self.enlarge(scratch := self.scratch(0), 1)
        await self.device.read(scratch.buffer, 4)

    def uncompiled(self, launches: Iterable["Launch"]) -> list[wgsl.Shader]:
        shaders = {launch.shader.source: launch.shader for launch in launches}
        return [shader for source, shader in shaders.items() if source not in self._pipelines]

    async def compile(self, shader: wgsl.Shader) -> None:
        if shader.source not in self._pipelines:
            pipeline = await self.device.compile(shader.name, shader.source, [*shader.buffers.values()])
            self._pipelines[shader.source] = pipeline

    async def compile_all(self, launches: Iterable["Launch"]) -> None:
        """Compiles the launches' new shaders in parallel."""
        await asyncio.gather(*map(self.compile, self.uncompiled(launches)))

    async def dispatches(self, launches: Sequence["Launch"]) -> list[Dispatch]:
        """Turns launches into the device's dispatches, compiling any new shaders."""
        await self.compile_all(launches)
        return [
            Dispatch(self._pipelines[launch.shader.source], [tensor.storage for tensor in launch.tensors], launch.grid)
            for launch in launches
        ]


@dataclass(frozen=True)
class Launch:
    """One recorded run of a kernel."""

    shader: wgsl.Shader
    tensors: Sequence[Tensor]
    grid: tuple[int, int, int]
    why: str
    """The kernel variant that was chosen and the reason, in words, for diagnostics."""
    constants: Mapping[str, Any]
    phase: int


@dataclass(frozen=True)
class _Call:
    """One recorded run of a NumPy reference."""

    out: Value | None
    reference: Callable[..., Any]
    arguments: Sequence[Any]
    step: Tensor
    phase: int

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.out, *self.arguments) if isinstance(each, Tensor)]

    def bind(self) -> Callable[[], None]:
        """Like a bind group, the function keeps the buffers that the tensors have now, even if one is enlarged."""
        count, out, reference = self.step.array["count"], self.out.array if self.out else None, self.reference
        bound = [(each.array if isinstance(each, Tensor) else each, isinstance(each, Value)) for each in self.arguments]

        def run() -> None:
            result = reference(*(each[: int(count)] if has_rows else each for each, has_rows in bound))
            if out is not None:
                out[: len(result)] = result

        return run


class Graph:
    """Records one program, for steps of up to `rows` rows that reach up to `depth` slots into the cache."""

    def __init__(self, workspace: Workspace, step: Tensor, rows: int, depth: int, decodes: bool = False) -> None:
        self.step, self.rows, self.depth = step, rows, depth
        self.decodes = decodes or rows == 1
        """Whether every row is a sequence of its own, so that no row reads what another appends to a cache."""
        self.window_step = step
        """The step as layers with a sliding window read it. It differs only if the window reaches both ways."""
        self.cross_step, self.cross_depth = step, depth
        """The step and depth as cross-attention reads them: which of an encoder's states each row sees."""
        self.chunked = False
        """Whether the rows attend to those of other steps in the same program."""
        self.given_rows: Tensor | None = None
        """In a prompt's step that has images, the rows that enter the first layer. The host writes the images'."""
        self.strided_steps: Mapping[int, Tensor] = {}
        """In an encoder's stage, the step to use after `stride` has reduced the rows, by the total stride."""
        self.strided = 1
        self.gpu, self.tuning = workspace.device.capabilities, workspace.tuning
        self.on_cpu = self.gpu.kind == "cpu"
        self.launches: list[Launch] = []
        self._calls: list[_Call] = []
        self._workspace = workspace
        self._phase = 0

    def begin_step(self, step: Tensor, window_step: Tensor, chunked: bool) -> None:
        """Records what follows for another step. The steps of one program take turns, from barrier to barrier."""
        self.step, self.window_step, self.chunked, self._phase = step, window_step, chunked, 0

    def stride(self, factor: int) -> None:
        """What follows has one row for each `factor` rows so far."""
        self.rows, self.depth, self.strided = self.rows // factor, self.depth // factor, self.strided * factor
        self.step = self.strided_steps[self.strided]

    def barrier(self) -> None:
        """Begins a new phase. A program of several steps runs a phase of all of them before the next phase of any."""
        self._phase += 1

    def value(self, *shape: int) -> Value:
        """A new f32 temporary."""
        return Value(shape, graph=self)

    def view(self, tensor: Tensor, rows: int | None = None) -> Value:
        """A tensor that another program stored, or its first `rows` rows, as an input of this one."""
        return Value((rows or tensor.shape[0], *tensor.shape[1:]), tensor.dtype, graph=self, base=tensor)

    def launch(
        self, kernel: str, grid: Sequence[int], tensors: Mapping[str, Tensor | None], why: str, /, **constants: Hashable
    ) -> None:
        """Records a dispatch of `shaders/<kernel>.wgsl`, which binds those of `tensors` that it declares."""
        x, y, z = *grid, *[1] * (3 - len(grid))
        if max(grid) > WORKGROUPS_PER_DIMENSION:
            raise Unsupported(f"the kernel {kernel} would need {max(grid):,} workgroups in a row; use the cpu device")
        shader = wgsl.render(kernel, self.gpu, **constants)
        offered = {"step": self.step} | {name: tensor for name, tensor in tensors.items() if tensor}
        bound = [offered[name] for name in shader.buffers]
        self.launches.append(Launch(shader, bound, (x, y, z), why, constants, self._phase))

    def compute(self, out: Value | None, reference: Callable[..., Any], /, *arguments: Any) -> None:
        """Records a call of a NumPy reference, which gets arrays in place of tensors, cut to the step's rows."""
        self._calls.append(_Call(out, reference, arguments, self.step, self._phase))

    @cached_property
    def footprint(self) -> dict[Tensor, int]:
        """The bytes that the finished program's values take of each tensor that they lie in, scratch or other."""
        for nodes in self._calls, self.launches:
            nodes.sort(key=lambda node: node.phase)
        uses = [[each for each in node.tensors if isinstance(each, Value)] for node in self._calls or self.launches]
        self._place_temporaries(uses)
        by_size = sorted(itertools.chain(*uses), key=lambda value: value.nbytes)
        return {value.base: value.nbytes for value in by_size if value.base}

    async def link(self) -> Program:
        (program,) = await self.link_pieces(1)
        return program

    async def link_pieces(self, count: int) -> list[Program]:
        """The program cut into at most `count` pieces, to be submitted in order."""
        for base, size in self.footprint.items():
            self._workspace.enlarge(base, ceil_div(size, Tensor(base.shape[1:], base.dtype).nbytes))
        dispatches = [Dispatch(call.bind(), (), (1, 1, 1)) for call in self._calls]
        dispatches += await self._workspace.dispatches(self.launches)
        share = ceil_div(len(dispatches), count)
        return [self._workspace.device.link(dispatches[i : i + share]) for i in range(0, len(dispatches), share)]

    def _place_temporaries(self, uses: Sequence[Sequence[Value]]) -> None:
        """Plans memory: largest first, each temporary gets the first scratch buffer that is free while it lives.

        They cannot lie side by side in one buffer, since a dispatch may not both read and write bindings of a buffer.
        """
        first_use: dict[Value, int] = {}
        lifetimes: dict[Value, int] = {}  # a bit for each launch, from the first use to the last
        for now, values in enumerate(uses):
            for value in values:
                if value.base is None:
                    lifetimes[value] = (2 << now) - (1 << first_use.setdefault(value, now))
        taken: defaultdict[int, int] = defaultdict(int)
        for value in sorted(lifetimes, key=lambda value: -value.nbytes):
            rank = next(rank for rank in itertools.count() if not taken[rank] & lifetimes[value])
            taken[rank] |= lifetimes[value]
            value.base = self._workspace.scratch(rank)
