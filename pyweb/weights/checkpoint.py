"""Reads a Hugging Face checkpoint's tensors, a few rows at a time."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import LoadError, Unsupported
from pyweb.host.native.files import map_file, unreadable
from pyweb.host.protocols import MemoryBlob
from pyweb.results import Progress
from pyweb.weights.experts import expert_matrices, expert_tensors
from pyweb.weights.formats import Floats
from pyweb.weights.parsing import MAX_BYTES, damaged, is_inner_path, json_object
from pyweb.weights.repository import DENSE_WEIGHTS, Repository, read_text
from pyweb.weights.safetensors import ITEM_BYTES, HeaderEntry, read_header

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NESTINGS = ("model.language_model.", "language_model.model.", "")
"""Prefixes that checkpoints use in place of `model.`: two for multimodal models, and none for a base model."""
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_OTHER_NAMES = {
    "LayerNorm.weight": "LayerNorm.gamma",
    "LayerNorm.bias": "LayerNorm.beta",
    "router.layer.weight": "router.weight",
    "self_attn.g_proj.weight": "self_attn.gate_proj.weight",
}
_COMPARED_AT_ONCE = 1 << 22
_USUAL_HEADER_BYTES = 1 << 16


class MissingTensor(LoadError):
    tensor: str


class Readable(Protocol):
    """A tensor of a checkpoint, perhaps with an adapter merged into it."""

    def read(self, start: int, count: int) -> Floats:
        """Reads `count` consecutive weights as f32."""

    @property
    def size(self) -> int:
        """Its bytes as they are stored."""


@dataclass(frozen=True)
class CheckpointTensor:
    path: Path
    entry: HeaderEntry

    def read(self, start: int, count: int) -> Floats:
        dtype = self.entry.dtype
        values = read_array(self.path, _STORAGE[dtype], count, self.entry.start + start * ITEM_BYTES[dtype])
        if dtype == "BF16":  # A bf16 is the upper half of an f32.
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)

    @property
    def size(self) -> int:
        return math.prod(self.entry.shape) * ITEM_BYTES[self.entry.dtype]


@dataclass(frozen=True)
class _Stack:
    """Tensors of one shape, read as if each lay after the one before."""

    parts: Sequence[CheckpointTensor]

    def read(self, start: int, count: int) -> Floats:
        each, stop = math.prod(self.parts[0].entry.shape), start + count
        cuts = [start, *range((start // each + 1) * each, stop, each), stop]
        return np.concatenate([self.parts[i // each].read(i % each, j - i) for i, j in pairwise(cuts)])

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)


def read_array(path: Path, dtype: str, count: int, offset: int) -> NDArray[Any]:
    """Reads part of a file. Mapping it instead would make the whole checkpoint count as resident memory."""
    try:
        values = np.fromfile(path, dtype, count, offset=offset)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(values) != count:
        raise damaged(str(path), "it shrank while it was read")
    return values


def has_weights(repository: Repository) -> bool:
    return _SINGLE in repository.files or _INDEX in repository.files


def weight_files(repository: Repository, tensors: Collection[str]) -> list[str]:
    """The files that hold these tensors, found without downloading any weights."""
    dense = [file for folder, file in DENSE_WEIGHTS.items() if any(name.startswith(f"{folder}/") for name in tensors)]
    if missing := [file for file in dense if file not in repository.files]:
        raise LoadError(f"{repository.name} lacks {missing[0]}; save the model again with sentence-transformers")
    network = [name for name in tensors if "/" not in name]
    return (_network_files(repository, network) if network else []) + dense


def _network_files(repository: Repository, tensors: Collection[str]) -> list[str]:
    if _SINGLE in repository.files:
        return [_SINGLE]
    if _INDEX not in repository.files:
        if any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in repository.files):
            cause = f"{repository.name} has only pickled weights, which can run code"
            raise Unsupported(f"{cause}; save the model as safetensors with Transformers' `save_pretrained`")
        raise LoadError(f"{repository.name} has no weights that pyweb reads; add {_SINGLE} or {_INDEX}")
    where = f"{repository.name}/{_INDEX}"
    homes = json_object(read_text(repository, _INDEX), where).get("weight_map")
    if not isinstance(homes, dict):
        raise damaged(where, "it has no weight_map")
    tensors = list(chain.from_iterable(_stored_names(repository, tensors, homes).values()))
    for tensor in tensors:
        if not is_inner_path(homes[tensor]):
            raise damaged(where, f"{homes[tensor]!r:.60} is not a name that a shard may have")
        if homes[tensor] not in repository.files:
            raise LoadError(f"{repository.name} lacks the shard {homes[tensor]}; download the model again")
    return sorted({homes[tensor] for tensor in tensors})


def peek_header(repository: Repository, file: str) -> dict[str, HeaderEntry]:
    """Lists the tensors of a safetensors file, and downloads only its header."""

    def beginning(stop: int) -> tuple[int, bytes]:
        with repository.stream(file, stop) as (size, chunks):
            return size, bytes(islice(chain.from_iterable(chunks), stop))

    size, data = beginning(_USUAL_HEADER_BYTES)
    if len(data) < (stop := 8 + int.from_bytes(data[:8], "little")) <= min(size, 8 + MAX_BYTES):
        size, data = beginning(stop)
    return read_header(MemoryBlob(memoryview(data)), f"{repository.name}/{file}", size)


def open_file(path: Path) -> dict[str, CheckpointTensor]:
    return {name: CheckpointTensor(path, entry) for name, entry in read_header(map_file(path), str(path)).items()}


def check_tensors(repository: Repository, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuses a checkpoint that does not have tensors of these shapes, before its weights are downloaded."""
    files = weight_files(repository, shapes)
    found = {_prefix(file) + name: entry for file in files for name, entry in peek_header(repository, file).items()}
    _checked_parts(repository, shapes, found)


