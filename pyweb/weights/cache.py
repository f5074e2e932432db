"""The cache of packs and browser runtimes. A pack's folder name is its whole key, so no index can go stale."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from pyweb.errors import Error, LoadError
from pyweb.host.native.files import cache_root, sha256_hex
from pyweb.weights import gguf
from pyweb.weights.atomic import beside, file_names, locked
from pyweb.weights.convert import CONVERTER_VERSION, automatic_quant
from pyweb.weights.pack_copy import check_files, read_manifest

_KEY = re.compile(
    r"\.?(?P<key>\w[\w.-]*-[0-9a-f]{12}-[0-9a-f]{12}-\w+-(v\d+|gguf\d+|copy))(\.pyweb-(draft|old))?", re.ASCII
)


@dataclass(frozen=True)
class CacheEntry:
    kind: Literal["pack", "unfinished", "runtime"]
    name: str
    quant: str | None
    size: int
    path: Path


def pack_path(source: str, revision: str, quant: str, converter: str) -> Path:
    quant = re.sub(r"\W", "_", quant, flags=re.ASCII)[:16] or "_"  # A downloaded pack's label can be any text.
    return cache_root() / "packs" / f"{_prefix(source)}{_digest(revision)}-{quant}-{converter}"


def newest_pack(source: str, quant: str, gguf_converter: str = gguf.CONVERTER) -> Path | None:
    """The latest intact pack of `source`, of any revision. `quant` is ignored for GGUF files and copied packs."""
    paths = (cache_root() / "packs").glob(f"{_prefix(source)}*")
    for path in sorted(paths, key=lambda path: path.stat().st_mtime_ns, reverse=True):
        try:
            manifest = read_manifest(path)
            wanted = automatic_quant(manifest.parameters) if quant == "auto" else quant
            if path.name.endswith(("-copy", f"-{gguf_converter}", f"-{wanted}-v{CONVERTER_VERSION}")):
                check_files(path, manifest)
                return path
        except Error:
            continue
    return None


def is_intact(path: Path) -> bool:
    try:
        check_files(path, read_manifest(path))
    except Error:
        return False
    return True


def entries() -> Iterator[CacheEntry]:
    for path in sorted((cache_root() / "packs").glob("*")):
        if match := _KEY.fullmatch(path.name):
            try:
                manifest = read_manifest(path)
            except Error:
                yield CacheEntry("unfinished", match["key"], None, _size(path), path)
            else:
                whole = path.name == match["key"] and all((path / name).exists() for name in manifest.files)
                kind: Literal["pack", "unfinished"] = "pack" if whole else "unfinished"
                yield CacheEntry(kind, manifest.name, manifest.quant, _size(path), path)
    for path in sorted((cache_root() / "runtime").glob("[!.]*/")):
        yield CacheEntry("runtime", "runtime", None, _size(path), path)


def is_called(entry: CacheEntry, name: str) -> bool:
    """Whether `name` is the entry's listed name, its folder, or the source that it was loaded from."""
    path = Path(name).expanduser()
    sources = (name.rstrip("/"), str(path.resolve()), str(path.parent.resolve() / path.name))
    prefixes = tuple(_prefix(source) for source in sources)
    return name in (entry.name, entry.path.name, str(entry.path)) or entry.path.name.lstrip(".").startswith(prefixes)


def remove(entry: CacheEntry) -> None:
    def refuse() -> NoReturn:
        raise LoadError(f"{entry.name} is being written by another process; try again when that has ended")

    match = _KEY.fullmatch(entry.path.name)
    target = entry.path.with_name(match["key"]) if match else entry.path
    with locked(target, refuse):
        # Taking the lock may have put an interrupted replacement back in its place.
        path = target if entry.path == beside(target, "old") else entry.path
        if path.exists():
            shutil.rmtree(path)


def _prefix(source: str) -> str:
    readable = re.sub(r"[^\w.-]", "_", re.split(r"[/\\]", source)[-1], flags=re.ASCII)[:48].lstrip(".-")
    return f"{readable or 'pack'}-{_digest(source)}-"


def _digest(text: str) -> str:
    return sha256_hex(text.encode(errors="backslashreplace"))[:12]


def _size(folder: Path) -> int:
    return sum((folder / name).lstat().st_size for name in file_names(folder))
