"""Makes a folder appear whole or not at all: it is written under a hidden name beside its place, then renamed."""

import os
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from pyweb.errors import LoadError
from pyweb.host.native.files import Unreachable, cache_root

LEFT_BY_FILE_MANAGERS = (".DS_Store", "Thumbs.db", "desktop.ini")
"""Files that nobody put in a folder on purpose, so they may be deleted with it."""


def is_fixed(folder: Path) -> bool:
    """Whether a folder cannot be replaced, since it is a mount point or holds the current folder."""
    return Path.cwd().resolve().is_relative_to(folder) or os.path.ismount(folder)


def beside(target: Path, purpose: str) -> Path:
    """The hidden path next to `target` for its lock, its draft or its old version."""
    return target.with_name(f".{target.name}.pyweb-{purpose}")


@contextmanager
def locked(target: Path, while_waiting: Callable[[], object]) -> Iterator[None]:
    """Locks `target` against other threads and processes. The system frees the lock if its holder is killed."""
    path = beside(target, "lock")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path)
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.1)
            except filelock.Timeout:
                while_waiting()
        try:
            _settle(target)
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and there filelock removes the file itself.
                path.unlink()
            lock.release()
    except OSError as error:
        cause = f"cannot write {target}: {error.strerror or error}"
        way_out = "move the cache with PYWEB_CACHE" if target.is_relative_to(cache_root()) else "choose another place"
        raise LoadError(f"{cause}; free some space or {way_out}") from error


def replace(target: Path, write: Callable[[Path], None], *, resumable: bool = False) -> None:
    """Has `write` fill a draft folder, which then takes `target`'s place. The caller must hold the lock.

    The draft may hold files of a killed attempt. If `resumable`, it also outlasts a cancel or a network failure.
    """
    draft = beside(target, "draft")
    draft.mkdir(exist_ok=True)
    try:
        write(draft)
        if target.exists():
            shutil.copymode(target, draft)
            target.rename(beside(target, "old"))
        draft.rename(target)
    except BaseException as error:
        interrupted = isinstance(error, Unreachable) or not isinstance(error, Exception)
        if not (resumable and interrupted):
            shutil.rmtree(draft, ignore_errors=True)
        raise
    finally:
        _settle(target)


def recover(target: Path) -> None:
    """Brings back a folder whose replacement was killed between its two renames."""
    if not target.exists() and beside(target, "old").exists():
        with locked(target, lambda: None):
            pass  # Taking the lock restores the folder.


def keep_only(folder: Path, names: Collection[str]) -> None:
    for name in file_names(folder):
        if name not in names:
            (folder / name).unlink()


def file_names(folder: Path) -> Iterator[str]:
    """The files and links under a folder, as relative paths with forward slashes."""
    for path in folder.rglob("*"):
        if path.is_symlink() or not path.is_dir():
            yield path.relative_to(folder).as_posix()


def _settle(target: Path) -> None:
    """Deletes the old version after a replacement, or restores it if that stopped between its two renames."""
    old = beside(target, "old")
    if old.exists() and target.exists():
        shutil.rmtree(old)
    elif old.exists():
        old.rename(target)