def open_tensors(
    repository: Repository, shapes: Mapping[str, tuple[int, ...]], progress: Progress
) -> dict[str, Readable]:
    """Fetches the files that hold the tensors of `shapes`, and finds each, with its type and shape checked."""
    folder = repository.fetch(files := weight_files(repository, shapes), progress)
    found = {_prefix(file) + name: tensor for file in files for name, tensor in open_file(folder / file).items()}
    parts = _checked_parts(repository, shapes, {name: tensor.entry for name, tensor in found.items()})
    return {
        name: _Stack([CheckpointTensor(found[stored].path, entry) for stored, entry in own])
        for name, own in parts.items()
    }


def check_type(repository: Repository, name: str, entry: HeaderEntry) -> None:
    if entry.dtype not in _STORAGE:
        raise Unsupported(f"{repository.name} stores {name} as {entry.dtype!r}; pyweb reads {', '.join(_STORAGE)}")


def _prefix(file: str) -> str:
    """Every Dense module calls its tensors the same, so pyweb puts the module's folder before their names."""
    return file.removesuffix(_SINGLE) if file in DENSE_WEIGHTS.values() else ""


def _checked_parts(
    repository: Repository, shapes: Mapping[str, tuple[int, ...]], entries: Mapping[str, HeaderEntry]
) -> dict[str, list[tuple[str, HeaderEntry]]]:
    """Where each tensor lies in the checkpoint's own. Only a matrix of experts has several parts."""
    parts = {}
    for name, names in _stored_names(repository, shapes, entries).items():
        parts[name] = own = [(stored, entry) for stored in names for entry in expert_matrices(name, entries[stored])]
        for _, entry in own:
            check_type(repository, name, entry)
            if (found := (*(rows * len(own) for rows in entry.shape[:1]), *entry.shape[1:])) != shapes[name]:
                cause = f"{repository.name} stores {name} with shape {list(found)}, but its config.json implies"
                raise LoadError(f"{cause} {list(shapes[name])}; check that the two belong together")
    return parts


def stores_own_head(repository: Repository, shape: tuple[int, ...], progress: Progress) -> bool:
    """Whether the checkpoint stores an output head that differs from its token table."""
    shapes = dict.fromkeys((TABLE, HEAD), shape)
    try:
        table, head = open_tensors(repository, shapes, progress).values()
    except MissingTensor:
        return False
    total = math.prod(shape)
    blocks = ((start, min(_COMPARED_AT_ONCE, total - start)) for start in range(0, total, _COMPARED_AT_ONCE))
    return not all(np.array_equal(table.read(*block), head.read(*block)) for block in blocks)


def spellings(tensor: str) -> list[str]:
    """The names that a checkpoint or an adapter may have for one of our tensors, the likeliest first."""
    found = []
    for name in tensor, *(tensor.replace(new, old) for new, old in _OTHER_NAMES.items() if tensor.endswith(new)):
        nested = [nesting + name.removeprefix("model.") for nesting in _NESTINGS]
        found += [name, *nested, *(f"{wrapper}.{name}" for wrapper in ("language_model", "bert", "roberta", "mpnet"))]
    return found


def _stored_names(repository: Repository, tensors: Collection[str], stored: Collection[str]) -> dict[str, list[str]]:
    """Maps our name for each tensor to the one that this checkpoint uses, or for experts, to those."""

    def find(tensor: str) -> list[str]:
        # Of two tied tensors, either may be the one that was saved.
        for spelling in spellings(tensor) + (spellings(HEAD) if tensor == TABLE and HEAD not in tensors else []):
            if found := [spelling] if spelling in stored else expert_tensors(spelling, stored):
                return found
        cause = f"{repository.name} lacks the tensor {tensor}, which its config.json calls for"
        error = MissingTensor(f"{cause}; check that the two belong together")
        error.tensor = tensor
        raise error

    return {tensor: find(tensor) for tensor in tensors}
