"""A plan says what a pack will hold, and where a model's files have each of its tensors.

The readers of checkpoints and GGUF files make plans on both hosts. encode.py carries one out with NumPy, and
pyweb/tab/ on the GPU.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import BadArgument, LoadError
from pyweb.results import Progress
from pyweb.weights.formats import FORMATS, Floats, Planes
from pyweb.weights.gguf.blocks import BlockType, Bytes, repack, stored_bytes
from pyweb.weights.manifest import StoredTensor
from pyweb.weights.repository import Repository

Indices = NDArray[np.int64]


class Readable(Protocol):
    """A tensor of a checkpoint, perhaps with an adapter merged into it."""

    def read(self, start: int, stop: int) -> Floats:
        """Those rows, as f32."""

    @property
    def size(self) -> int:
        """Its bytes as they are stored."""


@dataclass(frozen=True)
class FileTensor:
    """A tensor as a checkpoint or a GGUF file stores it."""

    repository: Repository
    parts: Sequence[tuple[str, int]]
    """The file and the first byte of each equal run of rows. Only a checkpoint's experts have more than one."""
    kind: BlockType
    rows: int
    cols: int
    verbatim: bool = False
    """Whether the pack takes the stored values as they are, so that only their bits are rearranged."""
    order: Callable[[int, int], Indices] | None = None
    """Which of the stored rows are the tensor's rows from `start` to `stop`, if not the same ones."""
    adjust: Callable[[Floats], Floats] | None = None
    """Undoes llama.cpp's changes to the values, such as adding 1 to a norm. It takes a flat array."""

    @property
    def row_bytes(self) -> int:
        return stored_bytes(self.kind, self.cols)

    @property
    def size(self) -> int:
        return self.rows * self.row_bytes

    def locate(self, start: int, stop: int) -> Iterator[tuple[str, Indices]]:
        """For each part that has some of these rows, its file and the first byte of each."""
        each = self.rows // len(self.parts)
        for part in range(start // each, -(-stop // each)):
            (file, offset), first, last = self.parts[part], max(start - part * each, 0), min(stop - part * each, each)
            rows = self.order(first, last) if self.order else np.arange(first, last, dtype=np.int64)
            yield file, offset + rows * self.row_bytes

    def read_stored(self, start: int, stop: int) -> Bytes:
        """Those rows as `[rows, bytes per row]`."""
        runs, width = [], self.row_bytes
        for file, offsets in self.locate(start, stop):
            low, high = int(offsets.min()), int(offsets.max()) + width
            run = self.repository.read_range(file, low, high).reshape(-1, width)
            runs.append(run[(offsets - low) // width] if self.order else run)
        return runs[0] if len(runs) == 1 else np.concatenate(runs)

    def decode(self, stored: Bytes) -> Floats:
        values = FORMATS[self.kind.format].decode(repack(self.kind.format, stored))
        return self.adjust(values.ravel()).reshape(values.shape) if self.adjust else values

    def read(self, start: int, stop: int) -> Floats:
        return self.decode(self.read_stored(start, stop))


class ReadRows(Protocol):
    def __call__(self, name: str, row: int | None = None) -> Floats:
        """A checkpoint's tensor as `[rows, cols]`, or only one row of it."""


class Calibrator(Protocol):
    def run(self, read: ReadRows, keep: Callable[[str, Planes], None], progress: Progress) -> None:
        """Calls `keep` with the q4tp planes of each matrix that it quantizes. The others are converted as usual."""


class Plan(NamedTuple):
    name: str
    quant: str
    files: dict[str, bytes]
    """The settings and the tokenizer."""
    tensors: Mapping[str, StoredTensor]
    sources: Mapping[str, Readable]
    calibrator: Calibrator | None = None

    @contextmanager
    def naming_in_errors(self, tensor: str) -> Iterator[None]:
        try:
            yield
        except BadArgument as error:
            raise LoadError(f"cannot convert {tensor} of {self.name}: {error}; check the checkpoint") from error
