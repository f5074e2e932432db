"""A model's files in a folder. Native only."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from pyweb.host.native.files import map_file, sha256_hex, unreadable
from pyweb.host.protocols import Blob
from pyweb.results import Progress, no_progress
from pyweb.weights.gguf.blocks import Bytes
from pyweb.weights.pack import SETTINGS, TOKENIZER, max_bytes
from pyweb.weights.parsing import check_size, damaged
from pyweb.weights.repository import ADAPTER_CONFIG, DENSE_WEIGHTS, GGUF_MAGIC, gguf_parts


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

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> None:
        pass

    def read(self, name: str) -> Blob:
        return map_file(self.folder / name)

    def read_range(self, name: str, start: int, stop: int) -> Bytes:
        return read_range(self.folder / name, start, stop)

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
                path = self.folder / name
                check_size(path.stat().st_size, str(path), max_bytes(name))
                summary += name.encode() + bytes.fromhex(sha256_hex(path))
            elif ".safetensors" in name:
                summary += repr((name, *self._stamp(name))).encode()
        return sha256_hex(summary)


def read_range(path: Path, start: int, stop: int) -> Bytes:
    """Reads part of a file. Mapping it instead would make the whole checkpoint count as resident memory."""
    try:
        data = np.fromfile(path, np.uint8, stop - start, offset=start)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(data) != stop - start:
        raise damaged(str(path), "it shrank while it was read")
    return data


def is_gguf(path: Path) -> bool:
    """Tells a GGUF file by its suffix or, since some programs store models under a hash, by its first bytes."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix == ".gguf" or file.read(len(GGUF_MAGIC)) == GGUF_MAGIC
