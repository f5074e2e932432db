"""Adds DASH routers to a pack atomically: its folder is always either the old pack or the new one."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from pyweb.errors import BadArgument, LoadError
from pyweb.weights import atomic
from pyweb.weights.dash import ROUTERS, DashConfig
from pyweb.weights.formats import F16, F32, Floats, Format, Planes
from pyweb.weights.manifest import MANIFEST, Manifest, Shard, StoredTensor
from pyweb.weights.pack_copy import read_manifest
from pyweb.weights.quantize import encode
from pyweb.weights.writer import PackWriter

ROUTER = ".router."  # A router's tensors are named LAYER.router.NAME.
_OF_DASH = "self_attn" + ROUTER  # Granite's experts are chosen by a module that is called `router` too.


def pack_folder(source: Path) -> Path:
    """Resolves `source`, and checks that it is a pack which can be replaced."""
    folder = source.resolve()
    # A run that was killed while swapping folders left the pack under its "old" name. Taking the lock restores it.
    places = [folder, atomic.beside(folder, "old")] if folder.name else []
    try:
        found = any((place / MANIFEST).is_file() for place in places)
    except OSError as error:
        raise LoadError(f"cannot read {source} ({error.strerror}); check the path and its permissions") from error
    if not found:
        raise BadArgument(
            f"{source} is not a pack's folder, which is where routers are kept; "
            "run `pyweb convert SOURCE FOLDER`, and fit FOLDER"
        )
    if atomic.is_fixed(folder):
        raise BadArgument(
            f"{folder} is the current folder or a mount point, so it cannot be replaced; "
            "run this from outside it, or fit a copy made by `pyweb convert`"
        )
    return folder


def without_routers(manifest: Manifest) -> Manifest:
    tensors = {name: tensor for name, tensor in manifest.tensors.items() if _OF_DASH not in name}
    shards = [Shard(each.file, [span for span in each.slices if span.tensor in tensors]) for each in manifest.shards]
    dropped = {ROUTERS, *(shard.file for shard in shards if not shard.slices)}
    return replace(
        manifest,
        files={name: file for name, file in manifest.files.items() if name not in dropped},
        tensors=tensors,
        shards=[shard for shard in shards if shard.slices],
    )


def install(folder: Path, dash: DashConfig, tensors: Mapping[str, Floats]) -> None:
    """Replaces any earlier routers, and keeps the folder's other files. The caller must hold the pack's lock."""
    old = read_manifest(folder)
    dense = without_routers(old)

    def write(draft: Path) -> None:
        atomic.keep_only(draft, ())
        shutil.copytree(folder, draft, symlinks=True, copy_function=_link, dirs_exist_ok=True)
        for name in MANIFEST, ROUTERS, *(old.files.keys() - dense.files.keys()):
            (draft / name).unlink(missing_ok=True)  # Writing through a hard link would change the old pack.
        writer = PackWriter(draft, base=dense)
        writer.add_file(ROUTERS, dash.encode())
        for name, values in tensors.items():
            stored = StoredTensor(values.shape, F16 if values.ndim == 2 else F32)
            writer.add_tensor(name, stored, partial(_rows, stored.format, values.reshape(stored.rows, -1)))
        writer.finish(dense.name, dense.quant)

    atomic.replace(folder, write)


def _rows(format: Format, values: Floats, start: int, stop: int) -> Planes:
    return encode(format, values[start:stop])


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copy2(source, target)
