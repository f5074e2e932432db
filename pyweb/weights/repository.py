"""A model's published files behind one interface, whether they are in a folder or on the Hub (hub.py)."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol

from pyweb.host.native.files import map_file, sha256_hex, unreadable
from pyweb.results import Progress, no_progress
from pyweb.weights.pack import SETTINGS, TOKENIZER, max_bytes
from pyweb.weights.parsing import plain_text, read_limited
from pyweb.weights.pooling import DENSE_FOLDERS

GGUF_MAGIC = b"GGUF"
ADAPTER_CONFIG = "adapter_config.json"
DENSE_WEIGHTS = {folder: f"{folder}/model.safetensors" for folder in DENSE_FOLDERS}
_MAX_LISTED = 30


class Repository(Protocol):
    name: str
    revision: str
    """Changes whenever the files do, and so is part of the cache's key."""
    files: Collection[str]

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> Path:
        """Returns a folder that holds at least these files, after downloading them if need be."""

    def stream(self, name: str, stop: int | None = None) -> AbstractContextManager[tuple[int, Iterator[bytes]]]:
        """Gives a file's size and its bytes in chunks, so that a header can be read without fetching the rest.

        `stop` says that no more bytes than that will be read.
        """


class LocalRepository:
    """A folder. Given a `gguf` file's name, it holds only that model's parts, whatever else lies beside them."""

    def __init__(self, folder: Path, name: str, revision: str | None = None, gguf: str | None = None) -> None:
        self.folder, self.name = folder, name
        names = (
            gguf_parts(gguf)
            if gguf
            else sorted({*(path.name for path in folder.iterdir()), *SETTINGS, *DENSE_WEIGHTS.values()})
        )
        self.files: Collection[str] = [name for name in names if (folder / name).is_file()]
        self.revision = revision or (repr([*map(self._stamp, self.files)]) if gguf else self._fingerprint())

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> Path:
        return self.folder

    @contextmanager
    def stream(self, name: str, stop: int | None = None) -> Iterator[tuple[int, Iterator[bytes]]]:
        try:
            with (path := self.folder / name).open("rb") as file:
                yield path.stat().st_size, iter(lambda: file.read(1 << 20), b"")
        except OSError as error:
            raise unreadable(path, error) from error

    def _stamp(self, name: str) -> tuple[int, int, int]:
        """Stands in for a hash of weights, which is slow. A rewritten file has a new ctime, even if it is backdated."""
        stat = (self.folder / name).stat()
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns

    def _fingerprint(self) -> str:
        summary = b""
        for name in self.files:
            if name in (*SETTINGS, TOKENIZER, ADAPTER_CONFIG):
                data = read_limited(map_file(self.folder / name), str(self.folder / name), max_bytes(name))
                summary += name.encode() + bytes.fromhex(sha256_hex(data))
            elif ".safetensors" in name:
                summary += repr((name, *self._stamp(name))).encode()
        return sha256_hex(summary)


def read_text(repository: Repository, name: str) -> str:
    where = f"{repository.name}/{name}"
    return plain_text(read_limited(map_file(repository.fetch([name]) / name), where, max_bytes(name)), where)


def is_gguf(path: Path) -> bool:
    """Tells a GGUF file by its suffix or, since some programs store models under a hash, by its first bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


def gguf_listing(repository: Repository) -> str:
    """The names of a repository's GGUF models, for an error message."""
    names = sorted({gguf_parts(name)[0] for name in repository.files if name.endswith(".gguf") and name.isprintable()})
    return ", ".join(names[:_MAX_LISTED] + ["…"] * (len(names) > _MAX_LISTED))


def gguf_parts(file: str) -> list[str]:
    """All the files of the model that `file` belongs to, as `llama-gguf-split` names them."""
    if match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", file):
        return [f"{match[1]}-{part + 1:05}-of-{match[2]}.gguf" for part in range(int(match[2]))] or [file]
    return [file]
