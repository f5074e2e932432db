"""Models on the Hugging Face Hub. `huggingface_hub` downloads them, so its login, settings and cache all apply."""

import errno
import glob
import re
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from pyweb.errors import Error, LoadError
from pyweb.host.native.download import BUSY_STATUSES, SERVER_ERRORS, back_off
from pyweb.host.native.files import Unreachable, WebPage, map_file, sha256_hex
from pyweb.host.protocols import Blob
from pyweb.host.text_io import is_web_page
from pyweb.results import Progress, no_progress
from pyweb.weights.gguf.blocks import Bytes
from pyweb.weights.local import LocalRepository, read_range

T = TypeVar("T")

_WEIGHTS = (".safetensors", ".gguf")
"""Only these files are large enough to be worth a request for their size, and a check of their hash."""
_DOWNLOAD_SETTINGS = {
    "HF_HUB_DISABLE_XET": True,  # A load is cancelled by an exception from its callback, which Xet ignores.
    "DOWNLOAD_CHUNK_SIZE": None,  # Otherwise the client reports progress, and resumes, only at every 10 MiB.
}
_USER_SETTINGS = {name: getattr(constants, name) for name in _DOWNLOAD_SETTINGS}


class HubRepository:
    """A repository at one commit, by default the newest. It is looked up once, so all files come from the same."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        request = partial(hub.HfApi().model_info, name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        with _translated_errors(name):
            # The client never retries this request. Our waits are short, since an earlier download may do instead.
            info = _retried(request, BUSY_STATUSES)
        self.revision = info.sha or revision or "main"
        self.files: Collection[str] = {sibling.rfilename for sibling in info.siblings or ()}
        self.needs_login = bool(info.gated or info.private)
        self._fetched: dict[str, Path] = {}

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> None:
        names = [name for name in names if name not in self._fetched]
        weights = {name: self._metadata(name) for name in names if name.endswith(_WEIGHTS)}
        done, total = 0, sum(file.size or 0 for file in weights.values())

        def on_bytes(name: str, arrived: int) -> None:
            if name in weights and (size := weights[name].size):
                if arrived > size:  # The client compares sizes only at the end, which may never come.
                    raise LoadError(f"{self._url(name)} is longer than its stated size; check any proxy, and try again")
                progress("download", done + arrived, total)

        for name in names:
            file = weights.get(name)
            self._fetched[name] = self._download(name, file.etag if file else None, partial(on_bytes, name))
            done += (file.size or 0) if file else 0

    def read(self, name: str) -> Blob:
        self.fetch([name])
        return map_file(self._fetched[name])

    def read_range(self, name: str, start: int, stop: int) -> Bytes:
        return read_range(self._fetched[name], start, stop)

    def download_range(self, name: str, start: int, stop: int) -> bytes:
        with _translated_errors(self.name, url := self._url(name)):
            return bytes(islice(chain.from_iterable(_ranged_read(url, start, stop)), stop - start))

    @contextmanager
    def stream(self, name: str, stop: int | None = None) -> Iterator[tuple[int, Iterator[bytes]]]:
        url, size = self._url(name), self._metadata(name).size or 0
        with _translated_errors(self.name, url), closing(_resuming_read(url, size, stop)) as chunks:
            yield size, chunks

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(self.name, name, revision=self.revision)

    def _metadata(self, name: str) -> hub.HfFileMetadata:
        with _translated_errors(self.name, url := self._url(name)):
            return hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=True)

    def _download(self, name: str, etag: str | None, on_bytes: Callable[[int], None]) -> Path:
        """The client checks no hash, so we do. A bad file is fetched once more, and deleted if it is still bad."""
        request = partial(hub.hf_hub_download, self.name, name, revision=self.revision, tqdm_class=_bar(on_bytes))
        for again in (False, True):
            with _translated_errors(self.name, self._url(name)), _download_settings():
                # The client waits out a rate limit by itself, but gives up at a server's error.
                path = Path(_retried(partial(request, force_download=again), SERVER_ERRORS))
                if (problem := _problem(path, etag)) is None:
                    return path
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise LoadError(f"{self._url(name)} {problem}; check the network and any proxy, then try again")


class Snapshot(LocalRepository):
    """One commit of a repository in the client's cache, for use without a network."""

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> None:
        for path in (self.folder / name for name in names if name.endswith(_WEIGHTS)):
            # Where the system has symbolic links, each file is a link to a blob that is named by its ETag.
            if path.is_symlink() and (problem := _problem(path, path.readlink().name)):
                raise LoadError(f"{path} {problem}; load the model with a network, which fetches it again")


def newest_snapshot(name: str, gguf: str | None, revision: str | None) -> Snapshot | None:
    """The latest download of a repository, or of one commit, that has this GGUF file or, given none, other weights."""
    patterns = [glob.escape(gguf)] if gguf else ["*config.json", "*.safetensors"]
    snapshots = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "snapshots").glob("*")
    wanted = (folder for folder in snapshots if revision in (None, folder.name))
    complete = [folder for folder in wanted if all(any(folder.glob(pattern)) for pattern in patterns)]
    newest = max(complete, key=lambda folder: folder.stat().st_mtime, default=None)
    return Snapshot(newest, name, newest.name, gguf) if newest else None


