"""A family asks for its weights by name and shape, and gets empty handles that the engine fills later."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Protocol

from pyweb.nn.graph import Tensor, Workspace
from pyweb.nn.ops import DeltaHeads, DeltaState, Heads, KvCache, LayerNorm, Linear, Matrix, RmsNorm
from pyweb.nn.step import MAX_ROWS
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import Floats, TensorSpec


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

    def __init__(self, family: str, context: int, embeds: bool, dash: DashConfig | None = None, slots: int = 0) -> None:
        self.family, self.context, self.embeds, self.dash = family, context, embeds, dash
        self.slots = max(context, slots, MAX_ROWS)
        """The most tokens that the KV cache may hold: at least a whole context, and a whole step of short texts."""
        self.specs: dict[str, TensorSpec] = {}
        self.stacks: dict[Matrix | Tensor, list[str]] = {}
        """The checkpoint's tensors that go into each handle, one after another."""
        self.constants: dict[Hashable, tuple[Tensor, Callable[[], Floats]]] = {}
        self.caches: list[Cache] = []
        self._prefix = ""

    @property
    def parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.specs.values())

    @property
    def module(self) -> str:
        return self._prefix.removesuffix(".")

    def __truediv__(self, name: str) -> "Blueprint":
        """The same blueprint, with names taken from inside the module `name`."""
        inner = copy.copy(self)
        inner._prefix += f"{name}."
        return inner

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

    def table(self, name: str, rows: int, cols: int) -> Matrix:
        table = Matrix(rows, cols)
        self._stack(table, {f"{name}.weight": TensorSpec((rows, cols), "table")})
        return table

    def vector(self, sizes: Mapping[str, int]) -> Tensor:
        vector = Tensor((sum(sizes.values()),))
        self._stack(vector, {name: TensorSpec((size,), "vector") for name, size in sizes.items()})
        return vector

    def array(self, name: str, *shape: int) -> Tensor:
        """A small tensor that stays in f32."""
        array = Tensor(shape)
        self._stack(array, {name: TensorSpec(shape, "vector")})
        return array

    def layer_norm(self, name: str, width: int, eps: float) -> LayerNorm:
        return LayerNorm(self.array(f"{name}.weight", width), self.array(f"{name}.bias", width), eps)

    def rms_norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> RmsNorm:
        return RmsNorm(self.array(f"{name}.weight", width), eps, offset)

    def constant(self, key: Hashable, shape: tuple[int, ...], compute: Callable[[], Floats]) -> Tensor:
        """A tensor that is computed, not loaded, such as RoPE's table. Layers that give the same key share it."""
        return self.constants.setdefault(key, (Tensor(shape), compute))[0]

    def kv_cache(self, heads: Heads) -> KvCache:
        self.caches.append(cache := KvCache(heads, self.slots))
        return cache

    def delta_state(self, heads: DeltaHeads) -> DeltaState:
        self.caches.append(state := DeltaState(heads))
        return state

    def _stack(self, handle: Matrix | Tensor, specs: Mapping[str, TensorSpec]) -> None:
        named = {self._prefix + name: spec for name, spec in specs.items()}
        self.specs.update(named)
        self.stacks[handle] = list(named)
