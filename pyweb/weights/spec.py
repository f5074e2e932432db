"""What a model asks of a checkpoint."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TensorSpec:
    shape: tuple[int, ...]
    role: Literal["matrix", "table", "vector"]
    """A `table` is the token table or output head, which 4 bits hurt most. A `vector` stays f32, as a single row."""
