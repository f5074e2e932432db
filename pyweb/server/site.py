"""A site as a table from path to file. Every URL in it is relative, so it works under any prefix."""

import dataclasses
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pyweb.errors import BadArgument
from pyweb.host.native.files import sha256_hex
from pyweb.host.resources import STATIC
from pyweb.server.bundle import Application
from pyweb.server.export import RECORD
from pyweb.server.reload import follower
from pyweb.server.runtime import add_runtime
from pyweb.server.wheels import files_under
from pyweb.tab.address import HUB, hub_url
from pyweb.tab.planning import PlannedPack
from pyweb.weights.manifest import MANIFEST, File
from pyweb.weights.pack import SETTINGS, Pack

Files = dict[str, Path | bytes]

_PATH_SETTING = re.compile(r"name_or_path$|_file$|^cache_dir$")
_ABSOLUTE_PATH = re.compile(r"[/~]|\\\\|[A-Za-z]:[\\/]")
_CHAT_ONLY = ("index.html", "worker.js", "style.css", "chat/")
# A developer's own page may replace the form's files, except those that pyweb.js needs. A new file at the top of
# static/ must have a name that begins with "pyweb", since such a page may already be using any other.
_FORM = ("app/", "dom.js", "markdown")
_CLIENT = ("app/client.js", "app/wire.js", "app/worker.js", "app/packages.js", "app/saved-files.js")


@dataclass(frozen=True)
class Site:
    """The models and the page that `serve` sends and `export` writes."""

    packs: Sequence[Pack]
    context: int | None = None
    application: Application | None = None
    """A developer's script, which replaces the chat."""
    aliases: Mapping[str, Pack] = field(default_factory=dict)
    """Other names by which the script loads the packs, such as `./model`."""
    attention: str = "dense"
    kv_cache: str = "f16"
    exact: bool = False
    reloads: bool = False
    """Whether an open page reloads itself when the server has another version of the site."""
    add_models: bool = True
    """Whether the chat lets visitors add models of their own."""


def site_files(site: Site, runtime: Path) -> Files:
    """Everything a visitor may fetch. `runtime` is the folder from `ensure_runtime`."""
    unused = ("app/", "pyweb.js") if not site.application else () if site.application.is_chat else _CHAT_ONLY
    files: Files = {name: path for name, path in files_under(STATIC).items() if not name.startswith(unused)}
    if not any(pack.transcribes for pack in site.packs):
        files.pop("chat/dictation.js", None)
    remote = [pack for pack in site.packs if isinstance(pack, PlannedPack)]
    listing: dict[str, object] = {
        "packs": [_add_pack(files, pack) | _aliases(site, pack) for pack in site.packs if pack not in remote],
        "remote": [pack.listing | _aliases(site, pack) for pack in remote],
        "add_models": site.add_models,
        "context": site.context,
        "attention": site.attention,
        "kv_cache": site.kv_cache,
        "exact": site.exact,
        "runtime": add_runtime(files, runtime),
    }
    if remote and hub_url() != HUB:  # The commits were found on that mirror.
        listing["hub"] = hub_url()
    if site.application:
        listing["application"] = _add_application(files, site.application)
    # The service worker stores these for offline use. Packs are stored separately, when they are loaded.
    hashes = {name: sha256_hex(files[name]) for name in sorted(files) if not name.startswith("packs/")}
    listing["files"] = hashes
    if site.reloads:
        files["index.html"] = read_file(files["index.html"]) + follower(sha256_hex(json.dumps(listing).encode()))
        hashes["index.html"] = sha256_hex(files["index.html"])
    files["site.json"] = json.dumps(listing, indent=1).encode()
    return files


def read_file(file: Path | bytes) -> bytes:
    return file if isinstance(file, bytes) else file.read_bytes()


def _add_application(files: Files, application: Application) -> dict[str, object]:
    for name in map(str.lower, application.page_files):
        if name.startswith(_FORM) and name not in (*_CLIENT, "app/index.html"):
            files.pop(name, None)
    packages = {f"app/{package.filename}": package.content for package in application.packages}
    form = files.pop("app/index.html")
    files.update(packages)
    files["app/script.zip"] = application.archive()
    if not application.is_chat:
        files["index.html"] = application.page.encode() if application.page else form
    for name, path in application.page_files.items():
        top = name.split("/")[0].lower()
        if top in ("packs", "runtime", "site.json", RECORD) or name.lower() in files or top in files:
            raise BadArgument(f"--include would publish {path} as {name}, which the site needs for itself; rename it")
    # The files are read now, so that an edit while the server runs cannot invalidate their hashes in site.json.
    files.update({name: path.read_bytes() for name, path in application.page_files.items()})
    return {
        "script": application.script.name,
        "archive": "app/script.zip",
        "packages": {path: len(content) for path, content in packages.items()},
        "chat": application.is_chat,
    }


def _add_pack(files: Files, pack: Pack) -> dict[str, object]:
    url = _unused_url(files, pack.name)
    files.update({url + name: file for name, file in _public_files(pack).items()})
    size, embeds = pack.manifest.size, pack.pooling is not None
    listed: dict[str, object] = {"name": pack.name, "url": url, "size": size, "embeds": embeds}
    return listed | ({"transcribes": True} if pack.transcribes else {})


def _aliases(site: Site, pack: Pack) -> dict[str, object]:
    names = [alias for alias, meant in site.aliases.items() if meant is pack]
    return {"aliases": names} if names else {}


def _public_files(pack: Pack) -> Files:
    """The files that a pack's manifest lists, with local paths removed. The rest of its folder may be private."""
    folder = Path(pack.folder.location)
    files: Files = {name: folder / name for name in (MANIFEST, *pack.manifest.files)}
    listed = dict(pack.manifest.files)
    for name in SETTINGS:
        if name in listed and name.endswith(".json"):
            original = (folder / name).read_bytes()
            if (settings := json.loads(original, object_hook=_without_paths)) != json.loads(original):
                files[name] = cleaned = json.dumps(settings, indent=1).encode()
                listed[name] = File(size=len(cleaned), sha256=sha256_hex(cleaned))
    if listed != pack.manifest.files:
        files[MANIFEST] = dataclasses.replace(pack.manifest, files=listed).encode()
    return files


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the absolute paths that Transformers records in a fine-tuned model's configs."""
    return {
        name: value
        for name, value in settings.items()
        if not (_PATH_SETTING.search(name) and isinstance(value, str) and _ABSOLUTE_PATH.match(value))
    }


def _unused_url(files: Files, name: str) -> str:
    slug = re.sub(r"[^a-z0-9.]+", "-", name.rsplit("/", 1)[-1].lower()).strip("-.") or "model"
    url, count = f"packs/{slug}/", 1
    while url + MANIFEST in files:
        count += 1
        url = f"packs/{slug}-{count}/"
    return url
