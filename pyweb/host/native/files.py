"""Files on disk: pyweb's own folders, hashes and mapped reads, and the errors of a failed download."""

import hashlib
import mmap
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from pyweb.errors import LoadError
from pyweb.host.protocols import Folder, MemoryBlob

OnBytes = Callable[[int], object] | None


class Unreachable(LoadError):
    """The network or the server failed, so a caller may fall back on a cached copy."""


class WebPage(LoadError):
    def __init__(self, url: str) -> None:
        super().__init__(f"{url} is a web page, not a model file; check the address, or sign in to the network")


def cache_root() -> Path:
    """pyweb's cache folder, which holds `packs/`, `runtime/` and `notes/`. It may not exist yet."""
    moved = os.environ.get("PYWEB_CACHE")
    return Path(moved).expanduser().absolute() if moved else platformdirs.user_cache_path("pyweb", appauthor=False)


def write_note(key: str, text: str) -> None:
    with suppress(OSError):
        _note(key).parent.mkdir(parents=True, exist_ok=True)
        _note(key).write_text(text, encoding="utf-8")


def read_note(key: str) -> str:
    try:
        return _note(key).read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""


def _note(key: str) -> Path:
    return cache_root() / "notes" / sha256_hex(key.encode())[:16]


def script_storage() -> Path:
    """A folder of the user's data for the running script, or for the working directory where there is no script."""
    script = Path(getattr(sys.modules["__main__"], "__file__", ".")).resolve()
    own = platformdirs.user_data_path("pyweb", appauthor=False) / f"{script.stem}-{sha256_hex(bytes(script))[:12]}"
    folder = Path(os.environ.get("PYWEB_STORAGE") or own).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise LoadError(f"cannot make {folder} ({error.strerror}); set PYWEB_STORAGE to another folder") from error
    return folder


def sha256_hex(content: bytes | bytearray | Path) -> str:
    """The SHA-256 hash of some bytes or of a file, in hexadecimal."""
    if isinstance(content, Path):
        with content.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(content).hexdigest()


def native_folder(location: str) -> Folder:
    if location.lower().startswith(("http://", "https://")):
        from pyweb.host.native.download import WebFolder  # Opening a local pack should not import urllib and ssl.

        return WebFolder(location.rstrip("/") + "/")
    return _DiskFolder(location)


def unreadable(path: object, error: OSError) -> LoadError:
    return LoadError(f"cannot read {path}: {error.strerror}; check the path and its permissions")


def map_file(path: Path) -> MemoryBlob:
    """Maps a file into memory, for as long as the blob or any slice of it lives."""
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size == 0:  # An empty file cannot be mapped.
                return MemoryBlob(memoryview(b""))
            return MemoryBlob(memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)))
    except OSError as error:
        raise unreadable(path, error) from error


@dataclass(frozen=True)
class _DiskFolder:
    location: str

    async def fetch(self, name: str, *, sha256: str | None = None, on_bytes: OnBytes = None) -> MemoryBlob:
        blob = map_file(Path(self.location, name))
        if on_bytes:
            on_bytes(blob.size)
        return blob
