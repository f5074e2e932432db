"""Makes a pack by converting a checkpoint or by copying another pack, and verifies packs on disk."""

import json
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol, Self

from pyweb.errors import BadArgument, LoadError, Unsupported
from pyweb.host.native.files import map_file, sha256_hex
from pyweb.host.protocols import MemoryBlob
from pyweb.results import Progress
from pyweb.weights.atomic import keep_only
from pyweb.weights.checkpoint import (
    HEAD,
    TABLE,
    MissingTensor,
    Readable,
    check_tensors,
    open_tensors,
    stores_own_head,
    weight_files,
)
from pyweb.weights.formats import F16, F32, FORMATS, GROUP, Q4TP, Q8, Floats, Format, Planes, TensorSpec
from pyweb.weights.lora import Adapter
from pyweb.weights.manifest import MANIFEST, File, Manifest, StoredTensor, parse_manifest
from pyweb.weights.pack import SETTINGS, TOKENIZER
from pyweb.weights.parsing import damaged, json_object, read_limited
from pyweb.weights.pooling import POOLING_FILES, Pooling, architecture, read_pooling
from pyweb.weights.quantize import check_weights, encode
from pyweb.weights.repository import DENSE_WEIGHTS, Repository, read_text
from pyweb.weights.tokenizer_files import ADDED_TOKENS, reconciled_tokenizer
from pyweb.weights.writer import PackWriter, write_file

CONVERTER_VERSION = 2
"""Part of the cache's key. Raise it when the same checkpoint would give a different pack."""
BLOCK_WEIGHTS = 1 << 18
"""How many weights are quantized at a time: few enough to stay in a core's cache."""
MAX_THREADS = 8
_OTHER_TASK = re.compile("For(SequenceClassification|TokenClassification|QuestionAnswering)$")
_WITH_TOKENIZER_CONFIG = ("special_tokens_map.json", ADDED_TOKENS, "chat_template.jinja", "chat_template.json")
"""The files that would overrule a `tokenizer_config.json` that they were not saved with."""


class WantedTensors(Protocol):
    def __call__(self, settings: Mapping[str, Any], pooling: Pooling | None = None) -> Mapping[str, TensorSpec]:
        """The tensors that a model with this config needs. An unsupported family raises."""


class ReadRows(Protocol):
    def __call__(self, name: str, row: int | None = None) -> Floats:
        """A checkpoint's tensor as `[rows, cols]`, or only one row of it."""


class Calibrator(Protocol):
    def run(self, read: ReadRows, keep: Callable[[str, Planes], None], progress: Progress) -> None:
        """Calls `keep` with the q4tp planes of each matrix that it quantizes. The others are converted as usual."""


Calibrate = Callable[[dict[str, Any], bytes], Calibrator]
"""Makes a calibrator from the config and tokenizer.json, or raises if the model cannot be calibrated."""
_Fetch = Callable[[str, str | None, Callable[[int], object]], MemoryBlob]
"""Takes a file's name, its hash and a callback for the count of bytes received, and returns the file."""


def automatic_quant(parameters: int) -> str:
    return Q8.name if parameters < 1_000_000_000 else Q4TP.name


def choose_format(spec: TensorSpec, quant: str) -> Format:
    if spec.role == "vector":
        return F32
    if math.prod(spec.shape[1:]) % GROUP:
        return F16
    return Q8 if spec.role == "table" and quant == Q4TP.name else FORMATS[quant]


