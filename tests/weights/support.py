"""Loading, reading and spoiling checkpoints and packs."""

import asyncio
import json
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import safetensors

from pyweb.errors import LoadError
from pyweb.loader import open_pack, save_pack
from pyweb.results import no_progress


def load(source, quant="auto", progress=no_progress):
    return asyncio.run(open_pack(source, quant, progress))


def save(source, out, quant="auto", progress=no_progress):
    return asyncio.run(save_pack(source, out, quant, progress))


def stages_of(source, quant="auto"):
    """The progress stages that a load goes through."""
    stages = set()
    load(source, quant, lambda stage, done, total: stages.add(stage))
    return stages


def slices_of(pack, progress=no_progress):
    async def collect():
        return [piece async for piece in pack.slices(progress)]

    return asyncio.run(collect())


def decoded(pack):
    parts = {name: [] for name in pack.tensors}
    for piece in slices_of(pack) + slices_of(pack.on_demand()):
        planes = {
            name: np.frombuffer(blob.read(), np.uint8).reshape(piece.rows, -1) for name, blob in piece.planes.items()
        }
        parts[piece.name].append(pack.tensors[piece.name].format.decode(planes))
    return {name: np.concatenate(rows).reshape(pack.tensors[name].shape) for name, rows in parts.items()}


def checkpoint_tensors(folder):
    """A checkpoint's tensors in f32, read with the safetensors library."""
    tensors = {}
    for name, tensor in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        if tensor["dtype"] == "BF16":
            halves = np.frombuffer(tensor["data"], "<u2")
            values = np.stack([np.zeros_like(halves), halves], axis=1).view("<f4")
        else:
            values = np.frombuffer(tensor["data"], {"F16": "<f2", "F32": "<f4"}[tensor["dtype"]])
        tensors[name] = values.astype(np.float32).reshape(tensor["shape"])
    return tensors


@contextmanager
def editing(path):
    value = json.loads(path.read_text("utf-8"))
    yield value
    path.write_text(json.dumps(value))


@contextmanager
def refused(match, kind=LoadError):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert "\n" not in str(caught.value)


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def shard_of(pack):
    return Path(pack.folder.location, pack.manifest.shards[0].file)
