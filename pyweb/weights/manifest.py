"""A pack's table of contents. docs/packs.md specifies it, and every version that was ever written stays readable."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pyweb.errors import LoadError, Unsupported
from pyweb.weights.formats import FORMATS, Format
from pyweb.weights.parsing import damaged, is_count, is_inner_path, is_shape, json_object

MANIFEST = "manifest.json"
_MARK = "pyweb-pack"
VERSION = 1
SHARD_BYTES = 64 << 20
ROW_ALIGNMENT = 64
"""Slices begin at multiples of this many rows, so that each plane's upload is aligned whatever its width."""


@dataclass(frozen=True)
class File:
    size: int
    sha256: str


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    format: Format
    on_demand: bool = False
    """Such tensors have shards of their own, which loading a model does not read."""

    @property
    def rows(self) -> int:
        """A vector is one row."""
        return self.shape[0] if len(self.shape) > 1 else 1

    @property
    def cols(self) -> int:
        return math.prod(self.shape) // self.rows


@dataclass(frozen=True)
class Span:
    """The rows of one tensor that a shard holds."""

    tensor: str
    first_row: int
    rows: int

    def key(self, plane: str) -> str:
        """The name of one plane of these rows in the shard's safetensors header."""
        return f"{self.tensor}/{plane}"


@dataclass(frozen=True)
class Shard:
    file: str
    slices: Sequence[Span]


@dataclass(frozen=True)
class Manifest:
    name: str
    quant: str
    files: Mapping[str, File]
    """Every file but the manifest itself, the shards too."""
    tensors: Mapping[str, StoredTensor]
    shards: Sequence[Shard]

    @property
    def parameters(self) -> int:
        """The weights that loading the model reads."""
        return sum(math.prod(tensor.shape) for tensor in self.tensors.values() if not tensor.on_demand)

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files.values())

    def is_on_demand(self, shard: Shard) -> bool:
        return all(self.tensors[span.tensor].on_demand for span in shard.slices)

    def encode(self) -> bytes:
        def described(tensor: StoredTensor) -> dict[str, object]:
            return {"shape": tensor.shape, "format": tensor.format.name} | (
                {"on_demand": True} if tensor.on_demand else {}
            )

        fields = {
            "format": _MARK,
            "version": VERSION,
            "name": self.name,
            "quant": self.quant,
            "files": {name: asdict(file) for name, file in self.files.items()},
            "tensors": {name: described(each) for name, each in self.tensors.items()},
            "shards": [asdict(shard) for shard in self.shards],
        }
        return json.dumps(fields, indent=1).encode() + b"\n"


def is_manifest(data: bytes) -> bool:
    """Whether a manifest.json is marked as a pack's, since other tools write files of the same name."""
    try:
        return json_object(data, MANIFEST).get("format") == _MARK
    except LoadError:
        return False


def parse_manifest(data: bytes, where: str) -> Manifest:
    fields = json_object(data, where)
    if fields.get("format") != _MARK:
        raise LoadError(f"{where} is not the manifest of a pyweb pack; make one with `pyweb convert`")
    version = fields.get("version")
    if not is_count(version) or not version:
        raise damaged(where, "it has no valid version")
    if version > VERSION:
        raise Unsupported(f"{where} has pack version {version}, and this pyweb reads up to {VERSION}; upgrade pyweb")
    match fields:
        case {
            "name": str(name),
            "quant": str(quant),
            "files": dict(files),
            "tensors": dict(tensors),
            "shards": [*shards],
        }:
            manifest = Manifest(
                name,
                quant,
                {name: _file(name, file, where) for name, file in files.items()},
                {name: _tensor(name, tensor, where) for name, tensor in tensors.items()},
                [_shard(shard, where) for shard in shards],
            )
            _check_contents(manifest, where)
            return manifest
    raise damaged(where, "it lacks a valid name, quant, files, tensors or shards")


def _file(name: str, fields: Any, where: str) -> File:
    if not is_inner_path(name) or name.lower() == MANIFEST:
        raise damaged(where, f"{name!r} is not a name that a pack's file may have")
    match fields:
        case {"size": size, "sha256": str(sha256)} if is_count(size) and re.fullmatch("[0-9a-f]{64}", sha256):
            return File(size, sha256)
    raise damaged(where, f"{name} lacks a valid size or hash")


def _tensor(name: str, fields: Any, where: str) -> StoredTensor:
    match fields:
        case {"shape": shape, "format": str(format)} if is_shape(shape) and shape and all(shape):
            if format not in FORMATS:
                cause = f"{where} stores {name!r} as {format!r}, and this pyweb reads {', '.join(FORMATS)}"
                raise Unsupported(f"{cause}; upgrade pyweb")
            tensor = StoredTensor(tuple(shape), FORMATS[format], fields.get("on_demand") is True)
            if tensor.cols % tensor.format.block == 0:
                return tensor
    raise damaged(where, f"tensor {name!r} lacks a valid shape or format")


def _shard(fields: Any, where: str) -> Shard:
    match fields:
        case {"file": str(file), "slices": [*slices]}:
            return Shard(file, [_span(span, where) for span in slices])
    raise damaged(where, "a shard lacks a valid file or slices")


def _span(fields: Any, where: str) -> Span:
    match fields:
        case {"tensor": str(tensor), "first_row": first, "rows": rows} if is_count(first) and is_count(rows) and rows:
            return Span(tensor, first, rows)
    raise damaged(where, "a slice lacks a valid tensor, first_row or rows")


def _check_contents(manifest: Manifest, where: str) -> None:
    """Checks that each row is in exactly one shard that has room for it, since readers allocate by the shapes."""
    if "config.json" not in manifest.files:
        raise damaged(where, "it lists no config.json")
    next_row = dict.fromkeys(manifest.tensors, 0)
    for shard in manifest.shards:
        file = manifest.files.get(shard.file)
        if file is None or shard.file != f"{file.sha256}.safetensors" or file.size > SHARD_BYTES:
            raise damaged(where, f"shard {shard.file!r} is not listed, not named by its hash, or too large")
        if len({span.tensor for span in shard.slices}) != len(shard.slices):
            raise damaged(where, f"shard {shard.file} holds two slices of one tensor")
        needed = 0
        for span in shard.slices:
            if span.first_row != next_row.get(span.tensor) or span.first_row % ROW_ALIGNMENT:
                raise damaged(where, f"a slice of {span.tensor!r} is out of place at row {span.first_row}")
            next_row[span.tensor] += span.rows
            tensor = manifest.tensors[span.tensor]
            needed += span.rows * sum(tensor.format.row_bytes(tensor.cols).values())
        if needed > file.size:
            raise damaged(where, f"shard {shard.file} is too small for its slices")
    for name, tensor in manifest.tensors.items():
        if next_row[name] != tensor.rows:
            raise damaged(where, f"its shards hold {next_row[name]} rows of {name!r}, which has {tensor.rows}")
