"""The site as a table from path to file. Every URL in it is relative, so it works under any prefix."""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pyweb.resources import STATIC
from pyweb.server.pins import DOMPURIFY, JINJA, MARKED, MARKUPSAFE, NUMPY, PYODIDE, TOKENIZERS
from pyweb.server.wheels import build_wheel, files_under, own_wheel
from pyweb.weights.manifest import MANIFEST
from pyweb.weights.pack import Pack

Files = dict[str, Path | bytes]


@dataclass(frozen=True)
class Site:
    """What `serve` sends and `export` writes."""

    packs: Sequence[Pack]
    context: int | None = None


def site_files(site: Site, runtime: Path) -> Files:
    """Everything a visitor may fetch. `runtime` is the folder from `ensure_runtime`."""
    files: Files = dict(files_under(STATIC))
    listing: dict[str, object] = {
        "packs": [_add_pack(files, pack) for pack in site.packs],
        "context": site.context,
        "runtime": _add_runtime(files, runtime),
    }
    # What a visitor keeps for working offline. Packs are stored as they are loaded.
    listing["files"] = {name: _sha256(files[name]) for name in sorted(files) if not name.startswith("packs/")}
    files["site.json"] = json.dumps(listing, indent=1).encode()
    return files


def _sha256(file: Path | bytes) -> str:
    return hashlib.sha256(file if isinstance(file, bytes) else file.read_bytes()).hexdigest()


def _add_pack(files: Files, pack: Pack) -> dict[str, object]:
    folder = Path(pack.folder.location)
    url = _unused_url(files, pack.name)
    # Only what the manifest lists: the folder may hold anything else.
    files.update({url + name: folder / name for name in (MANIFEST, *pack.manifest.files)})
    return {"name": pack.name, "url": url, "size": pack.size, "embeds": pack.pooling is not None}


def _unused_url(files: Files, name: str) -> str:
    slug = re.sub(r"[^a-z0-9.]+", "-", name.rsplit("/", 1)[-1].lower()).strip("-.") or "model"
    url, count = f"packs/{slug}/", 1
    while url + MANIFEST in files:
        count += 1
        url = f"packs/{slug}-{count}/"
    return url


def _add_runtime(files: Files, runtime: Path) -> dict[str, object]:
    prefix = f"runtime/{runtime.name}/"
    scripts = {"tokenizers": TOKENIZERS, "marked": MARKED, "dompurify": DOMPURIFY}
    paths = {key: name for key, pin in scripts.items() for name in pin.files}
    files.update({prefix + name: runtime / name for name in (*PYODIDE.files, *paths.values())})

    markupsafe = build_wheel(MARKUPSAFE.name, MARKUPSAFE.version, {name: runtime / name for name in MARKUPSAFE.files})
    pyweb = own_wheel()
    wheels: Files = {prefix + name: runtime / name for name in (*NUMPY.files, *JINJA.files)}
    wheels[prefix + markupsafe.filename] = markupsafe.content
    # Outside the runtime's folder, whose name stands for its contents.
    wheels[pyweb.filename] = pyweb.content
    files.update(wheels)
    urls = {key: prefix + name for key, name in paths.items()}
    return {"pyodide": prefix + "pyodide.mjs", **urls, "wheels": list(wheels)}
