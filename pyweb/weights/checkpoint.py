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
from pyweb.weights.header import ITEM_BYTES, Entry, read_header
from pyweb.weights.parsing import damaged, is_inner_path, json_object
from pyweb.weights.repository import Repository

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
NESTINGS = ("model.language_model.", "language_model.model.", "")
"""What checkpoints write in place of `model.`: a multimodal model's two ways, and that of one saved with no head."""
STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class CheckpointTensor:
    path: Path
    entry: Entry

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
    homes = json_object((repository.fetch([INDEX]) / INDEX).read_bytes(), where).get("weight_map")
    if not isinstance(homes, dict):
        raise damaged(where, "it has no weight_map")
    tensors = [_stored_name(repository, tensor, homes) for tensor in tensors]
    for tensor in tensors:
        if not is_inner_path(homes[tensor]):
            raise damaged(where, f"{homes[tensor]!r} is not a name that a shard may have")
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
    found = {name: found[_stored_name(repository, name, found)] for name in shapes}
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


def _stored_name(repository: Repository, tensor: str, stored: Collection[str]) -> str:
    nested = [nesting + tensor.removeprefix("model.") for nesting in NESTINGS]
    for name in tensor, *nested, f"language_model.{tensor}", f"bert.{tensor}":
        if name in stored:
            return name
    raise LoadError(
        f"{repository.name} lacks the tensor {tensor}, which its config.json calls for. "
        "Check that the two belong together."
    )