class Conversion:
    """Converts a checkpoint. The constructor refuses what it can before any weights are downloaded."""

    def __init__(
        self, repository: Repository, quant: str, wanted_tensors: WantedTensors, adapter: Repository | None = None
    ) -> None:
        self._repository, self._name = repository, (adapter or repository).name
        self._calibrator: Calibrator | None = None
        if "config.json" not in repository.files:
            raise LoadError(f"{repository.name} has no config.json or pack manifest; name a checkpoint or a pack")
        self._adapter = Adapter(adapter) if adapter else None
        self._files = _read_settings(repository, adapter)
        self._config = json_object(self._files["config.json"], f"{repository.name}/config.json")
        pooling = read_pooling(self._files, self._name)
        self._wanted = partial(wanted_tensors, pooling=pooling)
        specs = self._wanted(self._config)
        if not pooling and _OTHER_TASK.search(task := architecture(self._config)):
            raise Unsupported(f"{repository.name} is a {task!r:.80}, whose head pyweb does not run; use another model")
        for home, shapes in self._shapes_by_home().items():
            weight_files(home, shapes)
        if TOKENIZER not in self._files:
            raise Unsupported(f"{repository.name} has no {TOKENIZER}; write one with Transformers' `save_pretrained`")
        parameters = sum(math.prod(spec.shape) for spec in specs.values())
        self.quant = automatic_quant(parameters) if quant == "auto" else quant
        self.revision = repository.revision
        self.converter = f"v{CONVERTER_VERSION}"
        if self._adapter:
            self._adapter.check(_shapes_of(specs), _shapes_of(self._wanted(self._adapted())))
            self.revision += self._adapter.repository.revision
        if tokenizer := reconciled_tokenizer(self._files, self._config.get("model_type"), self._name):
            self._files[TOKENIZER] = tokenizer
            self.revision += sha256_hex(tokenizer)

    def calibrated(self, calibrate: Calibrate) -> Self:
        self.quant = Q4TP.name
        self._calibrator = calibrate(self._adapted(), self._files[TOKENIZER])
        return self

    def write(self, folder: Path, progress: Progress) -> None:
        self._check()
        keep_only(folder, ())
        writer, published = PackWriter(folder), self._config
        self._untie(progress)
        sources: dict[str, Readable] = {}
        for home, shapes in self._shapes_by_home().items():
            sources |= open_tensors(home, shapes, progress)
        specs = self._wanted(config := self._adapted())
        if self._adapter:
            sources = self._adapter.merge(sources, _shapes_of(specs), progress)
        files = self._files | ({} if config == published else {"config.json": json.dumps(config, indent=2).encode()})
        for name in *SETTINGS, TOKENIZER:
            if name in files:
                writer.add_file(name, files[name])
        tensors = {name: StoredTensor(spec.shape, choose_format(spec, self.quant)) for name, spec in specs.items()}

        def read(name: str, row: int | None = None) -> Floats:
            cols, count = tensors[name].cols, tensors[name].rows if row is None else 1
            rows = sources[name].read((row or 0) * cols, count * cols).reshape(count, cols)
            with self._naming_in_errors(name):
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
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS)) as pool:
            for name, source in unwritten.items():
                with self._naming_in_errors(name):
                    writer.add_tensor(name, tensors[name], partial(_encode_rows, pool, source, tensors[name], advance))
        writer.finish(self._name, self.quant)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        """The tensors to read from the checkpoint."""
        return _shapes_of(self._wanted(self._config))

    def _shapes_by_home(self) -> dict[Repository, dict[str, tuple[int, ...]]]:
        """Where each tensor is read from. Dense modules that were saved with an adapter replace the base's."""
        adapter = self._adapter.repository if self._adapter else self._repository
        homes: dict[Repository, dict[str, tuple[int, ...]]] = defaultdict(dict)
        for name, shape in self._shapes().items():
            is_replaced = DENSE_WEIGHTS.get(name.partition("/")[0]) in adapter.files
            homes[adapter if is_replaced else self._repository][name] = shape
        return homes

    def _adapted(self) -> dict[str, Any]:
        return self._adapter.adapt(self._config) if self._adapter else self._config

    def _check(self) -> None:
        """The checks that are too slow to repeat for a cached pack. None needs more than the weights' headers."""
        from pyweb.host.native.tokenizer import NativeTokenizer

        for name, data in self._files.items():
            if name.endswith(".json") and name not in (*POOLING_FILES, TOKENIZER):
                json_object(data, f"{self._name}/{name}")
        NativeTokenizer(MemoryBlob(memoryview(self._files[TOKENIZER])))
        try:
            for home, shapes in self._shapes_by_home().items():
                check_tensors(home, shapes)
        except MissingTensor as error:
            if "text_config" not in self._config or error.tensor != next(iter(self._shapes())):
                raise
            cause = f"{self._repository.name} is a multimodal model of the type {self._config.get('model_type')!r:.60}"
            raise Unsupported(f"{cause}, whose language model pyweb cannot find; use a text model") from None

    def _untie(self, progress: Progress) -> None:
        """As in Transformers, a stored head that differs from the token table overrules a config that ties them."""
        untied = self._config | {"tie_word_embeddings": False}
        specs = self._wanted(untied)
        is_tied = HEAD in specs and HEAD not in self._shapes()
        if is_tied and stores_own_head(self._repository, specs[TABLE].shape, progress):
            self._config = untied

    @contextmanager
    def _naming_in_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except BadArgument as error:
            cause = f"cannot convert {name} of {self._name}: {error}"
            raise LoadError(f"{cause}; check the checkpoint") from error


