"""A family asks for its weights by name and shape, and gets empty handles that the engine fills later."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Protocol

import numpy as np

from pyweb.errors import Unsupported
from pyweb.nn.graph import Tensor, Workspace
from pyweb.nn.head import Dense, HostArray
from pyweb.nn.ops import DeltaHeads, DeltaState, Heads, KvCache, LayerNorm, Linear, Matrix, RecurrentState, RmsNorm
from pyweb.nn.step import MAX_ROWS, USUAL_ROWS
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import Floats, TensorSpec
from pyweb.weights.pooling import Pooling


class Cache(Protocol):
    """What a layer remembers of its sequences: keys and values, DASH's index, or a recurrent state."""

    @property
    def pool(self) -> str:
        """The pool that its pages are numbered in, one of `step.POOLS`."""

    @property
    def tensors(self) -> list[Tensor]:
        """Its storage. The first axis of each tensor is the page."""

    def grow(self, workspace: Workspace, pages: int) -> None:
        """Makes room for at least that many pages, and keeps what is stored."""


class Blueprint:
    """Lists all that a network needs on a device: weights, constants and caches."""

    def __init__(
        self,
        family: str,
        context: int,
        embeds: bool,
        dash: DashConfig | None = None,
        slots: int = 0,
        pooling: Pooling | None = None,
        kv_cache: str = "f16",
    ) -> None:
        self.family, self.context, self.embeds, self.dash, self.pooling = family, context, embeds, dash, pooling
        self.causal, self.kv_format = True, kv_cache
        self.slots = max(context, slots, MAX_ROWS if embeds else USUAL_ROWS)
        """The most tokens that the KV cache may hold: at least a whole context, and a whole step of short texts."""
        self.transcribes = False
        """Whether the network is a speech model's, which runs past the scheduler."""
        self.specs: dict[str, TensorSpec] = {}
        self.stacks: dict[Matrix | Tensor, list[str]] = {}
        """The checkpoint's tensors that go into each handle, one after another."""
        self.excerpts: dict[Matrix | Tensor, range] = {}
        """The handles that hold only some rows of a tensor, and which rows."""
        self.gaps: dict[str, int] = {}
        """The vectors that follow some zeros in their handle, and how many."""
        self.scales: dict[Matrix | Tensor, float] = {}
        """The vectors that are multiplied by a number as they are loaded."""
        self.unchosen: dict[Matrix, int] = {}
        """The matrices of experts, and how many of their weights a token leaves unread."""
        self.head: list[Callable[[Floats], Floats]] = []
        """The layers after pooling. They see one vector a text, so they run in NumPy."""
        self.constants: dict[Hashable, tuple[Tensor, Callable[[], Floats]]] = {}
        self.caches: list[Cache] = []
        self._prefix = ""

    @property
    def parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.specs.values())

    @property
    def active_parameters(self) -> int:
        return self.parameters - sum(self.unchosen.values())

    @property
    def matrices(self) -> list[str]:
        """The names of the tensors that products and tables read."""
        return [name for handle, names in self.stacks.items() if isinstance(handle, Matrix) for name in names]

    @property
    def reranks(self) -> bool:
        return bool(self.pooling and self.pooling.reranker)

    @property
    def module(self) -> str:
        return self._prefix.removesuffix(".")

    def __truediv__(self, name: str) -> "Blueprint":
        """The same blueprint, with names taken from inside the module `name`."""
        inner = copy.copy(self)
        inner._prefix += f"{name}."
        return inner

    def attend_both_ways(self) -> None:
        """Makes the network an encoder. A family calls this before it asks for any weights."""
        if not self.embeds:
            cause = f"this {self.family} model is an encoder, with no modules.json to say how to pool it"
            raise Unsupported(f"{cause}; use a sentence-transformers model or a cross-encoder")
        self.causal = False

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False, unbiased: int = 0) -> Linear:
        """One product for all the modules in `outputs`, whose results come side by side.

        The last `unbiased` of them have no bias even if the others do.
        """
        weight = Matrix(sum(outputs.values()), inputs)
        self._stack(weight, {f"{name}.weight": TensorSpec((rows, inputs), "matrix") for name, rows in outputs.items()})
        if not bias:
            return Linear(weight)
        biases, biased = Tensor((weight.rows,)), list(outputs)[: len(outputs) - unbiased]
        self._stack(biases, {f"{name}.bias": TensorSpec((outputs[name],), "vector") for name in biased})
        return Linear(weight, biases)

    def convolution(self, name: str, inputs: int, outputs: int, *kernel: int, bias: bool = False) -> Linear:
        """A convolution as a product. A row of its input is the window that it sees, as `[channel, *kernel]`."""
        weight = Matrix(outputs, inputs * math.prod(kernel))
        self._stack(weight, {f"{name}.weight": TensorSpec((outputs, inputs, *kernel), "matrix")})
        return Linear(weight, self.array(f"{name}.bias", outputs) if bias else None)

    def linear_halves(self, inputs: int, name: str, outputs: int) -> tuple[Linear, Linear]:
        """Two products, of `outputs` each, whose weights are stored one under the other as the module `name`."""
        halves = Matrix(outputs, inputs), Matrix(outputs, inputs)
        specs = {f"{name}.weight": TensorSpec((2 * outputs, inputs), "matrix")}
        self._stack(halves[0], specs, range(outputs))
        self._stack(halves[1], specs, range(outputs, 2 * outputs))
        return Linear(halves[0]), Linear(halves[1])

    def exact_linear(self, inputs: int, outputs: Mapping[str, int]) -> Linear:
        """A small product whose weights stay in f32, such as a router, where rounding would change the choices."""
        weight = Matrix(sum(outputs.values()), inputs)
        self._stack(weight, {f"{name}.weight": TensorSpec((rows, inputs), "vector") for name, rows in outputs.items()})
        return Linear(weight)

    def experts(self, name: str, inputs: int, outputs: int, count: int, chosen: int) -> Linear:
        """The weights of `count` products, one under another, of which a token uses `chosen`."""
        weight = Matrix(count * outputs, inputs, count)
        self._stack(weight, {f"{name}.weight": TensorSpec((weight.rows, inputs), "matrix")})
        self.unchosen[weight] = (count - chosen) * outputs * inputs
        return Linear(weight)

    def table(self, name: str, rows: int, cols: int) -> Matrix:
        table = Matrix(rows, cols)
        self._stack(table, {f"{name}.weight": TensorSpec((rows, cols), "table")})
        return table

    def vector(self, sizes: Mapping[str, int]) -> Tensor:
        vector = Tensor((sum(sizes.values()),))
        self._stack(vector, {name: TensorSpec((size,), "vector") for name, size in sizes.items()})
        return vector

    def spaced_vector(self, names: Sequence[str | None], size: int) -> Tensor:
        """Vectors of one size side by side, with zeros in place of each None."""
        vector = Tensor((len(names) * size,))
        self._stack(vector, {name: TensorSpec((size,), "vector") for name in names if name})
        placed = [(index, name) for index, name in enumerate(names) if name]
        for (before, _), (index, name) in pairwise([(-1, ""), *placed]):
            self.gaps[self._prefix + name] = (index - before - 1) * size
        return vector

    def array(self, name: str, *shape: int, rows: range | None = None) -> Tensor:
        """A small tensor that stays in f32, or some of its `rows`."""
        array = Tensor(shape if rows is None else (len(rows), *shape[1:]))
        self._stack(array, {name: TensorSpec(shape, "vector")}, rows)
        return array

    def host_array(self, name: str, *shape: int) -> HostArray:
        self._stack(array := HostArray(shape), {name: TensorSpec(shape, "vector")})
        return array

    def dense(self, name: str, inputs: int, outputs: int, activation: str = "identity", bias: bool = True) -> Dense:
        """A layer for the `head`."""
        weight = self.host_array(f"{name}.weight", outputs, inputs)
        return Dense(weight, self.host_array(f"{name}.bias", outputs) if bias else None, activation)

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        return LayerNorm(self.array(f"{name}.weight", width), self.array(f"{name}.bias", width), eps)

    def rms_norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> RmsNorm:
        return RmsNorm(self.array(f"{name}.weight", width), eps, offset)

    def constant(self, key: Hashable, shape: tuple[int, ...], compute: Callable[[], Floats]) -> Tensor:
        """A tensor that is computed, not loaded, such as RoPE's table. Layers that give the same key share it."""
        return self.constants.setdefault(key, (Tensor(shape), compute))[0]

    def zeros(self, size: int) -> Tensor:
        return self.constant(("zeros", size), (size,), lambda: np.zeros(size, np.float32))

    def kv_cache(self, heads: Heads) -> KvCache:
        """An encoder never reads a layer's keys again once the layer is done, so its layers share a cache."""
        heads = replace(heads, kv_cache=self.kv_format)
        alike = (each for each in self.caches if isinstance(each, KvCache) and each.heads == heads and not self.causal)
        self.caches.append(cache := next(alike, KvCache(heads, self.slots)))
        return cache

    def delta_state(self, heads: DeltaHeads) -> DeltaState:
        self.caches.append(state := DeltaState(heads))
        return state

    def recurrent_state(self, size: int) -> RecurrentState:
        self.caches.append(state := RecurrentState(size))
        return state

    def _stack(self, handle: Matrix | Tensor, specs: Mapping[str, TensorSpec], rows: range | None = None) -> None:
        named = {self._prefix + name: spec for name, spec in specs.items()}
        self.specs.update(named)
        self.stacks[handle] = list(named)
        if rows is not None:
            self.excerpts[handle] = rows
