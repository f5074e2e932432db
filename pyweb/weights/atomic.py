"""Makes a folder appear whole or not at all: it is written under a hidden name beside its place, then renamed."""

import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from pyweb.errors import LoadError
from pyweb.host.native.files import Unreachable

POLL_SECONDS = 0.1


def beside(target: Path, purpose: str) -> Path:
    return target.with_name(f".{target.name}.pyweb-{purpose}")


@contextmanager
def locked(target: Path, while_waiting: Callable[[], object]) -> Iterator[None]:
    """Keeps other threads and processes away from `target`. The system frees the lock of one that is killed."""
    path = beside(target, "lock")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path)
        while not _acquire(lock):
            while_waiting()
        try:
            _settle(target)
            yield
        finally:
            with suppress(OSError):  # Windows refuses, and there filelock removes the file itself.
                path.unlink()
            lock.release()
    except OSError as error:
        raise LoadError(
            f"Cannot write {target}: {error.strerror or error}. "
            "Free some space or choose another place; PYWEB_CACHE moves the cache."
        ) from error


def replace(target: Path, write: Callable[[Path], None], *, resumable: bool = False) -> None:
    """Puts what `write` makes in `target`'s place. Needs the lock. `write` may find an earlier attempt's files."""
    draft = beside(target, "draft")
    draft.mkdir(exist_ok=True)
    try:
        write(draft)
        if target.exists():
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
            pass  # Taking the lock does it.


def keep_only(folder: Path, names: Collection[str]) -> None:
    for name in file_names(folder):
        if name not in names:
            (folder / name).unlink()


def file_names(folder: Path) -> Iterator[str]:
    """Everything under a folder but folders, named as a manifest names it."""
    for path in folder.rglob("*"):
        if path.is_symlink() or not path.is_dir():
            yield path.relative_to(folder).as_posix()


def _acquire(lock: filelock.BaseFileLock) -> bool:
    try:
        lock.acquire(timeout=POLL_SECONDS)
    except filelock.Timeout:
        return False
    return True


def _settle(target: Path) -> None:
    """Ends a replacement. If it stopped between its two renames, the old folder comes back."""
    old = beside(target, "old")
    if old.exists():
        if target.exists():
            shutil.rmtree(old)
        else:
            old.rename(target)
