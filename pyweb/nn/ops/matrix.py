"""A weight matrix in a device's buffers."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pyweb.errors import Unsupported
from pyweb.host.protocols import Blob
from pyweb.nn import wgsl
from pyweb.nn.graph import Tensor, Workspace, ceil_div, round_up
from pyweb.weights.formats import F32, GROUP, IQ4_LEVELS, Format

_ROW_ALIGNMENT = 64
_SLACK_BYTES = 128
"""A format's loader may fetch up to a group past the last row, and WGSL lets a read out of bounds end the shader."""
wgsl.share(GROUP=GROUP, IQ4_LEVELS=IQ4_LEVELS)


class Plane(NamedTuple):
    """Where one of a format's arrays, such as its scales, lies in a buffer."""

    name: str
    offset: int
    row_bytes: int


@dataclass(frozen=True)
class Source:
    """How a shader finds weights in a buffer: their format, and where each of its planes lies."""

    format: str
    planes: tuple[Plane, ...]

    def plane(self, name: str) -> Plane:
        return next(plane for plane in self.planes if plane.name == name)


@dataclass(frozen=True)
class Part:
    """Neighbouring rows of one format in one buffer, plane after plane."""

    first: int
    stop: int
    format: Format
    planes: tuple[Plane, ...]
    tensor: Tensor

    def source(self, from_row: int) -> Source:
        skipped = from_row - self.first
        planes = (plane._replace(offset=plane.offset + skipped * plane.row_bytes) for plane in self.planes)
        return Source(self.format.name, tuple(planes))


@dataclass(eq=False)
class Matrix:
    """Weights `[rows, cols]`, split into parts where the format changes or a buffer would pass the device's limit."""

    rows: int
    cols: int
    experts: int = 1
    """This many matrices lie one under another, and none is split."""
    parts: list[Part] = field(default_factory=list)

    @property
    def quantized(self) -> bool:
        return all(part.format.quantized for part in self.parts)

    @property
    def expert_rows(self) -> int:
        return self.rows // self.experts

    @property
    def expanded(self) -> Tensor:
        """The dequantized f32 weights. Only the `cpu` device holds a matrix in this form."""
        return self.parts[0].tensor

    def allocate(self, workspace: Workspace, stacked: Sequence[tuple[Format, int]]) -> None:
        """Makes room for tensors of these formats and row counts, one under another."""
        device = workspace.device.capabilities
        if device.kind == "cpu":
            self.parts.append(Part(0, self.rows, F32, (), workspace.allocate(Tensor((self.rows, self.cols)))))
            return
        runs: list[tuple[Format, int]] = []
        for format, rows in stacked:
            # Writes must begin on a word, and a plane's row may be a single byte.
            if runs and runs[-1][0] is format and runs[-1][1] % 4 == 0:
                rows += runs.pop()[1]
            runs.append((format, rows))
        first, unit = 0, math.lcm(_ROW_ALIGNMENT, self.expert_rows if self.experts > 1 else 1)
        for format, rows in runs:
            row_bytes = format.row_bytes(self.cols)
            room = device.binding_bytes - _SLACK_BYTES
            if not (fitting := room // sum(row_bytes.values()) // unit * unit):
                cause = f"{unit:,} rows of {self.cols:,} weights in {format.name} do not fit one of this GPU's buffers"
                raise Unsupported(f"{cause}; use a smaller quant")
            share = round_up(ceil_div(rows, ceil_div(rows, fitting)), unit)
            for start, stop in itertools.pairwise([*range(first, first + rows, share), first + rows]):
                offsets = [0, *itertools.accumulate(round_up((stop - start) * size, 16) for size in row_bytes.values())]
                planes = tuple(map(Plane, row_bytes, offsets, row_bytes.values()))
                tensor = workspace.allocate(Tensor((offsets[-1] + _SLACK_BYTES,), np.uint8))
                self.parts.append(Part(start, stop, format, planes, tensor))
            first += rows

    def fill(self, workspace: Workspace, first: int, rows: int, format: Format, planes: Mapping[str, Blob]) -> None:
        """Uploads `rows` rows, starting at row `first`."""
        device = workspace.device
        if device.capabilities.kind == "cpu":
            arrays = {name: np.frombuffer(blob.handle, np.uint8).reshape(rows, -1) for name, blob in planes.items()}
            self.expanded.array[first : first + rows] = format.decode(arrays)
            return
        for part in self.parts:
            start, stop = max(first, part.first), min(first + rows, part.stop)
            for name, offset, size in part.source(start).planes if start < stop else ():
                device.write(
                    part.tensor.buffer, offset, planes[name].slice((start - first) * size, (stop - first) * size)
                )

    def part_at(self, row: int) -> Part:
        return next(part for part in self.parts if part.first <= row < part.stop)
