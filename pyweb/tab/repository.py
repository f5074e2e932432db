"""A model's files as a tab reaches them: on the Hub, under a URL, or picked by the visitor.

The readers in weights/ block, and a tab cannot wait for the network inside a call. So they are given only what has been
fetched. When they ask for more, they are stopped, the bytes are fetched, and they start again.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import numpy as np

from pyweb.errors import LoadError
from pyweb.host.browser import model_files
from pyweb.host.browser.model_files import HttpError, ModelFile
from pyweb.host.protocols import Blob
from pyweb.results import Progress, no_progress
from pyweb.weights.gguf.blocks import Bytes
from pyweb.weights.manifest import SHARD_BYTES
from pyweb.weights.pack import TOKENIZER, max_bytes
from pyweb.weights.parsing import check_size, damaged

T = TypeVar("T")

_FIRST_HEADER_BYTES = 1 << 18
"""How much is fetched of a header whose size is not known. It is then tripled until it is enough."""


async def together(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but the first failure cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()


class _NotFetched(Exception):
    def __init__(self, fetch: Callable[[], Awaitable[object]]) -> None:
        self.fetch = fetch


class TabRepository:
    def __init__(
        self, name: str, revision: str, files: Mapping[str, ModelFile], explain: Callable[[HttpError], LoadError]
    ) -> None:
        """`explain` turns a failed request into an error for the user."""
        self.name, self.revision, self._files, self._explain = name, revision, files, explain
        self.files: Collection[str] = files.keys()
        self._whole: dict[str, Blob] = {}
        self._ranges: dict[tuple[str, int, int], Blob] = {}
        self._beginnings: defaultdict[str, list[Blob]] = defaultdict(list)
        self._original_tokenizer: Blob | None = None

    def size(self, name: str) -> int:
        return self._files[name].size

    async def run(self, reader: Callable[[], T]) -> T:
        while True:
            try:
                return reader()
            except _NotFetched as missing:
                fetch = missing.fetch
            await fetch()

    async def download(
        self, name: str, start: int = 0, stop: int | None = None, on_bytes: Callable[[int], object] | None = None
    ) -> Blob:
        """A range of a file or, with no `stop`, all of it. `on_bytes` is told the size of each part that arrives."""
        try:
            return await self._files[name].read(start, stop, on_bytes)
        except HttpError as error:
            raise self._explain(error) from None

    async def prefetch(self, names: Iterable[str]) -> None:
        """Fetches these small files in parallel, skipping any that the repository lacks."""
        await together(self._fetch_whole(name) for name in names if name in self.files and name not in self._whole)

    async def whole_tokenizer(self, definition: bytes) -> Blob:
        """The readers get a `tokenizer.json` without its merges, which would fill the heap. This puts them back."""
        if self._original_tokenizer is None:
            return await model_files.join([definition])
        if definition == self._whole[TOKENIZER].read():
            return self._original_tokenizer
        return await model_files.with_merges(definition, self._original_tokenizer)

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> None:
        """Does nothing, since weights are fetched later, as they are converted."""

    def read(self, name: str) -> Blob:
        if name not in self._whole:
            raise _NotFetched(partial(self._fetch_whole, name))
        return self._whole[name]

    def read_range(self, name: str, start: int, stop: int) -> Bytes:
        async def fetch() -> None:
            self._ranges[name, start, stop] = await self.download(name, start, stop)

        if (name, start, stop) not in self._ranges:
            raise _NotFetched(fetch)
        return np.frombuffer(self._ranges[name, start, stop].read(), np.uint8)

    @contextmanager
    def stream(self, name: str, stop: int | None = None) -> Iterator[tuple[int, Iterator[bytes]]]:
        size, parts = self.size(name), self._beginnings[name]
        fetched = sum(part.size for part in parts)

        async def fetch() -> None:
            parts.append(await self.download(name, fetched, min(stop or max(3 * fetched, _FIRST_HEADER_BYTES), size)))

        def chunks() -> Iterator[bytes]:
            yield from (part.read() for part in parts)
            if fetched < min(stop or size, size):
                raise _NotFetched(fetch)

        yield size, chunks()

    async def _fetch_whole(self, name: str) -> None:
        check_size(self.size(name), f"{self.name}/{name}", max_bytes(name))
        blob = await self.download(name)
        if name == TOKENIZER and (outline := await model_files.without_merges(blob)):
            self._original_tokenizer, blob = blob, outline
        self._whole[name] = blob


class PackFolder:
    """A repository that holds a pack, as a `Folder`. Nothing of it is stored."""

    def __init__(self, repository: TabRepository) -> None:
        self._repository, self.location = repository, repository.name

    async def fetch(
        self, name: str, *, sha256: str | None = None, on_bytes: Callable[[int], object] | None = None
    ) -> Blob:
        repository, where = self._repository, f"{self.location}/{name}"
        if name not in repository.files:
            raise damaged(where, "it is missing")
        check_size(repository.size(name), where, max(max_bytes(name), SHARD_BYTES))
        blob = await repository.download(name)
        if sha256 and await model_files.sha256(blob) != sha256:
            raise damaged(where, "it does not match its SHA-256 hash")
        return blob
