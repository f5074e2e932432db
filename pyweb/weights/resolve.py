"""Gets a source onto the disk as a pack, in the cache or in a folder of the user's choice. Native, and blocking.

Tells what a source is, and finds its pack or the way to make one. Native, and blocking.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from pyweb.errors import BadArgument, Error, LoadError
from pyweb.host.native.files import Unreachable, WebPage, map_file
from pyweb.results import Progress
from pyweb.weights import cache
from pyweb.weights.atomic import file_names, locked, recover, replace
from pyweb.weights.convert import Calibrate, Conversion, Copy, WantedTensors, check_files, read_manifest
from pyweb.weights.manifest import MANIFEST, is_manifest
from pyweb.weights.parsing import MOST_BYTES
from pyweb.weights.repository import GgufRepository, LocalGguf, LocalRepository, Repository, is_gguf, listing
from pyweb.weights.source import check_quant, hub_gguf, is_hub_id, is_url

if TYPE_CHECKING:
    from pyweb.weights.gguf.convert import Repacking

Recipe: TypeAlias = "Conversion | Copy | Repacking"


def identify(source: str | Path) -> str | Path:
    """A folder or GGUF file as its absolute path; a URL, a Hub id or a file on the Hub as text."""
    if isinstance(source, str) and is_url(source):
        if source.partition("?")[0].endswith(".gguf"):
            raise LoadError(f"{source} is no pack's URL. Name a GGUF file as owner/repo:file.gguf, or download it.")
        return source.rstrip("/")
    try:
        path = Path(source).expanduser()
    except RuntimeError:  # `~nobody`
        path = Path(source)
    recover(path)
    if path.is_dir():
        return path.resolve()
    if is_gguf(path):
        return path.parent.resolve() / path.name  # If it is a link, it is the link's name that leads to other parts.
    if path.exists():
        raise LoadError(f"{source} is a file, but not GGUF. Name a GGUF file, or the folder of a checkpoint or a pack.")
    if isinstance(source, str) and hub_gguf(source):
        return source
    if path.suffix == ".gguf":
        raise LoadError(f"There is no file {source}. Name a GGUF file, or one on the Hub as owner/repo:file.gguf.")
    if isinstance(source, str) and is_hub_id(source):
        return source
    raise LoadError(f"There is no folder {source}. Name a checkpoint's or pack's folder, or a Hub id like owner/model.")


def find(source: str | Path, quant: str, wanted_tensors: WantedTensors) -> "Path | Recipe":
    """A whole pack that is already on the disk, or the way to make one."""
    found: Path | Recipe
    if isinstance(source, Path) and source.is_file():
        found = _repacking(LocalGguf(source.parent, source.name), source.name, source.name, wanted_tensors)
    elif isinstance(source, Path):
        found = _in_folder(source, quant, wanted_tensors)
    elif is_url(source):
        found = _at_url(source, quant)
    else:
        found = cache.newest_pack(source, quant) or _on_hub(source, quant, wanted_tensors)
    check_quant(quant, read_manifest(found).quant if isinstance(found, Path) else found.quant, str(source))
    return found


def find_calibrated(source: str | Path, wanted_tensors: WantedTensors, calibrate: Calibrate) -> Conversion:
    """Passes over the cache, whose packs have lost the original weights."""
    on_hub = isinstance(source, str) and is_hub_id(source)
    found = _on_hub(str(source), "auto", wanted_tensors) if on_hub else find(source, "auto", wanted_tensors)
    if not isinstance(found, Conversion):
        raise BadArgument(f"{source} is converted already. Calibrate the safetensors checkpoint that it was made from.")
    return found.calibrated(calibrate)


def _in_folder(folder: Path, quant: str, wanted_tensors: WantedTensors) -> Path | Conversion:
    repository = LocalRepository(folder)
    if not _holds_pack(repository):
        _check_not_gguf(repository, str(folder / "FILE"))
        return Conversion(repository, quant, wanted_tensors)
    check_files(folder, read_manifest(folder))
    return folder


def _at_url(url: str, quant: str) -> Path | Copy:
    try:
        return Copy.from_url(url)
    except (Unreachable, WebPage):  # The second is how a network that wants a login answers.
        if path := cache.newest_pack(url, quant):
            return path
        raise


def _on_hub(name: str, quant: str, wanted_tensors: WantedTensors) -> Recipe:
    from pyweb.weights import hub  # Importing the Hub's client takes longer than opening a cached pack.

    repository_id, file = hub_gguf(name) or (name, None)

    def recipe(repository: Repository) -> Recipe:
        if _holds_pack(repository):
            return Copy.from_repository(repository)
        _check_not_gguf(repository, f"{name}:FILE")
        return Conversion(repository, quant, wanted_tensors)

    try:
        online = hub.HubRepository(repository_id)
        return _repacking(online, file, name, wanted_tensors) if file else recipe(online)
    except Unreachable:
        with suppress(LoadError):  # An incomplete download: the network is the real trouble.
            if file and (stored := hub.downloaded_gguf(repository_id, file)):
                return _repacking(stored, file, name, wanted_tensors)
            if not file and (downloaded := hub.downloaded_copy(name)):
                return recipe(downloaded)
        raise


def _repacking(repository: GgufRepository, file: str, name: str, wanted_tensors: WantedTensors) -> Recipe:
    from pyweb.weights.gguf.convert import Repacking  # The gguf library is slow to import.

    return Repacking(repository, file, name, wanted_tensors)


def _check_not_gguf(repository: Repository, form: str) -> None:
    if (files := listing(repository)) and not any(name.endswith(".safetensors") for name in repository.files):
        raise LoadError(f"{repository.name} holds GGUF files. Name one, as {form}: {files}.")


def _holds_pack(repository: Repository) -> bool:
    if MANIFEST not in repository.files:
        return False
    # Without a checkpoint's weights beside it, a manifest that is not ours is best reported as a broken pack.
    if not any(name.startswith("model.safetensors") for name in repository.files):
        return True
    file = map_file(repository.fetch([MANIFEST]) / MANIFEST)
    return file.size <= MOST_BYTES and is_manifest(file.read())


def cached_pack(source: str | Path, quant: str, wanted_tensors: WantedTensors, progress: Progress) -> Path:
    """The folder of a whole pack of `source`."""
    with _reading():
        source = identify(source)
        found = find(source, quant, wanted_tensors)
    if isinstance(found, Path):
        return found
    path = cache.pack_path(str(source), found.revision, found.quant, found.maker)
    if not cache.is_whole(path):
        with locked(path, lambda: progress("wait", 0, 1)):
            if not cache.is_whole(path):  # Whoever held the lock may have made it.
                if isinstance(found, Copy):
                    found.earlier = path
                replace(path, lambda draft: found.write(draft, progress), resumable=isinstance(found, Copy))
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
        source = identify(source)
        found = find_calibrated(source, wanted_tensors, calibrate) if calibrate else find(source, quant, wanted_tensors)
    recipe = Copy.from_folder(found) if isinstance(found, Path) else found

    def write(draft: Path) -> None:
        recipe.write(draft, progress)
        _check_replaceable(out)  # Minutes may have passed.

    with locked(out, lambda: progress("wait", 0, 1)):
        replace(out, write)
    return out


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from error


def _check_replaceable(out: Path) -> None:
    """Only an empty folder, or a pack with nothing else in it, may be replaced."""
    if not out.exists():
        return
    if not out.is_dir():
        raise BadArgument(f"{out} is a file. Name a new folder for the pack.")
    if out == Path.cwd().resolve() or out.is_mount():
        raise BadArgument(f"{out} is the current folder or a mount point. Name a new folder inside it for the pack.")
    try:
        own = {MANIFEST, *read_manifest(out).files}
    except Error:
        own = set()
    if other := next((name for name in file_names(out) if name not in own), None):
        raise BadArgument(f"{out} holds {other}, which is no part of a pack. Name a new or empty folder.")
