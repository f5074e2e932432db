"""Resolves a source (a folder, GGUF file, URL or Hub id) to a pack on disk. Native only, and blocking."""

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from pyweb.errors import BadArgument, Error, LoadError
from pyweb.host.native.files import Unreachable, WebPage, unreadable
from pyweb.host.protocols import MemoryBlob
from pyweb.results import Progress
from pyweb.weights import cache
from pyweb.weights.atomic import LEFT_BY_FILE_MANAGERS, file_names, is_fixed, locked, recover, replace
from pyweb.weights.checkpoint import has_weights, is_adapter
from pyweb.weights.convert import Calibrate, Conversion, WantedTensors
from pyweb.weights.dash import ROUTERS
from pyweb.weights.encode import write_plan
from pyweb.weights.gguf.convert import GgufConversion
from pyweb.weights.local import LocalRepository, is_gguf
from pyweb.weights.lora import base_of
from pyweb.weights.manifest import MANIFEST, is_manifest
from pyweb.weights.pack import SETTINGS, TOKENIZER
from pyweb.weights.pack_copy import PackCopy, check_files, read_manifest
from pyweb.weights.parsing import MAX_BYTES
from pyweb.weights.repository import ADAPTER_CONFIG, Repository, check_not_gguf
from pyweb.weights.source import Origin, check_quant, hub_gguf, is_hub_id, is_url

_LOG = logging.getLogger("pyweb")

T = TypeVar("T")
Recipe = Conversion | PackCopy | GgufConversion
"""A source that has been checked, and of which `_write` makes a pack."""


def cached_pack(origin: Origin, quant: str, wanted_tensors: WantedTensors, progress: Progress) -> Path:
    """Returns the folder of an intact pack of `origin`, which is converted or downloaded into the cache if need be."""
    with _reading():
        origin = _normalize(origin)
        key = _cache_key(origin)
        found = _find(origin, quant, wanted_tensors)
    if isinstance(found, Path):
        return found
    path = cache.pack_path(key, found.revision, found.quant, found.converter)
    if not cache.is_intact(path):
        with locked(path, lambda: progress("wait", 0, 1)):
            if not cache.is_intact(path):  # Whoever held the lock may have made it.
                if isinstance(found, PackCopy):
                    found.earlier = path
                replace(path, lambda draft: _write(found, draft, progress), resumable=isinstance(found, PackCopy))
    return path


def write_pack(
    origin: Origin,
    out: Path,
    quant: str,
    wanted_tensors: WantedTensors,
    progress: Progress,
    calibrate: Calibrate | None = None,
) -> Path:
    """Makes `out` a pack of `origin`, and adds no pack to the cache."""
    with _reading():
        out = out.expanduser().resolve()
        _check_replaceable(out)
        origin = _normalize(origin)
        found = (
            _find_calibrated(origin, wanted_tensors, calibrate) if calibrate else _find(origin, quant, wanted_tensors)
        )
    recipe = PackCopy.from_folder(found) if isinstance(found, Path) else found

    def write(draft: Path) -> None:
        _write(recipe, draft, progress)
        _check_replaceable(out)  # Files may have been added to `out` during the conversion.

    with locked(out, lambda: progress("wait", 0, 1)):
        replace(out, write)
    return out


def _write(recipe: Recipe, folder: Path, progress: Progress) -> None:
    if isinstance(recipe, PackCopy):
        recipe.write(folder, progress)
        return
    if isinstance(recipe, Conversion):
        from pyweb.host.native.tokenizer import NativeTokenizer

        NativeTokenizer(MemoryBlob(memoryview(recipe.tokenizer)))  # A bad one is refused before the download.
    write_plan(recipe.plan(progress), folder, progress)


def _normalize(origin: Origin) -> Origin:
    """Identifies the source and the adapter. If the source is an adapter's folder, its base takes its place."""
    source, adapter, revision = _identify(origin.source), origin.adapter and _identify(origin.adapter), origin.revision
    if revision and (isinstance(source, Path) or is_url(source)):
        raise BadArgument(f"a revision picks a commit on the Hub, and {source} is not there; leave it out")
    if adapter and not (adapter.is_dir() if isinstance(adapter, Path) else is_hub_id(adapter)):
        raise BadArgument(f"{adapter} is no adapter; name the folder that PEFT saved, or its Hub id")
    if isinstance(source, Path) and (source / ADAPTER_CONFIG).is_file():
        _check_one_adapter(source, adapter)
        if has_weights(folder := LocalRepository(source, source.name)):
            return Origin(source, source)
        base, revision = base_of(folder)
        if not (is_hub_id(base) or Path(base).is_dir()):
            cause = f"{source.name} adapts {base}, which is not here"
            raise LoadError(f"{cause}; name that model where it is now, and {source.name} as its adapter")
        return Origin(found := _identify(base), source, None if isinstance(found, Path) else revision)
    return Origin(source, adapter or None, revision)


