"""Models on the Hugging Face Hub. Its own client does the work, so its login, settings and cache all apply.

What went wrong at the Hub, in one line.

Downloads from the Hub that resume: its client's own start afresh, and cannot stop after a file's beginning.
"""

import errno
import glob
import hashlib
import re
from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]
from huggingface_hub.utils.tqdm import tqdm

from pyweb.errors import Error, LoadError
from pyweb.host.native.files import Unreachable, WebPage, is_web_page, waited_out
from pyweb.results import Progress, no_progress
from pyweb.weights.repository import LocalGguf, LocalRepository


@contextmanager
def explained(repository: str, url: str | None = None) -> Iterator[None]:
    """`url` is a file's. Without one, it is not known yet that the caller meant a Hub id rather than a folder."""
    try:
        yield
    except Error:
        raise
    except Exception as error:  # The client lets through the errors of its HTTP library, which varies with its version.
        raise _explain(error, repository, url) from error


def _explain(error: BaseException, repository: str, url: str | None) -> Error:
    if isinstance(error, errors.LocalEntryNotFoundError | ValueError) and error.__cause__:
        error = error.__cause__
    page = f"{constants.ENDPOINT}/{repository}"
    subject = url or f"{repository} is neither a folder here nor cached, and {page}"
    login = "log in with `hf auth login`"
    match error:
        case errors.GatedRepoError():
            return LoadError(f"{repository} is gated. Accept its terms at {page} and {login}.")
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            # The Hub answers alike for a private and a missing model, so as not to reveal private names.
            return LoadError(
                f"{repository} is neither a folder here nor a model on the Hub. "
                f"Check the spelling; if it is private, {login}."
            )
        case errors.HfHubHTTPError() if error.response.status_code == 401 and hub.get_token():
            return LoadError(f"{constants.ENDPOINT} refused your token for {repository}. Correct HF_TOKEN, or {login}.")
        case errors.HfHubHTTPError() if error.response.status_code == 429:
            return Unreachable(f"{subject} is rate-limited. Wait five minutes, or {login} for a higher limit.")
        case errors.HfHubHTTPError() if (status := error.response.status_code) in (401, 403, 404):
            return LoadError(f"{subject} answered with HTTP status {status}. Check the spelling, or {login}.")
        case errors.HfHubHTTPError():
            return Unreachable(f"{subject} answered with HTTP status {error.response.status_code}. Try again later.")
        case errors.OfflineModeIsEnabled():
            return Unreachable(f"{subject} is out of reach while HF_HUB_OFFLINE is set. Unset it to download.")
        case OSError(errno=errno.ENOSPC | errno.EDQUOT | errno.EACCES | errno.EROFS):
            return LoadError(f"Cannot write to {constants.HF_HUB_CACHE}: {error.strerror}. HF_HOME moves that folder.")
        case ValueError() | errors.FileMetadataError():
            return Unreachable(f"{subject} did not answer as the Hub does. Check any proxy, or sign in to the network.")
    reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
    return Unreachable(f"{subject} cannot be fetched: {reason}. Check the network.")


def fetch_blob(url: str, blob: Path, size: int, on_bytes: Callable[[int], None]) -> None:
    """Makes `blob` in the client's cache, where its name is its SHA-256, unless what arrives has another hash."""
    partial = blob.with_name(f"{blob.name}.pyweb.incomplete")
    partial.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(blob.parents[2] / ".locks" / blob.parents[1].name / f"{blob.name}.lock"):
        if blob.exists():
            return
        with partial.open("ab") as file, closing(read_chunks(url, file.tell(), size)) as chunks:
            for chunk in chunks:
                file.write(chunk)
                on_bytes(file.tell())
        if has_hash(partial, blob.name):
            partial.replace(blob)
        else:
            partial.unlink()


def has_hash(path: Path, sha256: str) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256


def read_chunks(url: str, position: int, size: int) -> Generator[bytes, None, None]:
    """A file's bytes from `position` on. The rest is asked for again for as long as that gains ground."""
    while (start := position) < size:
        try:
            for chunk in _request(url, start):
                yield chunk[: size - position]
                position += len(chunk)
                if position > size:
                    return
        except Exception:  # Which ones mean a cut depends on the client's HTTP library.
            if position == start:
                raise
        if position == start:
            return


