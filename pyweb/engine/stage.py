"""Runs an image or audio encoder: rows of numbers go in, and rows that stay on the device come out."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyweb.engine.programs import PRODUCTS_PER_SUBMIT, Recorded, plain_step
from pyweb.nn import ops
from pyweb.nn.encoder import RowEncoder
from pyweb.nn.graph import Graph, Tensor, Workspace, ceil_div, power_of_two, round_up
from pyweb.nn.step import MAX_ROWS, PAGE, ROW, Rows, step_bytes
from pyweb.weights.formats import Floats

_ROW_UNIT = 256
"""Programs are recorded for multiples of this many rows. That also avoids the causal-only kernel for a few rows."""


@dataclass
class _Chunk:
    """The buffers of up to `MAX_ROWS` rows of a run."""

    steps: defaultdict[int, Tensor]
    """A step for each total stride by which the encoder has reduced its rows."""
    inputs: dict[int, Tensor]


class Stage:
    """The rows come in segments, such as an image's tiles. Each row attends to its whole segment, and to no other."""

    def __init__(self, workspace: Workspace, encoder: RowEncoder, parameters: int = 0) -> None:
        """`parameters` is about how many weights the encoder has, by which a run is cut into short submits."""
        self._workspace, self._encoder, self._parameters = workspace, encoder, parameters
        self._chunks: list[_Chunk] = []
        self._recorded: dict[Hashable, Recorded] = {}
        self.output = Tensor((0, encoder.width))

    async def run(self, inputs: Sequence[NDArray[Any]], lengths: Sequence[int], first: int = 0) -> None:
        """Submits the work that puts the segments' results in `output`, from row `first` on. Needs the engine's lock.

        Each of `inputs` has `sum(lengths)` rows. Each length is a multiple of the encoder's strides.
        """
        done = 0
        for run in _runs(lengths, min(MAX_ROWS, self._encoder.cache.slots)):
            first += await self._submit([each[done : done + sum(run)] for each in inputs], run, first)
            done += sum(run)

    async def read(self, rows: int) -> Floats:
        data = await self._workspace.device.read(self.output.buffer, rows * self._encoder.width * 4)
        return np.frombuffer(data, np.float32).reshape(rows, -1)

    async def _submit(self, inputs: Sequence[NDArray[Any]], lengths: Sequence[int], first: int) -> int:
        """Runs one program, and returns how many rows come out."""
        workspace, total = self._workspace, sum(lengths)
        count = ceil_div(total, MAX_ROWS)
        rows = round_up(ceil_div(total, count), _ROW_UNIT)
        recorded = self._record(inputs, rows, count, power_of_two(round_up(max(lengths), _ROW_UNIT)))
        strided = recorded.graph.strided
        assert not any(length % strided for length in lengths)
        self._encoder.cache.grow(workspace, ceil_div(total, PAGE))
        workspace.enlarge(self.output, first + total // strided)
        pieces = (await recorded).pieces
        for index, chunk in enumerate(self._chunks[:count]):
            start, stop = index * rows, (index + 1) * rows
            for tensor, values in zip(chunk.inputs.values(), inputs, strict=True):
                workspace.device.write(tensor.buffer, 0, values[start:stop].tobytes())
            for factor, step in chunk.steps.items():
                described = segment_rows([length // factor for length in lengths], first)
                workspace.device.write(step.buffer, 0, step_bytes(described[start // factor : stop // factor]))
        for piece in pieces:
            workspace.device.submit([piece])
        return total // strided

    def _record(self, inputs: Sequence[NDArray[Any]], rows: int, count: int, depth: int) -> Recorded:
        """The program for `count` chunks, which go through each layer together."""
        if (key := (rows, count, depth, self._workspace.tuning)) in self._recorded:
            return self._recorded[key]
        while len(self._chunks) < count:
            tensors = {i: Tensor((0, each.shape[1]), each.dtype) for i, each in enumerate(inputs)}
            self._chunks.append(_Chunk(defaultdict(self._new_step), tensors))
        self._encoder.cache.grow(self._workspace, 1)
        graph = Graph(self._workspace, self._chunks[0].steps[1], rows, depth)
        for chunk in self._chunks[:count]:
            graph.begin_step(chunk.steps[1], chunk.steps[1], chunked=count > 1)
            graph.rows, graph.depth, graph.strided, graph.strided_steps = rows, depth, 1, chunk.steps
            result = self._encoder.forward(*(graph.view(tensor, rows) for tensor in chunk.inputs.values()))
            ops.put_rows(result, self.output)
        submits = ceil_div(rows * count * self._parameters + 1, PRODUCTS_PER_SUBMIT)
        return self._recorded.setdefault(key, Recorded(self._workspace, graph, submits))

    def _new_step(self) -> Tensor:
        return plain_step(self._workspace, self._encoder.cache.slots)


def segment_rows(lengths: Sequence[int], first: int = 0) -> Rows:
    """The rows of segments that lie one after another. Their tokens count up from `first`."""
    rows, indices = np.zeros(sum(lengths), ROW), np.arange(sum(lengths))
    rows["start"], rows["visible"] = (np.cumsum(lengths) - lengths).repeat(lengths), np.repeat(lengths, lengths)
    rows["token"], rows["position"] = first + indices, indices - rows["start"]
    return rows


def _runs(lengths: Sequence[int], most: int) -> Iterator[list[int]]:
    """Packs whole segments into runs of at most `most` rows. A longer segment is a run of its own."""
    run: list[int] = []
    for length in lengths:
        if run and sum(run) + length > most:
            yield run
            run = []
        run.append(length)
    if run:
        yield run
