"""Reads a Hugging Face checkpoint's tensors, a few rows at a time."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pyweb.errors import LoadError, Unsupported
from pyweb.host.native.files import map_file
from pyweb.results import Progress
from pyweb.weights.formats import Floats
from pyweb.weights.parsing import damaged, is_inner_path, json_object
from pyweb.weights.repository import Repository, read_text
from pyweb.weights.safetensors import ITEM_BYTES, HeaderEntry, read_header

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
NESTINGS = ("model.language_model.", "language_model.model.", "")
"""What checkpoints write in place of `model.`: a multimodal model's two ways, and that of one saved with no head."""
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"

_OLD_NAMES = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
_COMPARED_AT_ONCE = 1 << 22


class MissingTensor(LoadError):
    pass


@dataclass(frozen=True)
class CheckpointTensor:
    path: Path
    entry: HeaderEntry

    def read(self, start: int, count: int) -> Floats:
        """Consecutive numbers. They are read and not mapped, or the whole checkpoint would count as our memory."""
        dtype = self.entry.dtype
        try:
            values = np.fromfile(self.path, STORAGE[dtype], count, offset=self.entry.start + start * ITEM_BYTES[dtype])
        except OSError as error:
            raise LoadError(f"Cannot read {self.path}: {error.strerror}.") from error
        if len(values) != count:
            raise damaged(str(self.path), "it shrank while it was read")
        if dtype == "BF16":  # The upper half of an f32.
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False)

    @property
    def size(self) -> int:
        return math.prod(self.entry.shape) * ITEM_BYTES[self.entry.dtype]


def weight_files(repository: Repository, tensors: Collection[str]) -> list[str]:
    """The files that hold these tensors, found without downloading any weights."""
    if SINGLE in repository.files:
        return [SINGLE]
    if INDEX not in repository.files:
        if any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in repository.files):
            raise Unsupported(
                f"{repository.name} has only pickled weights, which can run code. "
                "pyweb reads safetensors: save the model again with Transformers' `save_pretrained`."
            )
        raise LoadError(f"{repository.name} has no weights that pyweb reads: neither {SINGLE} nor {INDEX}.")
    where = f"{repository.name}/{INDEX}"
    homes = json_object(read_text(repository, INDEX), where).get("weight_map")
    if not isinstance(homes, dict):
        raise damaged(where, "it has no weight_map")
    tensors = list(_stored_names(repository, tensors, homes).values())
    for tensor in tensors:
        if not is_inner_path(homes[tensor]):
            raise damaged(where, f"{homes[tensor]!r:.60} is not a name that a shard may have")
        if homes[tensor] not in repository.files:
            raise LoadError(f"{repository.name} lacks the shard {homes[tensor]}. Download the model again.")
    return sorted({homes[tensor] for tensor in tensors})


def open_tensors(
    repository: Repository, files: Sequence[str], shapes: dict[str, tuple[int, ...]], progress: Progress
) -> dict[str, CheckpointTensor]:
    """Fetches `files` and finds in them exactly the tensors of `shapes`."""
    folder = repository.fetch(files, progress)
    found = {
        name: CheckpointTensor(path, entry)
        for path in (folder / file for file in files)
        for name, entry in read_header(map_file(path), str(path)).items()
    }
    found = {name: found[stored] for name, stored in _stored_names(repository, shapes, found).items()}
    for name, shape in shapes.items():
        entry = found[name].entry
        if entry.dtype not in STORAGE:
            raise Unsupported(f"{repository.name} stores {name} as {entry.dtype!r}; pyweb reads {', '.join(STORAGE)}.")
        if entry.shape != shape:
            raise LoadError(
                f"{repository.name} stores {name} with shape {list(entry.shape)}, but its config.json implies "
                f"{list(shape)}. Check that the two belong together."
            )
    return found


def stores_own_head(repository: Repository, shape: tuple[int, ...], progress: Progress) -> bool:
    """Whether there is an output head that is no mere copy of the token table."""
    shapes = dict.fromkeys((TABLE, HEAD), shape)
    try:
        table, head = open_tensors(repository, weight_files(repository, shapes), shapes, progress).values()
    except MissingTensor:
        return False
    total = math.prod(shape)
    blocks = ((start, min(_COMPARED_AT_ONCE, total - start)) for start in range(0, total, _COMPARED_AT_ONCE))
    return not all(np.array_equal(table.read(*block), head.read(*block)) for block in blocks)


def _stored_names(repository: Repository, tensors: Collection[str], stored: Collection[str]) -> dict[str, str]:
    def find(tensor: str) -> str:
        names = [tensor, *(tensor.replace(new, old) for new, old in _OLD_NAMES.items() if tensor.endswith(new))]
        if tensor == TABLE and HEAD not in tensors:  # Of two tied tensors, either may be the one that was saved.
            names.append(HEAD)
        for name in names:
            nested = [nesting + name.removeprefix("model.") for nesting in NESTINGS]
            for spelling in name, *nested, f"language_model.{name}", f"bert.{name}":
                if spelling in stored:
                    return spelling
        raise MissingTensor(
            f"{repository.name} lacks the tensor {tensor}, which its config.json calls for. "
            "Check that the two belong together."
        )

    return {tensor: find(tensor) for tensor in tensors}
