"""The browser runtime (Pyodide and the packages in pins.py): fetched into the cache on first use, and put on a site."""

import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from pyweb.errors import LoadError
from pyweb.host.browser.tokenizer_pin import BESIDE_PACKS
from pyweb.host.native.download import download
from pyweb.host.native.files import cache_root, sha256_hex
from pyweb.results import Progress, no_progress
from pyweb.server.pins import (
    DOMPURIFY,
    JINJA,
    MARKED,
    MARKUPSAFE,
    NUMPY,
    PINS,
    PYODIDE,
    PYODIDE_PYTHON,
    TOKENIZERS,
    TYPESETTING,
    Pin,
)
from pyweb.server.precompile import precompiled
from pyweb.server.wheels import build_wheel, own_wheel

CDN = "https://cdn.jsdelivr.net/npm"


def ensure_runtime(progress: Progress = no_progress) -> Path:
    """Returns the folder of the runtime that a site serves, precompiled to bytecode where that is possible."""
    return precompiled(fetch_runtime(progress), progress)


def fetch_runtime(progress: Progress = no_progress) -> Path:
    """Returns the folder of the pinned files, after fetching any that are missing or damaged."""
    folder = cache_root() / "runtime" / _folder_name(f"pyodide-{PYODIDE.version}", PINS)
    places = [(pin, folder) for pin in PINS] + [(pin, _typesetting_folder(folder)) for pin in TYPESETTING.values()]
    wanted = [(pin, place) for pin, place in places if not _is_whole(pin, place)]
    done, total = 0, sum(pin.size for pin, _ in wanted)
    for pin, place in wanted:
        progress("runtime", done, total)
        install(place, "the browser runtime", partial(_fetch_checked, pin))
        done += pin.size
    if wanted:
        progress("runtime", total, total)
    return folder


def install(folder: Path, what: str, fetch: Callable[[Path], Mapping[str, bytes]]) -> None:
    """Writes the files that `fetch` returns to a folder of the cache, in order. `fetch` is given a scratch folder."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".fetching-") as scratch:
            for name, data in fetch(Path(scratch)).items():
                # Renamed into place, so that another server on this cache never sends half a file.
                Path(scratch, "whole").write_bytes(data)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, "whole").replace(folder / name)
    except OSError as error:
        cause = f"cannot write {what} to {folder}: {error.strerror or error}"
        raise LoadError(f"{cause}; make room there, or set PYWEB_CACHE to another folder") from error


def add_runtime(files: dict[str, Path | bytes], runtime: Path) -> dict[str, object]:
    """Adds the runtime from `ensure_runtime` to a site's files, and returns its entry in site.json."""
    prefix = f"runtime/{runtime.name}/"
    scripts = {"tokenizers": TOKENIZERS, "marked": MARKED, "dompurify": DOMPURIFY}
    paths = {key: name for key, pin in scripts.items() for name in pin.files}
    files.update({prefix + name: runtime / name for name in (*PYODIDE.files, *paths.values())})
    # pyweb in another site's Pyodide knows only a pack's URL, so it looks for the tokenizer's script beside the packs.
    files[f"packs/{BESIDE_PACKS}"] = runtime / paths["tokenizers"]

    markupsafe = build_wheel(MARKUPSAFE.name, MARKUPSAFE.version, {name: runtime / name for name in MARKUPSAFE.files})
    pyweb = own_wheel()
    wheels: dict[str, Path | bytes] = {prefix + name: runtime / name for name in (*NUMPY.files, *JINJA.files)}
    wheels[prefix + markupsafe.filename] = markupsafe.content
    # pyweb's wheel stays outside the runtime's folder, which is cached as immutable.
    wheels[pyweb.filename] = pyweb.content
    files.update(wheels)
    urls = {key: prefix + name for key, name in paths.items()}
    core = [prefix + name for name in PYODIDE.files if name.endswith((".wasm", ".zip"))]
    sizes = {url: _size(files[url]) for url in (*core, *wheels)}
    listed = {"pyodide": prefix + "pyodide.mjs", **urls, "core": core, "wheels": list(wheels), "sizes": sizes}
    return listed | _add_typesetting(files, _typesetting_folder(runtime))


