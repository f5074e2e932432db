"""Downloads a large file into the Hub client's cache so that it can resume: the client's own download starts afresh."""

import hashlib
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import filelock
import huggingface_hub as hub
from huggingface_hub import constants
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]


def fetch_blob(url: str, blob: Path, size: int, on_bytes: Callable[[int], None]) -> None:
    """Makes `blob`, which is named by its SHA-256, unless what arrives has another hash."""
    partial = blob.with_name(f"{blob.name}.pyweb.incomplete")
    partial.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(blob.parents[2] / ".locks" / blob.parents[1].name / f"{blob.name}.lock"):
        if blob.exists():
            return
        partial.touch()
        while (before := partial.stat().st_size) < size:
            try:
                _append(url, partial, on_bytes)
            except Exception as error:  # which ones mean a cut depends on the client's HTTP library
                if isinstance(error, OSError) or partial.stat().st_size <= before:
                    raise
            if partial.stat().st_size <= before:
                break
        with partial.open("rb") as file:
            whole = hashlib.file_digest(file, "sha256").hexdigest() == blob.name
        if whole:
            partial.replace(blob)
        else:
            partial.unlink()


def _append(url: str, partial: Path, on_bytes: Callable[[int], None]) -> None:
    with partial.open("ab") as file:
        headers = build_hf_headers() | {"Accept-Encoding": "identity"}
        headers |= {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
        options: dict[str, Any] = {"follow_redirects": True, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
        with hub.get_session().stream("GET", url, headers=headers, **options) as response:
            hub.hf_raise_for_status(response)
            if response.status_code != HTTPStatus.PARTIAL_CONTENT:
                file.truncate(file.seek(0))
            for chunk in response.iter_bytes():
                file.write(chunk)
                on_bytes(file.tell())
