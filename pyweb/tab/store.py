"""A converted model in the browser's storage: a pack, and a record from which an unfinished conversion resumes."""

import asyncio
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple
from typing import Any, Self
from urllib.parse import quote

from pyweb.errors import LoadError
from pyweb.host.browser import model_files
from pyweb.host.protocols import Blob
from pyweb.tab.address import converted_prefix
from pyweb.weights import gguf
from pyweb.weights.convert import CONVERTER_VERSION
from pyweb.weights.manifest import MANIFEST, File, Manifest

_RECORD = "conversion.json"
"""static/storage.js reads it too."""
_CONVERTERS = (f"-v{CONVERTER_VERSION}/", f"-{gguf.CONVERTER}/")
_LOG = logging.getLogger("pyweb")


class StoredConversion:
    """One version of a model in one format, as a `Folder`. It is a whole pack once it has its manifest."""

    def __init__(self, location: str) -> None:
        self.location = location
        self.shards: dict[int, File] = {}
        """The shards that are stored already, by their index."""
        self._marks: list[str] = []
        """The names of the empty files by which `newest` finds this pack."""
        self._description: dict[str, Any] = {}
        self._cannot_store = False

    @classmethod
    async def newest(cls, source: str, revision: str, quant: str) -> Self | None:
        """The whole pack that was last made for these arguments. Finding it needs no network."""
        for location in reversed(await model_files.stored_folders(converted_prefix(source))):
            store = cls(location)
            if location.endswith(_CONVERTERS) and await store._has(_mark(revision, quant)) and await store.is_whole():
                return store
        return None

    async def is_whole(self) -> bool:
        return await self._has(MANIFEST)

    async def mark_for(self, revisions: set[str], quants: set[str]) -> None:
        """Lets `newest` find this pack by any of these. A new pack's marks are written when its conversion begins."""
        self._marks = [_mark(revision, quant) for revision in sorted(revisions) for quant in sorted(quants)]
        if await self.is_whole():
            await self._put_marks()

    async def fetch(
        self, name: str, *, sha256: str | None = None, on_bytes: Callable[[int], object] | None = None
    ) -> Blob:
        blob = await model_files.read_stored(self.location, name)
        if blob and (not sha256 or await model_files.sha256(blob) == sha256):
            return blob
        await model_files.delete_stored(self.location, MANIFEST)  # The next load then resumes, and mends it.
        raise LoadError("part of this browser's copy of the model is missing or damaged; load it again to mend that")

    async def begin(self, description: dict[str, Any]) -> None:
        self._description = description
        with suppress(LoadError, ValueError, KeyError, TypeError):  # Without a record it starts afresh.
            recorded = json.loads((await self.fetch(_RECORD)).read())["shards"]
            self.shards = {index: File(size, digest) for index, size, digest in recorded}
        await self._put_record()
        await self._put_marks()

    async def put(self, name: str, data: bytes | Blob) -> None:
        if self._cannot_store:
            return
        problem = await model_files.store(self.location, name, data)
        if problem and not self._cannot_store:
            self._cannot_store = True
            if self._description:
                text = "The browser cannot keep %s: %s. It loads anyway, and downloads again next time."
                _LOG.warning(text, self._description["name"], problem)

    async def put_shard(self, index: int, name: str, file: File, data: Blob) -> None:
        await self.put(name, data)
        self.shards[index] = file
        await self._put_record()

    async def finish(self, manifest: Manifest) -> None:
        """Stores the manifest, and deletes the versions that this one replaces."""
        # The visitor, or another tab with a newer version, may have deleted some of the files meanwhile.
        if not all(await asyncio.gather(*map(self._has, manifest.files))):
            return
        await self._put_marks()
        await self.put(MANIFEST, manifest.encode())
        if self._cannot_store:
            return
        for location in await model_files.stored_folders(self.location.rstrip("/").rpartition("/")[0] + "/"):
            other = StoredConversion(location)
            if location != self.location and any([await other._has(mark) for mark in self._marks]):
                await model_files.delete_stored(location)

    async def _has(self, name: str) -> bool:
        return await model_files.is_stored(self.location, name)

    async def _put_marks(self) -> None:
        for mark in self._marks:
            await self.put(mark, b"")

    async def _put_record(self) -> None:
        shards = [(index, *astuple(file)) for index, file in self.shards.items()]
        await self.put(_RECORD, json.dumps(self._description | {"shards": shards}).encode())


def _mark(revision: str, quant: str) -> str:
    """The name of an empty file in a pack's folder, which says that `load` with these arguments gives that pack."""
    return f"for/{quant}@{quote(revision, safe='')}"
