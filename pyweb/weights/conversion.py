"""Turns a checkpoint into a pack."""

import math
import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from pyweb.errors import BadArgument, LoadError, Unsupported
from pyweb.results import Progress
from pyweb.weights.checkpoint import CheckpointTensor, open_tensors, weight_files
from pyweb.weights.formats import F16, F32, FORMATS, GROUP, Q4TP, Q8, Format, Planes
from pyweb.weights.manifest import StoredTensor
from pyweb.weights.pack import SETTINGS, TOKENIZER
from pyweb.weights.parsing import json_object
from pyweb.weights.quantize import encode
from pyweb.weights.repository import Repository
from pyweb.weights.spec import TensorSpec
from pyweb.weights.staging import keep_only
from pyweb.weights.writer import PackWriter

CONVERTER_VERSION = 1
"""Part of the cache's key. Raise it when the same checkpoint would give a different pack."""
BLOCK_WEIGHTS = 1 << 18
"""Encoded at a time: few enough to stay in a core's cache."""
MOST_THREADS = 8

WantedTensors = Callable[[dict[str, Any]], Mapping[str, TensorSpec]]


def automatic_quant(parameters: int) -> str:
    return Q8.name if parameters < 1_000_000_000 else Q4TP.name


def choose_format(spec: TensorSpec, quant: str) -> Format:
    if spec.role == "vector":
        return F32
    if spec.shape[-1] % GROUP:
        return F16
    return Q8 if spec.role == "table" and quant == Q4TP.name else FORMATS[quant]


class Conversion:
    """A checkpoint that has been found convertible, as far as can be told without its weights."""

    def __init__(self, repository: Repository, quant: str, wanted_tensors: WantedTensors) -> None:
        self._repository = repository
        if "config.json" not in repository.files:
            raise LoadError(
                f"{repository.name} has no config.json or pack manifest, so it is neither checkpoint nor pack."
            )
        data = (repository.fetch(["config.json"]) / "config.json").read_bytes()
        config = json_object(data, f"{repository.name}/config.json")
        self._specs = wanted_tensors(config)
        self._weight_files = weight_files(repository, self._specs)
        if TOKENIZER not in repository.files:
            raise Unsupported(f"{repository.name} has no {TOKENIZER}. Transformers' `save_pretrained` writes one.")
        parameters = sum(math.prod(spec.shape) for spec in self._specs.values())
        self.quant = automatic_quant(parameters) if quant == "auto" else quant
        self.revision = repository.revision
        self.maker = f"v{CONVERTER_VERSION}"

    def write(self, folder: Path, progress: Progress) -> None:
        keep_only(folder, ())
        writer = PackWriter(folder)
        names = [name for name in (*SETTINGS, TOKENIZER) if name in self._repository.files]
        originals = self._repository.fetch(names)
        for name in names:
            data = (originals / name).read_bytes()
            if name.endswith(".json"):
                json_object(data, f"{self._repository.name}/{name}")
            writer.add_file(name, data)

        shapes = {name: spec.shape for name, spec in self._specs.items()}
        sources = open_tensors(self._repository, self._weight_files, shapes, progress)
        done, total = 0, sum(source.size for source in sources.values())

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress("convert", done, total)

        advance(0)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as pool:
            for name, spec in self._specs.items():
                tensor = StoredTensor(spec.shape, choose_format(spec, self.quant))
                try:
                    writer.add_tensor(name, tensor, partial(_encode_rows, pool, sources[name], tensor, advance))
                except BadArgument as error:
                    problem = f"Cannot convert {name} of {self._repository.name}: {error}"
                    raise LoadError(f"{problem}. Check the checkpoint.") from error
        writer.finish(self._repository.name, self.quant)


def _encode_rows(
    pool: Executor,
    source: CheckpointTensor,
    tensor: StoredTensor,
    advance: Callable[[int], None],
    start: int,
    stop: int,
) -> Planes:
    cols = tensor.cols
    planes = {name: np.empty((stop - start, width), np.uint8) for name, width in tensor.format.row_bytes(cols).items()}
    block_rows = max(BLOCK_WEIGHTS // cols, 1)

    def encode_block(first: int) -> int:
        rows = min(block_rows, stop - first)
        for name, plane in encode(tensor.format, source.read(first * cols, rows * cols).reshape(rows, cols)).items():
            planes[name][first - start :][:rows] = plane
        return rows

    for rows in pool.map(encode_block, range(start, stop, block_rows)):
        advance(rows * source.size // tensor.rows)
    return planes
