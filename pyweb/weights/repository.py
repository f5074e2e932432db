"""A model's published files behind one interface, whether they are in a folder, on the Hub or in a tab's reach."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from pyweb.errors import LoadError
from pyweb.host.protocols import Blob
from pyweb.results import Progress, no_progress
from pyweb.weights.gguf.blocks import Bytes
from pyweb.weights.pack import max_bytes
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

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> None:
        """Readies these files for `read_range`. Natively that downloads them."""

    def read(self, name: str) -> Blob: ...

    def read_range(self, name: str, start: int, stop: int) -> Bytes: ...

    def stream(self, name: str, stop: int | None = None) -> AbstractContextManager[tuple[int, Iterator[bytes]]]:
        """Gives a file's size and its bytes in chunks, so that a header can be read without fetching the rest.

        `stop` says that no more bytes than that will be read.
        """


def read_text(repository: Repository, name: str) -> str:
    where = f"{repository.name}/{name}"
    return plain_text(read_limited(repository.read(name), where, max_bytes(name)), where)


def gguf_listing(repository: Repository) -> str:
    """The names of a repository's GGUF models, for an error message."""
    names = sorted({gguf_parts(name)[0] for name in repository.files if name.endswith(".gguf") and name.isprintable()})
    return ", ".join(names[:_MAX_LISTED] + ["…"] * (len(names) > _MAX_LISTED))


def check_not_gguf(repository: Repository, form: str) -> None:
    """Refuses a repository of GGUF files, of which one must be named, in the `form` that is given."""
    if (files := gguf_listing(repository)) and not any(name.endswith(".safetensors") for name in repository.files):
        raise LoadError(f"{repository.name} holds GGUF files; name one, as {form}: {files}")


def gguf_parts(file: str) -> list[str]:
    """All the files of the model that `file` belongs to, as `llama-gguf-split` names them."""
    if match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", file):
        return [f"{match[1]}-{part + 1:05}-of-{match[2]}.gguf" for part in range(int(match[2]))] or [file]
    return [file]