def _request(url: str, start: int) -> Generator[bytes, None, None]:
    """With the client's login, and its waits for a rate limit or a busy server."""
    headers = build_hf_headers() | {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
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


WEIGHTS = (".safetensors", ".gguf")
"""Only these are large enough to be worth a request for their size, and a check of their hash."""
_SHA256 = re.compile("[0-9a-f]{64}")
"""A large file's ETag. One that is kept in git itself has a shorter one."""


class HubRepository:
    """A repository's newest revision. All its files come from that one commit."""

    def __init__(self, name: str) -> None:
        self.name = name
        with explained(name):
            info = _model_info(name)
        self.revision = info.sha or "main"
        self.files: Collection[str] = {sibling.rfilename for sibling in info.siblings or ()}

    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> Path:
        weights = {name: self._metadata(name) for name in names if name.endswith(WEIGHTS)}
        done, total = 0, sum(file.size or 0 for file in weights.values())

        def on_bytes(arrived: int) -> None:
            progress("download", min(done + arrived, total), total)

        for name in names:
            if file := weights.get(name):
                self._prefetch(name, file, on_bytes)
                path = self._download(name, file.etag, on_bytes)
                done += file.size or 0
            else:
                path = self._download(name, None, lambda arrived: None)
        return path.parents[name.count("/")]

    @contextmanager
    def stream(self, name: str) -> Iterator[tuple[int, Iterator[bytes]]]:
        url, size = self._url(name), self._metadata(name).size or 0
        with explained(self.name, url), closing(read_chunks(url, 0, size)) as chunks:
            yield size, chunks

    def _url(self, name: str) -> str:
        return hub.hf_hub_url(self.name, name, revision=self.revision)

    def _metadata(self, name: str) -> hub.HfFileMetadata:
        with explained(self.name, self._url(name)):
            return hub.get_hf_file_metadata(
                self._url(name), timeout=constants.HF_HUB_ETAG_TIMEOUT, retry_on_errors=True
            )

    def _prefetch(self, name: str, file: hub.HfFileMetadata, on_bytes: Callable[[int], None]) -> None:
        cached = hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        if not isinstance(cached, str) and file.size and file.etag and _SHA256.fullmatch(file.etag):
            with explained(self.name, self._url(name)):
                fetch_blob(self._url(name), _cache_folder(self.name) / "blobs" / file.etag, file.size, on_bytes)

    def _download(self, name: str, etag: str | None, on_bytes: Callable[[int], None]) -> Path:
        for again in (False, True):
            with explained(self.name, self._url(name)):
                options: dict[str, Any] = {"force_download": again, "tqdm_class": _silent_bar(on_bytes)}
                path = Path(hub.hf_hub_download(self.name, name, revision=self.revision, **options))
            if (problem := _problem(path, etag)) is None:
                return path
        path.resolve().unlink()
        path.unlink(missing_ok=True)
        raise LoadError(f"{self._url(name)} {problem}. Check the network and any proxy, then try again.")


class _Downloaded(LocalRepository):
    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> Path:
        return _checked(super().fetch(names), names)


class _DownloadedGguf(LocalGguf):
    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> Path:
        return _checked(super().fetch(names), names)


def downloaded_copy(name: str) -> LocalRepository | None:
    """What the Hub's client last stored of a repository, for when there is no network."""
    newest = _newest_snapshot(name, "tokenizer.json", "*.safetensors")
    return _Downloaded(newest, name, newest.name) if newest else None


def downloaded_gguf(name: str, file: str) -> LocalGguf | None:
    newest = _newest_snapshot(name, glob.escape(file))
    return _DownloadedGguf(newest, file, newest.name) if newest else None


def _model_info(name: str, failures: int = 0) -> hub.ModelInfo:
    """The client does not repeat this request. The wait is short, since an earlier download may do instead."""
    try:
        return hub.HfApi().model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.HfHubHTTPError as error:
        if not waited_out(error.response.status_code, error.response.headers.get("Retry-After", ""), failures):
            raise
    return _model_info(name, failures + 1)


def _checked(snapshot: Path, names: Sequence[str]) -> Path:
    """Where the system has links, a snapshot's file is one to a blob that is named by its ETag."""
    for path in (snapshot / name for name in names if name.endswith(WEIGHTS)):
        if path.is_symlink() and (problem := _problem(path, path.readlink().name)):
            raise LoadError(f"{path} {problem}. With a network, loading the model fetches it again.")
    return snapshot


def _cache_folder(name: str) -> Path:
    return Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}")


def _newest_snapshot(name: str, *patterns: str) -> Path | None:
    snapshots = _cache_folder(name) / "snapshots"
    complete = [folder for folder in snapshots.glob("*") if all(any(folder.glob(pattern)) for pattern in patterns)]
    return max(complete, key=lambda folder: folder.stat().st_mtime, default=None)


def _problem(path: Path, etag: str | None) -> str | None:
    with path.open("rb") as file:
        if is_web_page(file.read(256)):
            return "is a web page, not a model file"
    if etag and _SHA256.fullmatch(etag) and not has_hash(path, etag):
        return "does not match its SHA-256 hash"
    return None


def _silent_bar(on_bytes: Callable[[int], None]) -> type[tqdm]:
    """The client reports progress only to tqdm bars, and may drive two for one file: bytes received and written."""
    furthest = 0

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]
            self.update(0)

        def update(self, n: float | None = 1) -> None:
            nonlocal furthest
            self.n += int(n or 0)
            furthest = max(furthest, self.n)
            on_bytes(furthest)

    return Bar
