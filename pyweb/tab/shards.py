"""Cuts a plan into shards in the order of the model's files, so that each shard needs few ranges of them."""

import heapq
import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pyweb.errors import Unsupported
from pyweb.nn.graph import round_up
from pyweb.weights.manifest import ROW_ALIGNMENT, SHARD_BYTES, Span, StoredTensor
from pyweb.weights.plan import FileTensor, Indices

BATCH_BYTES = 32 << 20
"""How much of the files makes a shard. The GPU holds a few such batches at a time, and never more of the original."""
_PIECES_PER_BATCH = 4
"""Tensors whose rows alternate in a file, as experts' do, take turns in pieces that are this much smaller."""
_SPAN_OVERHEAD = 1 << 10
"""More than a span adds to its shard's header."""
_GAP_BYTES = 4096
"""Ranges that are no further apart than this are fetched as one."""


class Range(NamedTuple):
    file: str
    start: int
    stop: int
    place: int
    """Where it lies in the batch, which is all of a shard's ranges one after another."""


def cut(tensors: Mapping[str, StoredTensor], sources: Mapping[str, FileTensor]) -> list[list[Span]]:
    """As in any pack, the tensors that are loaded on demand have shards of their own."""
    kinds = ({name: each for name, each in tensors.items() if each.on_demand is kind} for kind in (False, True))
    return [shard for own in kinds for shard in _cut(own, sources)]


def _cut(tensors: Mapping[str, StoredTensor], sources: Mapping[str, FileTensor]) -> list[list[Span]]:
    def pieces(name: str) -> Iterator[tuple[tuple[str, int], int, Span]]:
        tensor, source = tensors[name], sources[name]
        row_bytes = max(source.row_bytes, sum(tensor.format.row_bytes(tensor.cols).values()))
        step = max(BATCH_BYTES // _PIECES_PER_BATCH // row_bytes // ROW_ALIGNMENT, 1) * ROW_ALIGNMENT
        if min(step, tensor.rows) * row_bytes + _SPAN_OVERHEAD > SHARD_BYTES:
            raise Unsupported(f"{name} is too wide for {ROW_ALIGNMENT} rows to fit in a shard; use another model")
        for first in range(0, tensor.rows, step):
            (file, starts), rows = next(source.locate(first, first + 1)), min(step, tensor.rows - first)
            yield (file, int(starts[0])), rows * row_bytes + _SPAN_OVERHEAD, Span(name, first, rows)

    shards: list[dict[str, Span]] = []
    room = 0
    for _, size, span in heapq.merge(*map(pieces, tensors), key=lambda piece: piece[0]):
        if size > room:
            shards.append({})
            room = BATCH_BYTES
        room -= size
        earlier = shards[-1].get(span.tensor)
        shards[-1][span.tensor] = Span(span.tensor, earlier.first_row, earlier.rows + span.rows) if earlier else span
    return [list(shard.values()) for shard in shards]


def ranges_of(spans: Sequence[Span], sources: Mapping[str, FileTensor]) -> tuple[list[Range], list[Indices]]:
    """The ranges that hold a shard's rows, and for each span, the first byte of each of its rows in the batch."""
    located = [list(sources[span.tensor].locate(span.first_row, span.first_row + span.rows)) for span in spans]
    runs = []
    for span, parts in zip(spans, located, strict=True):
        for file, starts in parts:
            ordered, width = np.sort(starts), sources[span.tensor].row_bytes
            gaps = np.flatnonzero(np.diff(ordered) > width + _GAP_BYTES) + 1
            runs += [(file, int(run[0]), int(run[-1]) + width) for run in np.split(ordered, gaps)]
    ranges: list[Range] = []
    for file, start, stop in sorted(runs):
        last = ranges[-1] if ranges else Range("", 0, 0, 0)
        # The kernels read two bytes at a time, so a row must lie at an even distance from its range's start.
        if file == last.file and start <= last.stop + _GAP_BYTES and (start - last.start) % 2 == 0:
            ranges[-1] = last._replace(stop=max(stop, last.stop))
        else:
            ranges.append(Range(file, start, stop, last.place + round_up(last.stop - last.start, 4)))

    def placed(file: str, starts: Indices) -> Indices:
        own = [each for each in ranges if each.file == file]
        beginnings, places = np.array([(each.start, each.place) for each in own], np.int64).T
        index = np.searchsorted(beginnings, starts, "right") - 1
        found: Indices = starts - beginnings[index] + places[index]
        return found

    return ranges, [np.concatenate([placed(*part) for part in parts]) for parts in located]


def range_at(ranges: Sequence[Range], place: int) -> int:
    """The index of the range that has this byte of the batch."""
    return bisect_right(ranges, place, key=lambda each: each.place) - 1


def header(spans: Sequence[Span], tensors: Mapping[str, StoredTensor]) -> bytes:
    """The safetensors header of a shard that has these spans' planes, in order."""
    entries, position = {}, 0
    for span in spans:
        tensor = tensors[span.tensor]
        for plane, width in tensor.format.row_bytes(tensor.cols).items():
            offsets = [position, position := position + span.rows * width]
            entries[span.key(plane)] = {"dtype": "U8", "shape": [span.rows, width], "data_offsets": offsets}
    text = json.dumps(entries).encode()
    text = text.ljust(round_up(len(text), 8))
    return len(text).to_bytes(8, "little") + text
