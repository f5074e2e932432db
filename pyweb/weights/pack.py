"""Reads a pack, natively or in a browser. Of the shards, only the headers ever enter the Python heap."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from pyweb.errors import LoadError
from pyweb.host.protocols import Blob, Device, Folder
from pyweb.results import Progress, no_progress
from pyweb.weights.dash import ROUTERS, read_dash_config
from pyweb.weights.manifest import MANIFEST, Manifest, Shard, StoredTensor, parse_manifest
from pyweb.weights.parsing import MAX_BYTES, check_size, damaged, json_object, plain_text, read_limited
from pyweb.weights.pooling import POOLING_FILES, read_pooling
from pyweb.weights.safetensors import read_header

__all__ = ["SETTINGS", "TOKENIZER", "Pack", "Slice", "StoredTensor", "max_bytes"]

TOKENIZER = "tokenizer.json"
_MAX_TOKENIZER_BYTES = 128 << 20
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
SETTINGS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    *_PROCESSOR_FILES,
    *POOLING_FILES,
)
"""The small files that a pack takes from its checkpoint. All but the first are optional."""


def max_bytes(name: str) -> int:
    """The size limit for one of a model's text files."""
    return _MAX_TOKENIZER_BYTES if name == TOKENIZER else MAX_BYTES


def read_image_processor(settings: Mapping[str, bytes], where: str) -> dict[str, Any]:
    """The image processor's settings, if there are any. Transformers 5 saves them inside the whole processor's."""
    own, whole = (json_object(settings.get(name, b"{}"), f"{where}/{name}") for name in _PROCESSOR_FILES)
    return nested if isinstance(nested := whole.get("image_processor"), dict) else own


@dataclass(frozen=True)
class Slice:
    """Consecutive rows of one tensor."""

    name: str
    first_row: int
    rows: int
    planes: dict[str, Blob]


class Pack:
    """An opened pack: its manifest and settings, with the weights and the tokenizer fetched on demand."""

    def __init__(self, folder: Folder, manifest: Manifest, settings: Mapping[str, bytes]) -> None:
        def parsed(name: str) -> dict[str, Any]:
            return json_object(settings[name], _locate(folder, name)) if name in settings else {}

        self.folder = folder
        self.manifest = manifest
        self.name = manifest.name
        self.quant = manifest.quant
        self.tensors = manifest.tensors
        self._shards = [shard for shard in manifest.shards if not manifest.is_on_demand(shard)]
        self.config = parsed("config.json")
        self.generation_config = parsed("generation_config.json")
        self.tokenizer_config = _with_special_tokens(parsed("tokenizer_config.json"), parsed("special_tokens_map.json"))
        self.pooling = read_pooling(settings, manifest.name)
        self.transcribes = self.config.get("model_type") == "whisper"
        self.generates = not (self.pooling or self.transcribes)
        self.dash = read_dash_config(settings[ROUTERS], _locate(folder, ROUTERS)) if ROUTERS in settings else None
        self.sees = any(tensor.on_demand for tensor in self.tensors.values())
        """Whether it has a vision tower."""
        self.image_processor = read_image_processor(settings, folder.location.rstrip("/")) if self.sees else {}
        self.chat_template = _chat_template(
            settings.get("chat_template.jinja")
            or (self.sees and parsed("chat_template.json").get("chat_template"))  # This one is the processor's.
            or self.tokenizer_config.get("chat_template")
            or parsed("chat_template.json").get("chat_template"),
            folder.location,
        )

    @classmethod
    async def open(cls, folder: Folder) -> "Pack":
        """Reads the manifest and the settings, and no weights."""
        where = _locate(folder, MANIFEST)
        manifest = parse_manifest(read_limited(await folder.fetch(MANIFEST), where), where)
        names = [name for name in (*SETTINGS, ROUTERS) if name in manifest.files]
        blobs = await asyncio.gather(*(_fetch(folder, manifest, name) for name in names))
        return cls(folder, manifest, {name: blob.read() for name, blob in zip(names, blobs, strict=True)})

    @property
    def size(self) -> int:
        """The bytes that `slices` reads."""
        return sum(self.manifest.files[shard.file].size for shard in self._shards)

    def on_demand(self) -> "Pack":
        """A view of this pack whose `slices` are the tensors that loading leaves out, such as a vision tower's."""
        rest = copy.copy(self)
        rest._shards = [shard for shard in self.manifest.shards if shard not in self._shards]
        return rest

    def on(self, device: Device) -> Self:
        """Names the device that the slices are for. Only a pack that a tab is still converting needs it."""
        return self

    async def tokenizer_definition(self) -> Blob:
        return await _fetch(self.folder, self.manifest, TOKENIZER)

    async def slices(self, progress: Progress = no_progress) -> AsyncGenerator[Slice, None]:
        """Streams all the weights in slices. A shard stays in memory only while the caller holds one of its slices."""
        done = 0

        def on_bytes(arrived: int) -> None:
            progress("weights", min(done + arrived, self.size), self.size)

        on_bytes(0)
        for shard in self._shards:
            blob = await _fetch(self.folder, self.manifest, shard.file, on_bytes)
            for piece in self._cut(shard, blob):
                yield piece
            done += blob.size
            on_bytes(0)

    def _cut(self, shard: Shard, blob: Blob) -> list[Slice]:
        where = _locate(self.folder, shard.file)
        entries = read_header(blob, where)
        pieces = []
        for span in shard.slices:
            tensor = self.tensors[span.tensor]
            planes = {}
            for plane, width in tensor.format.row_bytes(tensor.cols).items():
                entry = entries.get(span.key(plane))
                if entry is None or (entry.dtype, entry.shape) != ("U8", (span.rows, width)):
                    raise damaged(where, f"it does not hold {span.key(plane)!r} as the manifest describes it")
                planes[plane] = blob.slice(entry.start, entry.stop)
            pieces.append(Slice(span.tensor, span.first_row, span.rows, planes))
        return pieces


def _locate(folder: Folder, name: str) -> str:
    return f"{folder.location.rstrip('/')}/{name}"


async def _fetch(folder: Folder, manifest: Manifest, name: str, on_bytes: Callable[[int], None] | None = None) -> Blob:
    file = manifest.files.get(name)
    if file is None:
        raise LoadError(f"the pack at {folder.location} has no {name}; convert the model again")
    if not name.endswith(".safetensors"):
        check_size(file.size, _locate(folder, name), max_bytes(name))
    blob = await folder.fetch(name, sha256=file.sha256, on_bytes=on_bytes)
    if blob.size != file.size:
        raise damaged(_locate(folder, name), f"it has {blob.size:,} bytes, not {file.size:,}")
    return blob


def _with_special_tokens(config: dict[str, Any], special: dict[str, Any]) -> dict[str, Any]:
    # As in Transformers, special_tokens_map.json overrules only an old config that lists no added tokens.
    return special | config if "added_tokens_decoder" in config else config | special


def _chat_template(stored: object, where: str) -> str | None:
    match stored:
        case None | str():
            return stored
        case bytes():
            return plain_text(stored, f"the chat template of {where}")
        case list():
            for named in stored:
                match named:
                    case {"name": "default", "template": str(template)}:
                        return template
            return None
    raise damaged(where, "its chat template is not text")
