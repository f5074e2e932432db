"""Copies a ready pack from a URL, the Hub or another folder, and tells whether one on disk is whole.

Turns a checkpoint into a pack.
"""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from pyweb.errors import BadArgument, LoadError, Unsupported
from pyweb.host.native.files import WebFolder, map_file
from pyweb.host.protocols import MemoryBlob
from pyweb.results import Progress
from pyweb.weights.atomic import keep_only
from pyweb.weights.checkpoint import HEAD, TABLE, CheckpointTensor, open_tensors, stores_own_head, weight_files
from pyweb.weights.formats import F16, F32, FORMATS, GROUP, Q4TP, Q8, Floats, Format, Planes, TensorSpec
from pyweb.weights.manifest import MANIFEST, File, Manifest, StoredTensor, parse_manifest
from pyweb.weights.pack import SETTINGS, TOKENIZER, most_bytes
from pyweb.weights.parsing import damaged, json_object, read_limited
from pyweb.weights.pooling import POOLING_FILES, read_pooling
from pyweb.weights.quantize import check_weights, encode
from pyweb.weights.repository import Repository, read_text
from pyweb.weights.writer import PackWriter, write_file

CONVERTER_VERSION = 2
"""Part of the cache's key. Raise it when the same checkpoint would give a different pack."""
BLOCK_WEIGHTS = 1 << 18
"""Encoded at a time: few enough to stay in a core's cache."""
MOST_THREADS = 8


class WantedTensors(Protocol):
    def __call__(self, settings: Mapping[str, Any], embeds: bool = False) -> Mapping[str, TensorSpec]: ...


class ReadRows(Protocol):
    def __call__(self, name: str, row: int | None = None) -> Floats:
        """A checkpoint's tensor as `[rows, cols]`, or only one row of it."""


class Calibrator(Protocol):
    def run(self, read: ReadRows, keep: Callable[[str, Planes], None], progress: Progress) -> None:
        """Hands `keep` the q4tp planes of each matrix that it quantizes. The rest are converted as usual."""


Calibrate = Callable[[dict[str, Any], bytes], Calibrator]
"""Given the config and the tokenizer's definition, refuses what it cannot calibrate."""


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
        self._calibrator: Calibrator | None = None
        if "config.json" not in repository.files:
            raise LoadError(
                f"{repository.name} has no config.json or pack manifest, so it is neither checkpoint nor pack."
            )
        self._config = json_object(self._read("config.json"), f"{repository.name}/config.json")
        pooling = {name: self._read(name) for name in POOLING_FILES if name in repository.files}
        self._wanted = partial(wanted_tensors, embeds=read_pooling(pooling, repository.name) is not None)
        self._specs = self._wanted(self._config)
        self._weight_files = weight_files(repository, self._specs)
        if TOKENIZER not in repository.files:
            raise Unsupported(f"{repository.name} has no {TOKENIZER}. Transformers' `save_pretrained` writes one.")
        parameters = sum(math.prod(spec.shape) for spec in self._specs.values())
        self.quant = automatic_quant(parameters) if quant == "auto" else quant
        self.revision = repository.revision
        self.maker = f"v{CONVERTER_VERSION}"

    def calibrated(self, calibrate: Calibrate) -> Self:
        self.quant = Q4TP.name
        self._calibrator = calibrate(self._config, self._read(TOKENIZER))
        return self

    def write(self, folder: Path, progress: Progress) -> None:
        keep_only(folder, ())
        writer = PackWriter(folder)
        self._add_settings(writer, progress)
        shapes = {name: spec.shape for name, spec in self._specs.items()}
        sources = open_tensors(self._repository, self._weight_files, shapes, progress)
        tensors = {
            name: StoredTensor(spec.shape, choose_format(spec, self.quant)) for name, spec in self._specs.items()
        }

        def read(name: str, row: int | None = None) -> Floats:
            cols, count = tensors[name].cols, tensors[name].rows if row is None else 1
            rows = sources[name].read((row or 0) * cols, count * cols).reshape(count, cols)
            with self._blaming(name):
                check_weights(tensors[name].format, rows)
            return rows

        def keep(name: str, planes: Planes) -> None:
            writer.add_tensor(name, tensors[name], lambda i, j: {plane: data[i:j] for plane, data in planes.items()})
            del unwritten[name]

        unwritten = dict(sources)
        if self._calibrator:
            self._calibrator.run(read, keep, progress)
        done, total = 0, sum(source.size for source in unwritten.values())

        def advance(count: int) -> None:
            nonlocal done
            done += count
            progress("convert", done, total)

        advance(0)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as pool:
            for name, source in unwritten.items():
                with self._blaming(name):
                    writer.add_tensor(name, tensors[name], partial(_encode_rows, pool, source, tensors[name], advance))
        writer.finish(self._repository.name, self.quant)

    def _add_settings(self, writer: PackWriter, progress: Progress) -> None:
        files = {name: self._read(name) for name in (*SETTINGS, TOKENIZER) if name in self._repository.files}
        for name, data in files.items():
            if name.endswith(".json") and name not in POOLING_FILES:
                json_object(data, f"{self._repository.name}/{name}", most_bytes(name))
        if self._untie(progress):
            files["config.json"] = json.dumps(self._config, indent=2).encode()
        for name, data in files.items():
            writer.add_file(name, data)

    def _read(self, name: str) -> bytes:
        """As plain UTF-8, which is all that a tokenizer reads."""
        return read_text(self._repository, name).encode()

    def _untie(self, progress: Progress) -> bool:
        """As in Transformers, a stored head that differs from the token table overrules a config that ties them."""
        untied = self._config | {"tie_word_embeddings": False}
        specs = self._wanted(untied)
        if HEAD in self._specs or HEAD not in specs:
            return False
        if not stores_own_head(self._repository, specs[TABLE].shape, progress):
            return False
        self._config, self._specs, self._weight_files = untied, specs, weight_files(self._repository, specs)
        return True

    @contextmanager
    def _blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except BadArgument as error:
            problem = f"Cannot convert {name} of {self._repository.name}: {error}"
            raise LoadError(f"{problem}. Check the checkpoint.") from error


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


