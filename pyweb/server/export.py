"""Writes a site into a folder, whole or not at all, and replaces nothing but an earlier export."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

from pyweb.errors import BadArgument, LoadError
from pyweb.host.native.files import sha256_hex
from pyweb.results import Progress, no_progress
from pyweb.weights.atomic import LEFT_BY_FILE_MANAGERS, file_names, is_fixed, locked, replace

RECORD = "pyweb-export.json"
"""Lists the hash of every exported file, so that the next export can tell them from the user's own."""


def write_site(files: Mapping[str, Path | bytes], out: Path, progress: Progress = no_progress) -> int:
    """Writes `files` into the folder `out`, and returns their total size in bytes."""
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
            hashes[name] = sha256_hex(draft / name)
            done += sizes[name]
        (draft / RECORD).write_text(json.dumps(hashes, indent=1))
        check_replaceable(out)

    with locked(out, lambda: progress("wait", 0, 1)):
        replace(out, write)
    return total


def check_replaceable(out: Path) -> None:
    """Raises unless `out` is new, empty, or an export in which nobody has added or changed a file."""
    try:
        out = out.expanduser().resolve()
        if not out.exists():
            return
        if not out.is_dir():
            raise BadArgument(f"{out} is a file; name a new folder for the site")
        if is_fixed(out):
            raise BadArgument(f"{out} is a mount point or holds the current folder; name a new folder for the site")
        written = _recorded(out)
        names = file_names(out) if written else (entry.name for entry in out.iterdir())
        for name in names:
            if (written and name == RECORD) or Path(name).name in LEFT_BY_FILE_MANAGERS:
                continue
            if name not in written or (out / name).is_symlink():
                raise BadArgument(f"{out} holds {name}, which export did not write; name a new or empty folder")
            if sha256_hex(out / name) != written[name]:
                raise BadArgument(f"{out / name} was changed after the export; move it away, or name a new folder")
    except (OSError, RuntimeError) as error:
        raise LoadError(f"cannot look into {out}: {error}; name another folder for the site") from error


def _recorded(out: Path) -> dict[str, object]:
    try:
        written = json.loads((out / RECORD).read_bytes())
    except (OSError, ValueError):
        return {}
    return written if isinstance(written, dict) else {}
