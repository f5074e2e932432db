"""Copies a pack, and verifies packs on disk. Native only."""

import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from pyweb.host.native.files import map_file, sha256_hex
from pyweb.host.protocols import Blob
from pyweb.results import Progress
from pyweb.weights.atomic import keep_only
from pyweb.weights.manifest import MANIFEST, File, Manifest, parse_manifest
from pyweb.weights.parsing import damaged, read_limited
from pyweb.weights.repository import Repository
from pyweb.weights.writer import write_file

_Fetch = Callable[[str, str | None, Callable[[int], object]], Blob]
"""Takes a file's name, its hash and a callback for the count of bytes received, and returns the file."""


class PackCopy:
    """Copies a pack from a URL, the Hub or a folder. The constructor fetches and checks the manifest."""

    converter = "copy"

    def __init__(self, location: str, fetch: _Fetch, stage: str = "download") -> None:
        self._location = location.rstrip("/")
        self._fetch = fetch
        self._stage = stage
        where = f"{self._location}/{MANIFEST}"
        self._manifest_bytes = read_limited(fetch(MANIFEST, None, lambda arrived: None), where)
        self._manifest = parse_manifest(self._manifest_bytes, where)
        self.quant = self._manifest.quant
        self.revision = sha256_hex(self._manifest_bytes)
        self.earlier: Path | None = None
        """The folder of a damaged earlier copy, whose intact files need not be fetched again."""

    @classmethod
    def from_url(cls, url: str) -> Self:
        from pyweb.host.native.download import WebFolder  # Opening a cached pack should not import urllib and ssl.

        return cls(url, WebFolder(url.rstrip("/") + "/").fetch_blocking)

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        return cls(str(folder), lambda name, sha256, on_bytes: map_file(folder / name), "copy")

    @classmethod
    def from_repository(cls, repository: Repository) -> Self:
        def fetch(name: str, sha256: str | None, on_bytes: Callable[[int], object]) -> Blob:
            repository.fetch([name], lambda stage, done, total: on_bytes(done))
            return repository.read(name)

        return cls(repository.name, fetch)

    def write(self, folder: Path, progress: Progress) -> None:
        """Copies the files, except those that an interrupted copy already left in `folder`."""
        files = self._manifest.files
        keep_only(folder, files)
        done, total = 0, self._manifest.size

        def on_bytes(arrived: int) -> None:
            progress(self._stage, min(done + arrived, total), total)

        for name, file in files.items():
            if self.earlier and _matches(self.earlier / name, file):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(self.earlier / name, folder / name)
            elif not _matches(folder / name, file):
                write_file(folder / name, self._fetch(name, file.sha256, on_bytes).handle)
                if not _matches(folder / name, file):
                    raise damaged(f"{self._location}/{name}", "it does not match its SHA-256 hash")
            done += file.size
            on_bytes(0)
        write_file(folder / MANIFEST, self._manifest_bytes)


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    return parse_manifest(read_limited(map_file(path), str(path)), str(path))


def check_files(folder: Path, manifest: Manifest) -> None:
    """Hashes every file, on all cores: a flipped bit in a weight would otherwise be a silently worse model."""
    with ThreadPoolExecutor() as pool:
        intact = pool.map(lambda name: _matches(folder / name, manifest.files[name]), manifest.files)
        if bad := [name for name, matches in zip(manifest.files, intact, strict=True) if not matches]:
            raise damaged(str(folder / bad[0]), "it is missing or unreadable, or does not match its SHA-256 hash")


def _matches(path: Path, file: File) -> bool:
    try:
        return path.stat().st_size == file.size and sha256_hex(path) == file.sha256
    except OSError:
        return False