Fetch = Callable[[str, str | None, Callable[[int], object]], MemoryBlob]
"""Gives a file's bytes for its name and hash, and tells the callback how many have arrived."""


class Copy:
    """A pack whose manifest has been fetched and checked."""

    maker = "copy"

    def __init__(self, location: str, fetch: Fetch, stage: str = "download") -> None:
        self._location = location.rstrip("/")
        self._fetch = fetch
        self._stage = stage
        where = f"{self._location}/{MANIFEST}"
        self._manifest_bytes = read_limited(fetch(MANIFEST, None, lambda arrived: None), where)
        self._manifest = parse_manifest(self._manifest_bytes, where)
        self.quant = self._manifest.quant
        self.revision = hashlib.sha256(self._manifest_bytes).hexdigest()
        self.earlier: Path | None = None
        """A damaged copy, whose sound files need not be fetched again."""

    @classmethod
    def from_url(cls, url: str) -> "Copy":
        folder = WebFolder(url.rstrip("/") + "/")
        return cls(url, lambda name, sha256, on_bytes: folder.download(name, sha256=sha256, on_bytes=on_bytes))

    @classmethod
    def from_folder(cls, folder: Path) -> "Copy":
        return cls(str(folder), lambda name, sha256, on_bytes: map_file(folder / name), "copy")

    @classmethod
    def from_repository(cls, repository: Repository) -> "Copy":
        def fetch(name: str, sha256: str | None, on_bytes: Callable[[int], object]) -> MemoryBlob:
            return map_file(repository.fetch([name], lambda stage, done, total: on_bytes(done)) / name)

        return cls(repository.name, fetch)

    def write(self, folder: Path, progress: Progress) -> None:
        """Carries on from what an interrupted copy left in `folder`."""
        files = self._manifest.files
        keep_only(folder, files)
        done, total = 0, self._manifest.size

        def on_bytes(arrived: int) -> None:
            progress(self._stage, min(done + arrived, total), total)

        for name, file in files.items():
            if self.earlier and _matches(self.earlier / name, file):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.earlier / name, folder / name)
            elif not _matches(folder / name, file):
                write_file(folder / name, self._fetch(name, file.sha256, on_bytes).handle)
                if not _matches(folder / name, file):
                    raise damaged(f"{self._location}/{name}", "it does not match its SHA-256 hash")
            done += file.size
            on_bytes(0)
        write_file(folder / MANIFEST, self._manifest_bytes)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    return parse_manifest(read_limited(map_file(path), str(path)), str(path))


def check_files(folder: Path, manifest: Manifest) -> None:
    """Hashes every file, on all cores: a flipped bit in a weight would otherwise be a silently worse model."""
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda name: _matches(folder / name, manifest.files[name]), manifest.files)
        for name, sound in zip(manifest.files, results, strict=True):
            if not sound:
                raise damaged(str(folder / name), "it is missing or unreadable, or does not match its SHA-256 hash")


def _matches(path: Path, file: File) -> bool:
    try:
        if path.stat().st_size != file.size:
            return False
        with path.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256
    except OSError:
        return False