def _shapes_of(specs: Mapping[str, TensorSpec]) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in specs.items()}


def _read_settings(repository: Repository, adapter: Repository | None) -> dict[str, bytes]:
    """The checkpoint's text files, as UTF-8 with no byte-order mark, since the tokenizer reads nothing else.

    Fine-tuning tools save the tokenizer and the chat template with an adapter, and those replace the base's.
    """
    names = (*SETTINGS, TOKENIZER, ADDED_TOKENS)
    homes = {name: repository for name in names if name in repository.files}
    if adapter:
        if "tokenizer_config.json" in adapter.files:
            homes = {name: home for name, home in homes.items() if name not in _WITH_TOKENIZER_CONFIG}
        homes |= {name: adapter for name in names if name in adapter.files and name != "config.json"}
    return {name: read_text(home, name).encode() for name, home in homes.items()}


def _encode_rows(
    pool: Executor,
    source: Readable,
    tensor: StoredTensor,
    advance: Callable[[int], None],
    start: int,
    stop: int,
) -> Planes:
    cols = tensor.cols
    planes = tensor.format.empty(stop - start, cols)
    block_rows = max(BLOCK_WEIGHTS // cols, 1)

    def encode_block(first: int) -> int:
        rows = min(block_rows, stop - first)
        for name, plane in encode(tensor.format, source.read(first * cols, rows * cols).reshape(rows, cols)).items():
            planes[name][first - start :][:rows] = plane
        return rows

    for rows in pool.map(encode_block, range(start, stop, block_rows)):
        advance(rows * source.size // tensor.rows)
    return planes


class PackCopy:
    """Copies a pack from a URL, the Hub or a folder. The constructor fetches and checks the manifest."""

    converter = "copy"

    def __init__(self, location: str, fetch: _Fetch, stage: str = "download") -> None:
        self._location = location.rstrip("/")
        self._fetch = fetch
        self._stage = stage
        where = f"{self._location}/{MANIFEST}"
        self._manifest_bytes = read_limited(fetch(MANIFEST, None, lambda arrived: None), where)
        self._manifest = parse_manifest(self._manifest_bytes, where)
        self.quant = self._manifest.quant
        self.revision = sha256_hex(self._manifest_bytes)
        self.earlier: Path | None = None
        """The folder of a damaged earlier copy, whose intact files need not be fetched again."""

    @classmethod
    def from_url(cls, url: str) -> Self:
        from pyweb.host.native.download import WebFolder  # Opening a cached pack should not import urllib and ssl.

        return cls(url, WebFolder(url.rstrip("/") + "/").fetch_blocking)

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        return cls(str(folder), lambda name, sha256, on_bytes: map_file(folder / name), "copy")

    @classmethod
    def from_repository(cls, repository: Repository) -> Self:
        def fetch(name: str, sha256: str | None, on_bytes: Callable[[int], object]) -> MemoryBlob:
            return map_file(repository.fetch([name], lambda stage, done, total: on_bytes(done)) / name)

        return cls(repository.name, fetch)

    def write(self, folder: Path, progress: Progress) -> None:
        """Copies the files, except those that an interrupted copy already left in `folder`."""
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
        intact = pool.map(lambda name: _matches(folder / name, manifest.files[name]), manifest.files)
        if bad := [name for name, matches in zip(manifest.files, intact, strict=True) if not matches]:
            raise damaged(str(folder / bad[0]), "it is missing or unreadable, or does not match its SHA-256 hash")


def _matches(path: Path, file: File) -> bool:
    try:
        return path.stat().st_size == file.size and sha256_hex(path) == file.sha256
    except OSError:
        return False
