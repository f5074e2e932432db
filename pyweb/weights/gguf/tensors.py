"""Reads a GGUF file's tensors, and undoes what llama.cpp's converter did to the checkpoint's."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import LoadError
from pyweb.weights.formats import FORMATS, Floats, Planes
from pyweb.weights.gguf.blocks import Bytes, repack
from pyweb.weights.gguf.header import TensorInfo
from pyweb.weights.parsing import damaged

BLOCK_BYTES = 1 << 20
"""Repacked at a time: few enough to stay in a core's cache."""


@dataclass(frozen=True)
class GgufTensor:
    path: Path
    entry: TensorInfo
    interleaved: int | None = None
    """The width of a head, if its rows are in the order of llama.cpp, which rotates neighbours and not halves."""

    def planes(self, start: int, stop: int) -> Planes:
        """These rows of a matrix."""
        format, (rows, cols) = FORMATS[self.entry.kind.format], self.entry.shape
        planes = {name: np.empty((stop - start, width), np.uint8) for name, width in format.row_bytes(cols).items()}
        row_bytes = self.entry.size // rows
        step = max(BLOCK_BYTES // row_bytes, 1)
        for first in range(start, stop, step):
            stored = self._stored_rows(first, min(first + step, stop))
            low, high = int(stored.min()), int(stored.max()) + 1
            blocks = self._read(low * row_bytes, high * row_bytes).reshape(-1, row_bytes)[stored - low]
            for name, plane in repack(format.name, blocks).items():
                planes[name][first - start :][: len(plane)] = plane
        return planes

    def vector(self) -> Floats:
        format = FORMATS[self.entry.kind.format]
        values = format.decode(repack(format.name, self._read(0, self.entry.size)[None]))
        return values.ravel()[self._stored_rows(0, values.size)]

    def _stored_rows(self, start: int, stop: int) -> NDArray[np.int64]:
        rows = np.arange(start, stop, dtype=np.int64)
        if self.interleaved is None:
            return rows
        channels = rows % self.interleaved
        halves, pairs = np.divmod(channels, self.interleaved // 2)
        stored: NDArray[np.int64] = rows - channels + 2 * pairs + halves
        return stored

    def _read(self, start: int, stop: int) -> Bytes:
        """Read and not mapped, or the whole file would count as our memory."""
        try:
            data = np.fromfile(self.path, np.uint8, stop - start, offset=self.entry.start + start)
        except OSError as error:
            raise LoadError(f"Cannot read {self.path}: {error.strerror}.") from error
        if len(data) != stop - start:
            raise damaged(str(self.path), "it shrank while it was read")
        return data
