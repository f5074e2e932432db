"""Resolves a source (a folder, GGUF file, URL or Hub id) to a pack on disk. Native only, and blocking."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from pyweb.errors import BadArgument, Error, LoadError
from pyweb.host.native.files import Unreachable, WebPage, map_file, unreadable
from pyweb.results import Progress
from pyweb.weights import cache
from pyweb.weights.atomic import file_names, locked, recover, replace
from pyweb.weights.convert import Calibrate, Conversion, PackCopy, WantedTensors, check_files, read_manifest
from pyweb.weights.manifest import MANIFEST, is_manifest
from pyweb.weights.parsing import MAX_BYTES
from pyweb.weights.repository import LocalRepository, Repository, gguf_listing, is_gguf
from pyweb.weights.source import check_quant, hub_gguf, is_hub_id, is_url

if TYPE_CHECKING:
    from pyweb.weights.gguf.convert import GgufConversion

Recipe: TypeAlias = "Conversion | PackCopy | GgufConversion"
"""A source that has been checked, and whose `write` makes a pack of it."""


def cached_pack(source: str | Path, quant: str, wanted_tensors: WantedTensors, progress: Progress) -> Path:
    """Returns the folder of an intact pack of `source`, which is converted or downloaded into the cache if need be."""
    with _reading():
        source = _identify(source)
        found = _find(source, quant, wanted_tensors)
    if isinstance(found, Path):
        return found
    path = cache.pack_path(str(source), found.revision, found.quant, found.converter)
    if not cache.is_intact(path):
        with locked(path, lambda: progress("wait", 0, 1)):
            if not cache.is_intact(path):  # Whoever held the lock may have made it.
                if isinstance(found, PackCopy):
                    found.earlier = path
                replace(path, lambda draft: found.write(draft, progress), resumable=isinstance(found, PackCopy))
    return path


def write_pack(
    source: str | Path,
    out: Path,
    quant: str,
    wanted_tensors: WantedTensors,
    progress: Progress,
    calibrate: Calibrate | None = None,
) -> Path:
    """Makes `out` a pack of `source`, and adds no pack to the cache."""
    with _reading():
        out = out.expanduser().resolve()
        _check_replaceable(out)
        source = _identify(source)
        found = (
            _find_calibrated(source, wanted_tensors, calibrate) if calibrate else _find(source, quant, wanted_tensors)
        )
    recipe = PackCopy.from_folder(found) if isinstance(found, Path) else found

    def write(draft: Path) -> None:
        recipe.write(draft, progress)
        _check_replaceable(out)  # Files may have been added to `out` during the conversion.

    with locked(out, lambda: progress("wait", 0, 1)):
        replace(out, write)
    return out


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


def _find(source: str | Path, quant: str, wanted_tensors: WantedTensors) -> "Path | Recipe":
    """Returns the folder of an intact pack of `source` if there is one, or else a recipe for it."""
    found: Path | Recipe
    if isinstance(source, Path) and source.is_file():
        repository = LocalRepository(source.parent, str(source.parent), gguf=source.name)
        found = _gguf_conversion(repository, source.name, source.name, wanted_tensors)
    elif isinstance(source, Path):
        found = _in_folder(source, quant, wanted_tensors)
    elif is_url(source):
        found = _at_url(source, quant)
    else:
        found = cache.newest_pack(source, quant) or _on_hub(source, quant, wanted_tensors)
    check_quant(quant, read_manifest(found).quant if isinstance(found, Path) else found.quant, str(source))
    return found


def _find_calibrated(source: str | Path, wanted_tensors: WantedTensors, calibrate: Calibrate) -> Conversion:
    """Skips cached packs, since calibration needs the original weights."""
    on_hub = isinstance(source, str) and is_hub_id(source)
    found = _on_hub(str(source), "auto", wanted_tensors) if on_hub else _find(source, "auto", wanted_tensors)
    if not isinstance(found, Conversion):
        raise BadArgument(f"{source} is converted already; calibrate the safetensors checkpoint that it was made from")
    return found.calibrated(calibrate)


def _in_folder(folder: Path, quant: str, wanted_tensors: WantedTensors) -> Path | Conversion:
    repository = LocalRepository(folder, folder.name)
    if not _holds_pack(repository):
        _check_not_gguf(repository, str(folder / "FILE"))
        return Conversion(repository, quant, wanted_tensors)
    check_files(folder, read_manifest(folder))
    return folder


def _at_url(url: str, quant: str) -> Path | PackCopy:
    try:
        return PackCopy.from_url(url)
    except (Unreachable, WebPage):  # A web page is how a captive portal answers.
        if path := cache.newest_pack(url, quant):
            return path
        raise


def _on_hub(name: str, quant: str, wanted_tensors: WantedTensors) -> Recipe:
    from pyweb.weights import hub  # Importing the Hub's client takes longer than opening a cached pack.

    repository_id, file = hub_gguf(name) or (name, None)

    def recipe(repository: Repository) -> Recipe:
        if file:
            return _gguf_conversion(repository, file, name, wanted_tensors)
        if _holds_pack(repository):
            return PackCopy.from_repository(repository)
        _check_not_gguf(repository, f"{name}:FILE")
        return Conversion(repository, quant, wanted_tensors)

    try:
        return recipe(hub.HubRepository(repository_id))
    except Unreachable:
        with suppress(LoadError):  # If the earlier download is incomplete, the network's error is the one to report.
            if snapshot := hub.newest_snapshot(repository_id, file):
                return recipe(snapshot)
        raise


def _gguf_conversion(repository: Repository, file: str, name: str, wanted_tensors: WantedTensors) -> Recipe:
    from pyweb.weights.gguf.convert import GgufConversion  # The gguf library is slow to import.

    return GgufConversion(repository, file, name, wanted_tensors)


def _check_not_gguf(repository: Repository, form: str) -> None:
    if (files := gguf_listing(repository)) and not any(name.endswith(".safetensors") for name in repository.files):
        raise LoadError(f"{repository.name} holds GGUF files; name one, as {form}: {files}")


def _holds_pack(repository: Repository) -> bool:
    if MANIFEST not in repository.files:
        return False
    # A checkpoint may have another tool's manifest.json. With no checkpoint here, a bad manifest means a broken pack.
    if not any(name.startswith("model.safetensors") for name in repository.files):
        return True
    file = map_file(repository.fetch([MANIFEST]) / MANIFEST)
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
    if out == Path.cwd().resolve() or out.is_mount():
        raise BadArgument(f"{out} is the current folder or a mount point; name a new folder inside it for the pack")
    try:
        own = {MANIFEST, *read_manifest(out).files}
    except Error:
        own = set()
    if other := next((name for name in file_names(out) if name not in own), None):
        raise BadArgument(f"{out} holds {other}, which is no part of a pack; name a new or empty folder")
