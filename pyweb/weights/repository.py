"""Where a model's published files are: in a folder, or on the Hub (hub.py)."""

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from pyweb.results import Progress, no_progress
from pyweb.weights.pack import SETTINGS, TOKENIZER


class Repository(Protocol):
    name: str
    revision: str
    """Changes whenever the files do."""
    files: Collection[str]

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> Path:
        """A folder that holds at least these files."""


class LocalRepository:
    def __init__(self, folder: Path, name: str | None = None, revision: str | None = None) -> None:
        self._folder = folder
        self.name = name or folder.name
        self.files: Collection[str] = sorted(
            name for name in {*(path.name for path in folder.iterdir()), *SETTINGS} if (folder / name).is_file()
        )
        self.revision = revision or self._fingerprint()

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> Path:
        return self._folder

    def _fingerprint(self) -> str:
        """Hashing gigabytes at each load would be slow. A rewritten file has a new change time, even if backdated."""
        digest = hashlib.sha256()
        for name in self.files:
            path = self._folder / name
            if name in (*SETTINGS, TOKENIZER):
                digest.update(name.encode() + hashlib.sha256(path.read_bytes()).digest())
            elif ".safetensors" in name:
                stat = path.stat()
                digest.update(repr((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
        return digest.hexdigest()
