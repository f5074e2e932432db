"""Writes a site into a folder, whole or not at all, and replaces nothing but an earlier export."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from pyweb.errors import BadArgument, LoadError
from pyweb.results import Progress, no_progress
from pyweb.weights.atomic import file_names, locked, replace

RECORD = "pyweb-export.json"
"""The hash of every file that was written, by which the next export knows them for its own."""

_LEFT_BY_FILE_MANAGERS = (".DS_Store", "Thumbs.db")


def write_site(files: Mapping[str, Path | bytes], out: Path, progress: Progress = no_progress) -> int:
    """Returns how many bytes the site has."""
    out = out.expanduser().resolve()
    sizes = {name: len(file) if isinstance(file, bytes) else file.stat().st_size for name, file in files.items()}
    total = sum(sizes.values())

    def write(draft: Path) -> None:
        shutil.rmtree(draft)  # An export that was killed may have left other files.
        hashes, done = {}, 0
        for name, file in files.items():
            progress("copy", done, total)
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            if isinstance(file, bytes):
                (draft / name).write_bytes(file)
            else:
                shutil.copyfile(file, draft / name)
            hashes[name] = _sha256(draft / name)
            done += sizes[name]
        (draft / RECORD).write_text(json.dumps(hashes, indent=1))
        check_replaceable(out)

    with locked(out, lambda: progress("wait", 0, 1)):
        replace(out, write)
    return total


def check_replaceable(out: Path) -> None:
    """Only an empty folder may be replaced, or an export to which nobody has added or changed a file."""
    try:
        out = out.expanduser().resolve()
        if not out.exists():
            return
        if not out.is_dir():
            raise BadArgument(f"{out} is a file. Name a new folder for the site.")
        if Path.cwd().resolve().is_relative_to(out) or out.is_mount():
            raise BadArgument(f"{out} is a mount point or holds the current folder. Name a new folder for the site.")
        written = _recorded(out)
        names = file_names(out) if written else (entry.name for entry in out.iterdir())
        for name in names:
            if (written and name == RECORD) or Path(name).name in _LEFT_BY_FILE_MANAGERS:
                continue
            if name not in written or (out / name).is_symlink():
                raise BadArgument(f"{out} holds {name}, which export did not write. Name a new or empty folder.")
            if _sha256(out / name) != written[name]:
                raise BadArgument(f"{out / name} was changed after the export. Move it away, or name a new folder.")
    except (OSError, RuntimeError) as error:
        raise LoadError(f"Cannot look into {out}: {error}. Name another folder for the site.") from error


def _recorded(out: Path) -> dict[str, object]:
    try:
        written = json.loads((out / RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return written if isinstance(written, dict) else {}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
