"""The files of a pack that a site publishes."""

import dataclasses
import hashlib
import json
import re
from pathlib import Path
from typing import Any

from pyweb.weights.manifest import MANIFEST, File
from pyweb.weights.pack import SETTINGS, Pack

_PATH_SETTING = re.compile(r"name_or_path$|_file$|^cache_dir$")
_ABSOLUTE_PATH = re.compile(r"[/~]|\\\\|[A-Za-z]:[\\/]")


def public_files(pack: Pack) -> dict[str, Path | bytes]:
    """Only what the manifest lists, since the folder may hold anything else, and no path of this machine."""
    folder = Path(pack.folder.location)
    files: dict[str, Path | bytes] = {name: folder / name for name in (MANIFEST, *pack.manifest.files)}
    listed = dict(pack.manifest.files)
    for name in SETTINGS:
        if name in listed and name.endswith(".json"):
            original = (folder / name).read_bytes()
            if (settings := json.loads(original, object_hook=_without_paths)) != json.loads(original):
                files[name] = cleaned = json.dumps(settings, indent=1).encode()
                listed[name] = File(size=len(cleaned), sha256=hashlib.sha256(cleaned).hexdigest())
    if listed != pack.manifest.files:
        files[MANIFEST] = dataclasses.replace(pack.manifest, files=listed).encode()
    return files


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Transformers notes in a fine-tuned model's configs where it was loaded from."""
    return {
        name: value
        for name, value in settings.items()
        if not (_PATH_SETTING.search(name) and isinstance(value, str) and _ABSOLUTE_PATH.match(value))
    }