def _check_one_adapter(source: str | Path, adapter: str | Path | None) -> None:
    if adapter not in (None, source):
        raise BadArgument(f"{source} has an adapter of its own, and pyweb merges one; name a model that has none")


def _cache_key(origin: Origin) -> str:
    """A Hub model's pack is looked up by this alone, so it must change whenever an adapter's folder does."""
    if isinstance(origin.adapter, Path) and isinstance(origin.source, str):
        return f"{origin}@{_open_adapter(origin.adapter).revision}"
    return str(origin)


def _identify(source: str | Path) -> str | Path:
    """Normalizes a source: a folder or GGUF file becomes an absolute path, and a URL or Hub name stays a string."""
    if isinstance(source, str) and is_url(source):
        if source.partition("?")[0].endswith(".gguf"):
            raise LoadError(f"{source} is no pack's URL; name a GGUF file as owner/repo:file.gguf, or download it")
        return source.rstrip("/")
    try:
        path = Path(source).expanduser()
    except RuntimeError:  # The path begins with `~` and an unknown user.
        path = Path(source)
    recover(path)
    if path.is_dir():
        return path.resolve()
    if is_gguf(path):
        return path.parent.resolve() / path.name  # A link keeps its own name, by which the other parts are found.
    if path.exists():
        raise LoadError(f"{source} is a file, but not GGUF; name a GGUF file, or the folder of a checkpoint or a pack")
    if isinstance(source, str) and (hub_gguf(source) or (is_hub_id(source) and path.suffix != ".gguf")):
        return source
    if path.suffix == ".gguf":
        raise LoadError(f"there is no file {source}; name a GGUF file, or one on the Hub as owner/repo:file.gguf")
    raise LoadError(f"there is no folder {source}; name a checkpoint's or pack's folder, or a Hub id like owner/model")


def _find(origin: Origin, quant: str, wanted_tensors: WantedTensors) -> Path | Recipe:
    """Returns the folder of an intact pack of `origin` if there is one, or else a recipe for it."""
    found: Path | Recipe
    source = origin.source
    if isinstance(source, Path) and source.is_file():
        _check_no_adapter(origin)
        repository = LocalRepository(source.parent, str(source.parent), gguf=source.name)
        found = GgufConversion(repository, source.name, source.name, wanted_tensors)
    elif isinstance(source, Path):
        found = _in_folder(source, origin, quant, wanted_tensors)
    elif is_url(source):
        _check_no_adapter(origin)
        found = _at_url(source, quant)
    else:
        found = cache.newest_pack(_cache_key(origin), quant) or _on_hub_or_outdated(origin, quant, wanted_tensors)
    check_quant(quant, read_manifest(found).quant if isinstance(found, Path) else found.quant, str(source))
    return found


def _find_calibrated(origin: Origin, wanted_tensors: WantedTensors, calibrate: Calibrate) -> Conversion:
    """Skips cached packs, since calibration needs the original weights."""
    source = origin.source
    found = (_on_hub if isinstance(source, str) and is_hub_id(source) else _find)(origin, "auto", wanted_tensors)
    if not isinstance(found, Conversion):
        raise BadArgument(f"{source} is converted already; calibrate the safetensors checkpoint that it was made from")
    return found.calibrated(calibrate)


def _in_folder(folder: Path, origin: Origin, quant: str, wanted_tensors: WantedTensors) -> Path | Conversion:
    repository = LocalRepository(folder, folder.name)
    if not _holds_pack(repository):
        check_not_gguf(repository, str(folder / "FILE"))
        if ADAPTER_CONFIG in repository.files:
            _check_one_adapter(folder, origin.adapter)
        adapter = _open_adapter(origin.adapter) if origin.adapter else None
        return Conversion(repository, quant, wanted_tensors, adapter, downloads=False)
    _check_no_adapter(origin)
    check_files(folder, read_manifest(folder))
    return folder


