"""Fetches the pinned browser runtime into the cache, on first use."""

import hashlib
import http.client
import shutil
import subprocess
import sys
import tarfile
import tempfile
import urllib.request
import zipfile
from pathlib import Path

from pyweb.errors import LoadError
from pyweb.host.native.files import cache_root
from pyweb.results import Progress, no_progress
from pyweb.server.pins import PINS, PYODIDE, PYODIDE_PYTHON, Pin
from pyweb.server.precompile import precompiled

CDN = "https://cdn.jsdelivr.net/npm"
CDN_TIMEOUT_SECONDS = 60


def ensure_runtime(progress: Progress = no_progress) -> Path:
    """The folder that a site takes its runtime from: precompiled, where that can be done."""
    return precompiled(fetch_runtime(progress), progress)


def fetch_runtime(progress: Progress = no_progress) -> Path:
    """The folder that holds every pinned file. What is missing or damaged is fetched first."""
    folder = cache_root() / "runtime" / _key()
    wanted = [pin for pin in PINS if not _is_whole(pin, folder)]
    done, total = 0, sum(pin.size for pin in wanted)
    for pin in wanted:
        progress("runtime", done, total)
        _install(pin, folder)
        done += pin.size
    if wanted:
        progress("runtime", total, total)
    return folder


def _key() -> str:
    hashes = "".join(sha256 for pin in PINS for sha256 in pin.files.values())
    return f"pyodide-{PYODIDE.version}-{_sha256(hashes.encode())[:12]}"


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_whole(pin: Pin, folder: Path) -> bool:
    try:
        return all(_sha256((folder / name).read_bytes()) == sha256 for name, sha256 in pin.files.items())
    except OSError:
        return False


def _install(pin: Pin, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".fetching-") as temporary:
            scratch = Path(temporary)
            for name, data in _fetch(pin, scratch).items():
                if _sha256(data) != pin.files[name]:
                    raise _failure(pin, f"{name} does not have its pinned hash")
                # Renamed into place, so that a server running beside us never sends half a file.
                (scratch / "checked").write_bytes(data)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / "checked").replace(folder / name)
    except (KeyError, EOFError, tarfile.TarError, zipfile.BadZipFile) as error:
        raise _failure(pin, f"its archive is not the pinned one ({error})") from error
    except OSError as error:
        raise LoadError(
            f"Cannot write the browser runtime to {folder}: {error.strerror or error}; "
            "make room there, or set PYWEB_CACHE to another folder."
        ) from error


def _fetch(pin: Pin, scratch: Path) -> dict[str, bytes]:
    if pin.registry == "pip":
        return _from_pip(pin, scratch)
    if npm := shutil.which("npm"):
        return _from_npm(pin, scratch, npm)
    return _from_cdn(pin)


def _from_pip(pin: Pin, scratch: Path) -> dict[str, bytes]:
    target = ["--only-binary=:all:", f"--python-version={PYODIDE_PYTHON}", f"--platform={pin.platform}"]
    download = ["download", "--no-deps", f"--dest={scratch}", *target, f"{pin.name}=={pin.version}"]
    wheel = _run("pip", [sys.executable, "-m", "pip", *download], pin, scratch, "*.whl")
    if wheel.name in pin.files:
        return {wheel.name: wheel.read_bytes()}
    with zipfile.ZipFile(wheel) as archive:
        return {name: archive.read(name) for name in pin.files}


def _from_npm(pin: Pin, scratch: Path, npm: str) -> dict[str, bytes]:
    command = [npm, "pack", "--ignore-scripts", f"--pack-destination={scratch}", f"{pin.name}@{pin.version}"]
    with tarfile.open(_run("npm", command, pin, scratch, "*.tgz")) as archive:
        members = {name: archive.extractfile(f"package/{name}") for name in pin.files}
        return {name: member.read() if member else b"" for name, member in members.items()}


def _from_cdn(pin: Pin) -> dict[str, bytes]:
    files = {}
    for name in pin.files:
        url = f"{CDN}/{pin.name}@{pin.version}/{name}"
        try:
            with urllib.request.urlopen(url, timeout=CDN_TIMEOUT_SECONDS) as response:
                files[name] = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise _failure(pin, f"npm is not installed, and {url} gave {error}") from error
    return files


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
        f"Cannot fetch {pin.name} {pin.version} for the browser: {cause}; "
        "check the network and try again, or copy the cache's `runtime` folder from another machine."
    )
