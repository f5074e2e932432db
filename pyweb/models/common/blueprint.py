"""A family asks for its weights by name and shape, and gets empty handles that the engine fills later."""

import copy
import math
from collections.abc import Callable, Hashable, Mapping

from pyweb.graph import Tensor
from pyweb.ops import Heads, KvCache, Linear, Matrix, RmsNorm
from pyweb.weights.formats import Floats
from pyweb.weights.spec import TensorSpec


class Blueprint:
    def __init__(self, family: str, context: int) -> None:
        self.family, self.context = family, context
        self.specs: dict[str, TensorSpec] = {}
        self.stacks: dict[Matrix | Tensor, list[str]] = {}
        """The checkpoint's tensors that go into each handle, one after another."""
        self.constants: dict[Hashable, tuple[Tensor, Callable[[], Floats]]] = {}
        self.caches: list[KvCache] = []
        self._prefix = ""

    @property
    def parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.specs.values())

    def __truediv__(self, name: str) -> "Blueprint":
        """The same blueprint, with names taken from inside the module `name`."""
        inner = copy.copy(self)
        inner._prefix += f"{name}."
        return inner

    def linear(self, inputs: int, outputs: Mapping[str, int], bias: bool = False) -> Linear:
        """One product for all the modules in `outputs`, whose results come side by side."""
        weight = Matrix(sum(outputs.values()), inputs)
        self._stack(weight, {f"{name}.weight": TensorSpec((rows, inputs), "matrix") for name, rows in outputs.items()})
        return Linear(weight, self.vector({f"{name}.bias": rows for name, rows in outputs.items()}) if bias else None)

    def table(self, name: str, rows: int, cols: int) -> Matrix:
        table = Matrix(rows, cols)
        self._stack(table, {f"{name}.weight": TensorSpec((rows, cols), "table")})
        return table

    def vector(self, sizes: Mapping[str, int]) -> Tensor:
        vector = Tensor((sum(sizes.values()),))
        self._stack(vector, {name: TensorSpec((size,), "vector") for name, size in sizes.items()})
        return vector

    def rms_norm(self, name: str, width: int, eps: float, offset: float = 0.0) -> RmsNorm:
        return RmsNorm(self.vector({f"{name}.weight": width}), eps, offset)

    def constant(self, key: Hashable, shape: tuple[int, ...], compute: Callable[[], Floats]) -> Tensor:
        """Values that no checkpoint holds. All who give the same key share one tensor."""
        return self.constants.setdefault(key, (Tensor(shape), compute))[0]

    def kv_cache(self, heads: Heads) -> KvCache:
        self.caches.append(KvCache(heads, self.context))
        return self.caches[-1]

    def _stack(self, handle: Matrix | Tensor, specs: Mapping[str, TensorSpec]) -> None:
        named = {self._prefix + name: spec for name, spec in specs.items()}
        self.specs.update(named)
        self.stacks[handle] = list(named)