def _add_typesetting(files: dict[str, Path | bytes], folder: Path) -> dict[str, object]:
    prefix = f"runtime/{folder.name}/"
    paths = {key: name for key, pin in TYPESETTING.items() for name in pin.files}
    files.update({prefix + name: folder / name for name in paths.values()})
    urls = {key: prefix + name for key, name in paths.items()}
    # The service worker stores a file in `onDemand` only once a page has used it.
    return {**urls, "onDemand": list(urls.values())}


def _typesetting_folder(runtime: Path) -> Path:
    """These libraries have a folder beside the runtime's, so that a new version of one leaves Python's URLs alone."""
    return runtime.with_name(_folder_name("typesetting", TYPESETTING.values()))


def _folder_name(label: str, pins: Iterable[Pin]) -> str:
    hashes = "".join(sha256 for pin in pins for sha256 in pin.files.values())
    return f"{label}-{sha256_hex(hashes.encode())[:12]}"


def _size(file: Path | bytes) -> int:
    return len(file) if isinstance(file, bytes) else file.stat().st_size


def _is_whole(pin: Pin, folder: Path) -> bool:
    try:
        return all(sha256_hex(folder / name) == sha256 for name, sha256 in pin.files.items())
    except OSError:
        return False


def _fetch_checked(pin: Pin, scratch: Path) -> dict[str, bytes]:
    try:
        files = _fetch(pin, scratch)
    except (KeyError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise _failure(pin, f"its archive is not the pinned one ({error})") from error
    for name, data in files.items():
        if sha256_hex(data) != pin.files[name]:
            raise _failure(pin, f"{name} does not have its pinned hash")
    return files


def _fetch(pin: Pin, scratch: Path) -> dict[str, bytes]:
    if pin.registry == "pip":
        return _from_pip(pin, scratch)
    if npm := shutil.which("npm"):
        return _from_npm(pin, scratch, npm)
    try:
        return {name: bytes(download(f"{CDN}/{pin.name}@{pin.version}/{name}")) for name in pin.files}
    except LoadError as error:
        cause = str(error).rpartition("; ")[0]
        raise _failure(pin, f"npm is not installed, and {cause}") from error


def _from_pip(pin: Pin, scratch: Path) -> dict[str, bytes]:
    target = ["--only-binary=:all:", f"--python-version={PYODIDE_PYTHON}", f"--platform={pin.platform}"]
    arguments = ["download", "--no-deps", f"--dest={scratch}", *target, f"{pin.name}=={pin.version}"]
    wheel = _run("pip", [sys.executable, "-m", "pip", *arguments], pin, scratch, "*.whl")
    if wheel.name in pin.files:
        return {wheel.name: wheel.read_bytes()}
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in pin.files}


def _from_npm(pin: Pin, scratch: Path, npm: str) -> dict[str, bytes]:
    command = [npm, "pack", "--ignore-scripts", f"--pack-destination={scratch}", f"{pin.name}@{pin.version}"]
    with tarfile.open(_run("npm", command, pin, scratch, "*.tgz")) as archive:
        members = {name: archive.extractfile(f"package/{name}") for name in pin.files}
        return {name: member.read() if member else b"" for name, member in members.items()}


def _run(tool: str, command: list[str], pin: Pin, scratch: Path, pattern: str) -> Path:
    """Runs a package client, and returns the archive that it left in `scratch`."""
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    archive = next(scratch.glob(pattern), None)
    if result.returncode != 0 or archive is None:
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        # Both clients open with warnings, and npm ends with the path of its log.
        cause = next((line for line in lines if line.lower().startswith(("error", "npm err"))), lines[-1])
        raise _failure(pin, f"{tool} said {cause.strip()!r}")
    return archive


def _failure(pin: Pin, cause: str) -> LoadError:
    return LoadError(
        f"cannot fetch {pin.name} {pin.version} for the browser: {cause}; "
        "check the network and try again, or copy the cache's `runtime` folder from another machine"
    )
