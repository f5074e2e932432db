"""Finds a Hugging Face checkpoint's tensors, from its headers alone."""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import chain, islice

import numpy as np

from pyweb.errors import LoadError, Unsupported
from pyweb.host.protocols import MemoryBlob
from pyweb.weights.experts import expert_matrices, expert_tensors
from pyweb.weights.gguf.blocks import BLOCK_TYPES
from pyweb.weights.parsing import MAX_BYTES, damaged, is_inner_path, json_object
from pyweb.weights.plan import FileTensor
from pyweb.weights.repository import ADAPTER_CONFIG, DENSE_WEIGHTS, Repository, read_text
from pyweb.weights.safetensors import HeaderEntry, read_header

TABLE, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_NESTINGS = ("model.language_model.", "language_model.model.", "model.text_model.", "")
"""Prefixes that checkpoints use in place of `model.`: three for multimodal models, and none for a base model."""
_TYPES = ("F32", "F16", "BF16")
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


def has_weights(repository: Repository) -> bool:
    return SINGLE in repository.files or INDEX in repository.files


def is_adapter(repository: Repository) -> bool:
    """A merged checkpoint on the Hub may still have its adapter's config, so that file alone does not decide."""
    is_merged = has_weights(repository) and not any(name.startswith("adapter_model.") for name in repository.files)
    return ADAPTER_CONFIG in repository.files and not is_merged


def weight_files(repository: Repository, tensors: Collection[str]) -> list[str]:
    """The files that hold these tensors, found without downloading any weights."""
    dense = [file for folder, file in DENSE_WEIGHTS.items() if any(name.startswith(f"{folder}/") for name in tensors)]
    if missing := [file for file in dense if file not in repository.files]:
        raise LoadError(f"{repository.name} lacks {missing[0]}; save the model again with sentence-transformers")
    network = [name for name in tensors if "/" not in name]
    return (_network_files(repository, network) if network else []) + dense


def _network_files(repository: Repository, tensors: Collection[str]) -> list[str]:
    if SINGLE in repository.files:
        return [SINGLE]
    if INDEX not in repository.files:
        if any(name.endswith((".bin", ".pt", ".pth", ".ckpt")) for name in repository.files):
            cause = f"{repository.name} has only pickled weights, which can run code"
            raise Unsupported(f"{cause}; save the model as safetensors with Transformers' `save_pretrained`")
        raise LoadError(f"{repository.name} has no weights that pyweb reads; add {SINGLE} or {INDEX}")
    where = f"{repository.name}/{INDEX}"
    homes = json_object(read_text(repository, INDEX), where).get("weight_map")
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


def file_tensor(repository: Repository, parts: Sequence[tuple[str, HeaderEntry]]) -> FileTensor:
    """The tensor whose rows are those of these files' entries, one after another."""
    shape, kind = parts[0][1].shape, BLOCK_TYPES[parts[0][1].dtype]
    rows = shape[0] if len(shape) > 1 else 1
    starts = [(file, entry.start) for file, entry in parts]
    return FileTensor(repository, starts, kind, rows * len(parts), math.prod(shape) // rows)


def find_tensors(repository: Repository, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, FileTensor]:
    """Finds tensors of these shapes, or refuses the checkpoint. No weights are downloaded."""
    headers = {file: peek_header(repository, file) for file in weight_files(repository, shapes)}
    found = {_prefix(file) + name: (file, entry) for file, header in headers.items() for name, entry in header.items()}
    tensors = {}
    for name, names in _stored_names(repository, shapes, found).items():
        # Only a matrix of experts has several parts.
        parts = [(file, part) for file, entry in map(found.__getitem__, names) for part in expert_matrices(name, entry)]
        for _, entry in parts:
            check_type(repository, name, entry)
            if (shape := (*(rows * len(parts) for rows in entry.shape[:1]), *entry.shape[1:])) != shapes[name]:
                cause = f"{repository.name} stores {name} with shape {list(shape)}, but its config.json implies"
                raise LoadError(f"{cause} {list(shapes[name])}; check that the two belong together")
        if len({entry.dtype for _, entry in parts}) > 1:
            raise Unsupported(f"{repository.name} stores the experts of {name} in several types; save them in one")
        tensors[name] = file_tensor(repository, parts)
    return tensors


def check_type(repository: Repository, name: str, entry: HeaderEntry) -> None:
    if entry.dtype not in _TYPES:
        raise Unsupported(f"{repository.name} stores {name} as {entry.dtype!r}; pyweb reads {', '.join(_TYPES)}")


def _prefix(file: str) -> str:
    """Every Dense module calls its tensors the same, so pyweb puts the module's folder before their names."""
    return file.removesuffix(SINGLE) if file in DENSE_WEIGHTS.values() else ""


def are_equal(first: FileTensor, second: FileTensor) -> bool:
    step = max(_COMPARED_AT_ONCE // first.cols, 1)
    blocks = ((start, min(start + step, first.rows)) for start in range(0, first.rows, step))
    return all(np.array_equal(first.read(*block), second.read(*block)) for block in blocks)


def spellings(tensor: str) -> list[str]:
    """The names that a checkpoint or an adapter may have for one of our tensors, the likeliest first."""
    found = []
    for name in tensor, *(tensor.replace(new, old) for new, old in _OTHER_NAMES.items() if tensor.endswith(new)):
        nested = [nesting + name.removeprefix("model.") for nesting in _NESTINGS]
        found += [name, *nested, *(f"{wrapper}.{name}" for wrapper in ("language_model", "bert", "roberta", "mpnet"))]
    return found


def _stored_names(repository: Repository, tensors: Collection[str], stored: Collection[str]) -> dict[str, list[str]]:
    """Maps our name for each tensor to this checkpoint's names for it: one, or for experts perhaps several."""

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
