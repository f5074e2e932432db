"""Writes a pack's files into a folder, holding one shard in memory at a time."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from pyweb.errors import Unsupported
from pyweb.host.native.files import sha256_hex
from pyweb.weights.formats import Planes
from pyweb.weights.manifest import MANIFEST, ROW_ALIGNMENT, SHARD_BYTES, File, Manifest, Shard, Span, StoredTensor

_ENTRY_BYTES = 100
"""An upper bound on a safetensors header's fixed part, and on each of its entries apart from the tensor's name."""


def write_file(path: Path, data: bytes | memoryview) -> None:
    """Writes and syncs a file, so that a power cut cannot leave a finished pack with empty files."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class PackWriter:
    def __init__(self, folder: Path, shard_bytes: int = SHARD_BYTES, base: Manifest | None = None) -> None:
        """To add to a pack that is already in `folder`, pass its manifest as `base`."""
        self._folder = folder
        self._shard_bytes = shard_bytes
        self._files: dict[str, File] = {**base.files} if base else {}
        self._tensors: dict[str, StoredTensor] = {**base.tensors} if base else {}
        self._shards: list[Shard] = [*base.shards] if base else []
        self._start_shard()

    def add_file(self, name: str, data: bytes) -> None:
        write_file(self._folder / name, data)
        self._files[name] = File(len(data), sha256_hex(data))

    def add_tensor(self, name: str, tensor: StoredTensor, encode_rows: Callable[[int, int], Planes]) -> None:
        """Calls `encode_rows(start, stop)` for as many rows at a time as the current shard has room for."""
        if self._spans and self._tensors[self._spans[-1].tensor].on_demand != tensor.on_demand:
            self._end_shard()
        self._tensors[name] = tensor
        widths = tensor.format.row_bytes(tensor.cols)
        row_bytes, header_bytes = sum(widths.values()), len(widths) * (len(json.dumps(name)) + _ENTRY_BYTES)
        first = 0
        while left := tensor.rows - first:
            fitting = (self._room - header_bytes) // row_bytes
            rows = left if left <= fitting else fitting - fitting % ROW_ALIGNMENT
            if rows > 0:
                span = Span(name, first, rows)
                self._spans.append(span)
                self._planes |= {span.key(plane): data for plane, data in encode_rows(first, first + rows).items()}
                self._room -= header_bytes + rows * row_bytes
                first += rows
            elif not self._spans:
                raise Unsupported(f"{name} is too wide for {ROW_ALIGNMENT} rows to fit in a shard; use a smaller quant")
            if first < tensor.rows:
                self._end_shard()

    def finish(self, name: str, quant: str) -> None:
        if self._spans:
            self._end_shard()
        write_file(self._folder / MANIFEST, Manifest(name, quant, self._files, self._tensors, self._shards).encode())

    def _start_shard(self) -> None:
        self._spans: list[Span] = []
        self._planes: dict[str, NDArray[np.uint8]] = {}
        self._room = self._shard_bytes - _ENTRY_BYTES

    def _end_shard(self) -> None:
        data = safetensors.numpy.save(self._planes)
        file = File(len(data), sha256_hex(data))
        name = f"{file.sha256}.safetensors"
        write_file(self._folder / name, data)
        self._files[name] = file
        self._shards.append(Shard(name, self._spans))
        self._start_shard()
