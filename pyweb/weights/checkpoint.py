"""Reads a Hugging Face checkpoint's tensors, a few rows at a time."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import LoadError, Unsupported
from pyweb.host.native.files import map_file, unreadable
from pyweb.results import Progress
from pyweb.weights.formats import Floats
from pyweb.weights.parsing import damaged, is_inner_path, json_object
from pyweb.weights.repository import Repository, read_text
from pyweb.weights.safetensors import ITEM_BYTES, HeaderEntry, read_header

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NESTINGS = ("model.language_model.", "language_model.model.", "")
"""Prefixes that checkpoints use in place of `model.`: two for multimodal models, and none for a base model."""
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_COMPARED_AT_ONCE = 1 << 22


class _MissingTensor(LoadError):
    pass


@dataclass(frozen=True)
class CheckpointTensor:
    path: Path
    entry: HeaderEntry

    def read(self, start: int, count: int) -> Floats:
        """Reads `count` consecutive weights as f32."""
        dtype = self.entry.dtype
        values = read_array(self.path, _STORAGE[dtype], count, self.entry.start + start * ITEM_BYTES[dtype])
        if dtype == "BF16":  # A bf16 is the upper half of an f32.
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)

    @property
    def size(self) -> int:
        return math.prod(self.entry.shape) * ITEM_BYTES[self.entry.dtype]


def read_array(path: Path, dtype: str, count: int, offset: int) -> NDArray[Any]:
    """Reads part of a file. Mapping it instead would make the whole checkpoint count as resident memory."""
    try:
        values = np.fromfile(path, dtype, count, offset=offset)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(values) != count:
        raise damaged(str(path), "it shrank while it was read")
    return values


def weight_files(repository: Repository, tensors: Collection[str]) -> list[str]:
    """The files that hold these tensors, found without downloading any weights."""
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
    tensors = list(_stored_names(repository, tensors, homes).values())
    for tensor in tensors:
        if not is_inner_path(homes[tensor]):
            raise damaged(where, f"{homes[tensor]!r:.60} is not a name that a shard may have")
        if homes[tensor] not in repository.files:
            raise LoadError(f"{repository.name} lacks the shard {homes[tensor]}; download the model again")
    return sorted({homes[tensor] for tensor in tensors})


def open_tensors(
    repository: Repository, files: Sequence[str], shapes: dict[str, tuple[int, ...]], progress: Progress
) -> dict[str, CheckpointTensor]:
    """Fetches `files`, and finds each tensor of `shapes` in them, with its type and shape checked."""
    folder = repository.fetch(files, progress)
    found = {
        name: CheckpointTensor(path, entry)
        for path in (folder / file for file in files)
        for name, entry in read_header(map_file(path), str(path)).items()
    }
    found = {name: found[stored] for name, stored in _stored_names(repository, shapes, found).items()}
    for name, shape in shapes.items():
        entry = found[name].entry
        if entry.dtype not in _STORAGE:
            raise Unsupported(f"{repository.name} stores {name} as {entry.dtype!r}; pyweb reads {', '.join(_STORAGE)}")
        if entry.shape != shape:
            cause = f"{repository.name} stores {name} with shape {list(entry.shape)}, but its config.json implies"
            raise LoadError(f"{cause} {list(shape)}; check that the two belong together")
    return found


def stores_own_head(repository: Repository, shape: tuple[int, ...], progress: Progress) -> bool:
    """Whether the checkpoint stores an output head that differs from its token table."""
    shapes = dict.fromkeys((TABLE, HEAD), shape)
    try:
        table, head = open_tensors(repository, weight_files(repository, shapes), shapes, progress).values()
    except _MissingTensor:
        return False
    total = math.prod(shape)
    blocks = ((start, min(_COMPARED_AT_ONCE, total - start)) for start in range(0, total, _COMPARED_AT_ONCE))
    return not all(np.array_equal(table.read(*block), head.read(*block)) for block in blocks)


def _stored_names(repository: Repository, tensors: Collection[str], stored: Collection[str]) -> dict[str, str]:
    """Maps our name for each tensor to the one that this checkpoint uses."""

    def find(tensor: str) -> str:
        names = [tensor, *(tensor.replace(new, old) for new, old in _OLD_NAMES.items() if tensor.endswith(new))]
        if tensor == TABLE and HEAD not in tensors:  # Of two tied tensors, either may be the one that was saved.
            names.append(HEAD)
        for name in names:
            nested = [nesting + name.removeprefix("model.") for nesting in _NESTINGS]
            for spelling in name, *nested, f"language_model.{name}", f"bert.{name}":
                if spelling in stored:
                    return spelling
        cause = f"{repository.name} lacks the tensor {tensor}, which its config.json calls for"
        raise _MissingTensor(f"{cause}; check that the two belong together")

    return {tensor: find(tensor) for tensor in tensors}