def _at_url(url: str, quant: str) -> Path | PackCopy:
    try:
        return PackCopy.from_url(url)
    except (Unreachable, WebPage):  # A web page is how a captive portal answers.
        if path := cache.newest_pack(url, quant):
            return path
        raise


def _on_hub_or_outdated(origin: Origin, quant: str, wanted_tensors: WantedTensors) -> Path | Recipe:
    """A pack that an earlier release made of a GGUF file still opens, if the file itself can no longer be had."""
    try:
        return _on_hub(origin, quant, wanted_tensors)
    except LoadError as error:
        if not (path := cache.newest_pack(_cache_key(origin), quant, gguf_converter="gguf1")):
            raise
        _LOG.warning("Using an earlier release's pack of %s, since it cannot be made anew: %s.", origin, error)
        return path


def _on_hub(origin: Origin, quant: str, wanted_tensors: WantedTensors) -> Recipe:
    name = str(origin.source)
    repository_id, file = hub_gguf(name) or (name, None)

    def recipe(repository: Repository) -> Recipe:
        if file:
            _check_no_adapter(origin)
            return GgufConversion(repository, file, name, wanted_tensors)
        if _holds_pack(repository):
            _check_no_adapter(origin)
            return PackCopy.from_repository(repository)
        if not is_adapter(repository):
            check_not_gguf(repository, f"{name}:FILE")
            adapter = _open_adapter(origin.adapter) if origin.adapter else None
            return Conversion(repository, quant, wanted_tensors, adapter)
        # As in Transformers, any weights beside the adapter are left alone. On the Hub they are often merged already.
        _check_one_adapter(name, origin.adapter)
        base, revision = base_of(repository)
        if not is_hub_id(base):
            raise LoadError(
                f"{name} adapts {base}, which is not on the Hub; name that model, and {name} as its adapter"
            )
        return _with_hub(base, revision, None, lambda found: Conversion(found, quant, wanted_tensors, repository))

    return _with_hub(repository_id, origin.revision, file, recipe)


def _with_hub(name: str, revision: str | None, gguf: str | None, use: Callable[[Repository], T]) -> T:
    """Calls `use` with a repository on the Hub or, without a network, with an earlier download of it."""
    from pyweb.weights import hub  # Importing the Hub's client takes longer than opening a cached pack.

    try:
        return use(hub.HubRepository(name, revision))
    except Unreachable:
        with suppress(LoadError):  # If the earlier download is incomplete, the network's error is the one to report.
            if snapshot := hub.newest_snapshot(name, gguf, revision):
                return use(snapshot)
        raise


def _open_adapter(adapter: str | Path) -> Repository:
    if isinstance(adapter, Path):
        return LocalRepository(adapter, adapter.name)
    return _with_hub(adapter, None, None, lambda repository: repository)


def _check_no_adapter(origin: Origin) -> None:
    if origin.adapter:
        cause = f"{origin.source} is a GGUF file or pack, which an adapter cannot be merged into"
        raise BadArgument(f"{cause}; name the safetensors checkpoint that it was made from")


def _holds_pack(repository: Repository) -> bool:
    if MANIFEST not in repository.files:
        return False
    # A checkpoint may have another tool's manifest.json. With no checkpoint here, a bad manifest means a broken pack.
    if not has_weights(repository):
        return True
    file = repository.read(MANIFEST)
    return file.size <= MAX_BYTES and is_manifest(file.read())


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise unreadable(error.filename, error) from error


def _check_replaceable(out: Path) -> None:
    """Only an empty folder, or a pack with nothing else in it, may be replaced."""
    if not out.exists():
        return
    if not out.is_dir():
        raise BadArgument(f"{out} is a file; name a new folder for the pack")
    if is_fixed(out):
        raise BadArgument(f"{out} is the current folder or a mount point; name a new folder inside it for the pack")
    try:
        own = {MANIFEST, *read_manifest(out).files}
    except Error:  # A pack whose manifest is damaged or gone is known by its shards, which are named by their hashes.
        shards = [name for name in file_names(out) if re.fullmatch(r"[0-9a-f]{64}\.safetensors", name)]
        own = {MANIFEST, TOKENIZER, ROUTERS, *SETTINGS, *shards} if shards else set()
    others = (name for name in file_names(out) if name not in own and Path(name).name not in LEFT_BY_FILE_MANAGERS)
    if other := next(others, None):
        raise BadArgument(f"{out} holds {other}, which is no part of a pack; name a new or empty folder")
