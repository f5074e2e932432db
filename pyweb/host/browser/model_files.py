"""The Python side of static/pyweb-model-files.js: ranges of a model's files, and storage for the converted pack."""

import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urljoin

import js
from pyodide.ffi import JsException, JsProxy, to_js

from pyweb.errors import BadArgument, LoadError
from pyweb.host.browser.fetch import ArrayBlob
from pyweb.host.browser.scripts import import_script, site
from pyweb.host.protocols import Blob


class HttpError(LoadError):
    def __init__(self, url: str, error: Any) -> None:
        self.url, self.reason = url, str(error.message).rstrip(".")
        self.status: int = getattr(error, "status", 0)
        self.code: str = getattr(error, "kind", "")
        """The Hub's own code for the error, or `Unreachable`, `NoRanges` or `Changed`."""
        super().__init__(f"cannot load {url}: {self.reason}")


@dataclass(frozen=True)
class ModelFile:
    source: Any
    """A URL, or a JavaScript `File`."""
    size: int
    version: str = ""
    """Changes when the file does. Each answer from a URL is checked against it."""
    token: str | None = field(default=None, repr=False)

    async def read(
        self, start: int = 0, stop: int | None = None, on_bytes: Callable[[int], object] | None = None
    ) -> ArrayBlob:
        options = {"start": start, "stop": stop, "size": self.size, "version": self.version, "token": self.token}
        return ArrayBlob(await _request("read", self.source, on_bytes, **options))


def absolute_url(location: str) -> str:
    return urljoin(site().root, location)


async def download(url: str, most_bytes: int, token: str | None) -> ArrayBlob:
    return ArrayBlob(await _request("read", url, None, mostBytes=most_bytes, token=token))


async def describe(url: str) -> ModelFile | None:
    """Returns None if there is no such file."""
    found = await _request("describe", url)
    return ModelFile(url, int(found.size), found.version) if found else None


async def picked_files(choice: Any) -> tuple[str, dict[str, ModelFile]]:
    """The name of the folder that was picked, if any, and the files by their paths inside it."""
    chosen = choice if isinstance(choice, list | tuple) else [choice]
    if not all(isinstance(each, JsProxy) or isinstance(getattr(each, "data", None), bytes) for each in chosen):
        raise BadArgument(f"a model is named by a Hub id, a URL, or files that were picked, not by {choice!r:.80}")
    try:
        found = await (await _script()).pickedFiles(to_js([*map(_as_javascript, chosen)]))
    except JsException as error:
        raise BadArgument(error.message) from None
    return found.folder, {path: ModelFile(file, int(file.size), str(file.lastModified)) for path, file in found.files}


def _as_javascript(file: Any) -> Any:
    """Versions of a file are told apart by `lastModified`. A `pyweb.File` has none, so part of its hash stands in."""
    if isinstance(file, JsProxy):
        return file
    return js.File.new(to_js([file.data]), file.name, lastModified=int(hashlib.sha256(file.data).hexdigest()[:12], 16))


async def join(parts: Iterable[bytes | Blob]) -> ArrayBlob:
    return ArrayBlob((await _script()).join(to_js([*map(_array, parts)])))


async def sha256(blob: Blob) -> str:
    return str(await (await import_script("download.js")).hash(blob.handle))


async def without_merges(tokenizer: Blob) -> ArrayBlob | None:
    """A `tokenizer.json` with an empty list of merges, or None if it has none or is not JSON in UTF-8."""
    outline = (await import_script("tokenizer.js")).withoutMerges(tokenizer.handle)
    return ArrayBlob(outline) if outline else None


async def with_merges(outline: bytes, original: Blob) -> ArrayBlob:
    return ArrayBlob((await import_script("tokenizer.js")).withMerges(to_js(outline), original.handle))


async def stored_folders(prefix: str) -> list[str]:
    """The URLs that begin with `prefix`, the oldest first."""
    return [url for url in await (await import_script("storage.js")).storedUrls() if url.startswith(prefix)]


async def is_stored(folder: str, name: str) -> bool:
    return bool(await (await _script()).isStored(folder, name))


async def read_stored(folder: str, name: str) -> ArrayBlob | None:
    found = await (await _script()).readStored(folder, name)
    return ArrayBlob(found) if found else None


async def store(folder: str, name: str, data: bytes | Blob) -> str | None:
    """Returns None, or the reason why the file could not be stored."""
    problem: str | None = await (await _script()).store(folder, name, _array(data))
    return problem


async def delete_stored(folder: str, name: str | None = None) -> None:
    """Deletes one file, or the whole folder."""
    if name:
        await (await _script()).deleteFile(folder, name)
    else:
        await (await import_script("storage.js")).deleteStored(folder)


def _array(data: bytes | Blob) -> Any:
    return to_js(data) if isinstance(data, bytes) else data.handle


async def _script() -> Any:
    return await import_script("pyweb-model-files.js")


async def _request(function: str, source: Any, *arguments: object, **options: object) -> Any:
    """Cancelling the call ends its request."""
    script, request = await _script(), js.AbortController.new()
    try:
        return await getattr(script, function)(source, *arguments, signal=request.signal, **options)
    except JsException as error:
        raise HttpError(source if isinstance(source, str) else source.name, error) from None
    finally:
        request.abort()
