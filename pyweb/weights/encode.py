"""Carries out a plan with NumPy, on all cores, and writes the pack into a folder. Native only."""

import os
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from pyweb.results import Progress
from pyweb.weights.atomic import keep_only
from pyweb.weights.formats import Floats, Planes
from pyweb.weights.gguf.blocks import repack
from pyweb.weights.manifest import StoredTensor
from pyweb.weights.plan import FileTensor, Plan, Readable
from pyweb.weights.quantize import check_weights, encode
from pyweb.weights.writer import PackWriter

BLOCK_WEIGHTS = 1 << 18
"""How many weights are quantized at a time: few enough to stay in a core's cache."""
_REPACKED_BLOCKS = 8
"""Repacking never expands weights to f32, so this many times more of them fit."""
MAX_THREADS = 8


def write_plan(plan: Plan, folder: Path, progress: Progress) -> None:
    keep_only(folder, ())
    writer, tensors, unwritten = PackWriter(folder), plan.tensors, dict(plan.sources)
    for name, data in plan.files.items():
        writer.add_file(name, data)

    def read(name: str, row: int | None = None) -> Floats:
        rows = plan.sources[name].read(*((0, tensors[name].rows) if row is None else (row, row + 1)))
        with plan.naming_in_errors(name):
            check_weights(tensors[name].format, rows)
        return rows

    def keep(name: str, planes: Planes) -> None:
        writer.add_tensor(name, tensors[name], lambda i, j: {plane: data[i:j] for plane, data in planes.items()})
        del unwritten[name]

    if plan.calibrator:
        plan.calibrator.run(read, keep, progress)
    done, total = 0, sum(source.size for source in unwritten.values())

    def advance(count: int) -> None:
        nonlocal done
        done += count
        progress("convert", done, total)

    advance(0)
    with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
        for name, source in unwritten.items():
            with plan.naming_in_errors(name):
                writer.add_tensor(name, tensors[name], partial(_encode_rows, pool, source, tensors[name], advance))
    writer.finish(plan.name, plan.quant)


def _encode_rows(
    pool: Executor, source: Readable, tensor: StoredTensor, advance: Callable[[int], None], start: int, stop: int
) -> Planes:
    format, planes = tensor.format, tensor.format.empty(stop - start, tensor.cols)
    verbatim = source if isinstance(source, FileTensor) and source.verbatim else None
    block_rows = max(BLOCK_WEIGHTS * (_REPACKED_BLOCKS if verbatim else 1) // tensor.cols, 1)

    def encode_block(first: int) -> int:
        last = min(first + block_rows, stop)
        if verbatim:
            block = repack(format.name, verbatim.read_stored(first, last))
        else:
            block = encode(format, source.read(first, last))
        for name, plane in block.items():
            planes[name][first - start : last - start] = plane
        return last - first

    for rows in pool.map(encode_block, range(start, stop, block_rows)):
        advance(rows * source.size // tensor.rows)
    return planes