def _problem(path: Path, etag: str | None) -> str | None:
    """Says what is wrong with a download. A Git LFS file's ETag is its SHA-256 hash; other ETags are shorter."""
    with path.open("rb") as file:
        if is_web_page(file.read(256)):
            return "is a web page, not a model file"
    if etag and re.fullmatch("[0-9a-f]{64}", etag) and sha256_hex(path) != etag:
        return "does not match its SHA-256 hash"
    return None


def _retried(request: Callable[[], T], statuses: Collection[int]) -> T:
    for failures in count():
        try:
            result = request()
            break
        except errors.HfHubHTTPError as error:
            retry_after = error.response.headers.get("Retry-After", "")
            if error.response.status_code not in statuses or not back_off(retry_after, failures):
                raise
    return result


def _bar(on_bytes: Callable[[int], None]) -> type[tqdm]:
    """A tqdm class that draws nothing and calls `on_bytes`, since the client reports progress in no other way."""

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self.update(0)

        def update(self, n: float | None = 1) -> None:
            self.n += int(n or 0)
            on_bytes(self.n)

    return Bar


@contextmanager
def _download_settings() -> Iterator[None]:
    """The client takes these settings only as globals, so they are changed for the length of a download."""
    vars(constants).update(_DOWNLOAD_SETTINGS)
    try:
        yield
    finally:
        vars(constants).update(_USER_SETTINGS)


def _resuming_read(url: str, size: int, stop: int | None) -> Generator[bytes, None, None]:
    """Streams a file, which the client cannot. After a cut it asks for the rest, as long as each try brings bytes."""
    start, position = -1, 0
    while start < position < min(size, stop or size):
        start = position
        try:
            for chunk in _ranged_read(url, start, stop):
                position += len(chunk)
                yield chunk
        except Exception:  # Which exceptions mean a cut depends on the client's HTTP library.
            if position == start:
                raise


def _ranged_read(url: str, start: int, stop: int | None) -> Iterator[bytes]:
    """One request for the bytes from `start` on, with the client's login and its waits for a busy server."""
    headers = build_hf_headers() | {"Accept-Encoding": "identity"}
    if start or stop:
        headers["Range"] = f"bytes={start}-{stop - 1 if stop else ''}"
    options: dict[str, Any] = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    with http_stream_backoff("GET", url, headers=headers, retry_on_exceptions=(), **options) as response:
        hub.hf_raise_for_status(response)
        position = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        for chunk in response.iter_bytes():
            if not position and is_web_page(chunk):
                raise WebPage(url)
            if wanted := chunk[max(start - position, 0) :]:  # A server may ignore the range.
                yield wanted
            position += len(chunk)


@contextmanager
def _translated_errors(repository: str, url: str | None = None) -> Iterator[None]:
    """Turns the client's errors into ours. Until there is a file's `url`, the name may also be a misspelt folder."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # The client lets through the errors of its HTTP library, which varies with its version.
        raise _translate(error, repository, url) from error


def _translate(error: BaseException, repository: str, url: str | None) -> Error:
    if isinstance(error, errors.LocalEntryNotFoundError | ValueError) and error.__cause__:
        error = error.__cause__
    page = f"{constants.ENDPOINT}/{repository}"
    subject = url or f"{repository} is neither a folder here nor cached, and {page}"
    login = "log in with `hf auth login`"
    match error:
        case errors.GatedRepoError():
            return LoadError(f"{repository} is gated; accept its terms at {page} and {login}")
        case errors.RevisionNotFoundError():
            return LoadError(f"{repository} has no such revision; name a commit, tag or branch that {page} lists")
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            # The Hub answers alike for a private and a missing model, so as not to reveal private names.
            missing = f"{repository} is neither a folder here nor a model on the Hub"
            return LoadError(f"{missing}; check the spelling or, if it is private, {login}")
        case errors.HfHubHTTPError() if error.response.status_code == 401 and hub.get_token():
            return LoadError(f"{constants.ENDPOINT} refused your token for {repository}; correct HF_TOKEN, or {login}")
        case errors.HfHubHTTPError() if error.response.status_code == 429:
            return Unreachable(f"{subject} is rate-limited; wait five minutes, or {login} for a higher limit")
        case errors.HfHubHTTPError() if (status := error.response.status_code) in (401, 403, 404):
            return LoadError(f"{subject} answered with HTTP status {status}; check the spelling, or {login}")
        case errors.HfHubHTTPError():
            return Unreachable(f"{subject} answered with HTTP status {error.response.status_code}; try again later")
        case errors.OfflineModeIsEnabled():
            return Unreachable(f"{subject} is out of reach while HF_HUB_OFFLINE is set; unset it to download")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS):
            return LoadError(f"cannot write to {constants.HF_HUB_CACHE}: {error.strerror}; set HF_HOME to move it")
        case ValueError() | errors.FileMetadataError():
            return Unreachable(f"{subject} did not answer as the Hub does; check any proxy, or sign in to the network")
    reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return Unreachable(f"{subject} cannot be fetched: {reason}; check the network")
