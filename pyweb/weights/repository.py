"""Where a GGUF model's file is, or its files if it has been split.

Where a model's published files are: in a folder, or on the Hub (hub.py).
"""

import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from pyweb.host.native.files import map_file
from pyweb.results import Progress, no_progress
from pyweb.weights.pack import SETTINGS, TOKENIZER, most_bytes
from pyweb.weights.parsing import plain_text, read_limited


class Repository(Protocol):
    name: str
    revision: str
    """Changes whenever the files do."""
    files: Collection[str]

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> Path:
        """A folder that holds at least these files."""


def read_text(repository: Repository, name: str) -> str:
    where = f"{repository.name}/{name}"
    return plain_text(read_limited(map_file(repository.fetch([name]) / name), where, most_bytes(name)), where)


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
                data = read_limited(map_file(path), str(path), most_bytes(name))
                digest.update(name.encode() + hashlib.sha256(data).digest())
            elif ".safetensors" in name:
                stat = path.stat()
                digest.update(repr((name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode())
        return digest.hexdigest()


MAGIC = b"GGUF"
CHUNK_BYTES = 1 << 20
MOST_LISTED = 30


class GgufRepository(Repository, Protocol):
    def stream(self, name: str) -> AbstractContextManager[tuple[int, Iterator[bytes]]]:
        """A file's size, and its bytes from the start. Those that are not asked for are not fetched."""


def is_gguf(path: Path) -> bool:
    """By its name or, since some programs store their models under a hash, by its first bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(len(MAGIC)) == MAGIC


def listing(repository: Repository) -> str:
    """Its GGUF models, for an error's message."""
    names = sorted({parts(name)[0] for name in repository.files if name.endswith(".gguf") and name.isprintable()})
    return ", ".join(names[:MOST_LISTED] + ["…"] * (len(names) > MOST_LISTED))


def parts(file: str) -> list[str]:
    """All the files of the model that this one belongs to, as `llama-gguf-split` names them."""
    if match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", file):
        return [f"{match[1]}-{part + 1:05}-of-{match[2]}.gguf" for part in range(int(match[2]))] or [file]
    return [file]


class LocalGguf:
    """Only the parts of `file`: whatever else lies in its folder is not ours to read."""

    def __init__(self, folder: Path, file: str, revision: str | None = None) -> None:
        self._folder = folder
        self.name = str(folder)
        self.files: Collection[str] = [name for name in parts(file) if (folder / name).is_file()]
        # Hashing gigabytes at each load would be slow. A rewritten file has a new change time, even if backdated.
        stats = [(folder / name).stat() for name in self.files]
        self.revision = revision or repr([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> Path:
        return self._folder

    @contextmanager
    def stream(self, name: str) -> Iterator[tuple[int, Iterator[bytes]]]:
        path = self._folder / name
        with path.open("rb") as file:
            yield path.stat().st_size, iter(lambda: file.read(CHUNK_BYTES), b"")
