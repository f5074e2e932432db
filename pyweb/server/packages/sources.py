"""Where packages come from: the user's package index, through pip, and Pyodide's distribution."""

import asyncio
import dataclasses
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import urljoin

from packaging.specifiers import Specifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from pyweb.errors import LoadError
from pyweb.host.native.files import native_folder, sha256_hex
from pyweb.server.packages.package import PLATFORMS, PYTHON, Package, read_wheel
from pyweb.server.pins import PYODIDE
from pyweb.server.runtime import CDN, fetch_runtime

MIRROR_VARIABLE = "PYWEB_PYODIDE_MIRROR"

_LOCK = "pyodide-lock.json"
_NO_MATCH = re.compile(r"No matching distribution|requires a different Python|ResolutionImpossible")
# pip reports an index that it cannot reach as one without the package. Only its log tells the two apart.
_UNREACHABLE = re.compile(r"Could not fetch URL (\S+: (?!404).*) - skipping")


class Index:
    """Asks pip for one wheel at a time. pip cannot resolve for the browser, since it evaluates markers for the host."""

    def __init__(self) -> None:
        self._answers: dict[str, dict[frozenset[Specifier], Package | None]] = {}

    def newest(self, name: str, versions: SpecifierSet) -> Package | None:
        """The newest of the `versions` that has a pure or a wasm wheel."""
        answers, bounds = self._answers.setdefault(name, {}), frozenset(versions)
        for asked, package in answers.items():
            # The newest release under looser bounds is also the newest under these, if it satisfies them.
            if asked == bounds or (asked < bounds and package and versions.contains(package.version, prereleases=True)):
                return package
        answers[bounds] = self.download(f"{name}{versions}")
        return answers[bounds]

    def download(self, requirement: str) -> Package | None:
        target = ["--only-binary=:all:", f"--python-version={PYTHON}", *(f"--platform={each}" for each in PLATFORMS)]
        with tempfile.TemporaryDirectory() as scratch:
            log = Path(scratch, "log")
            arguments = ["download", "--no-deps", "--no-input", f"--dest={scratch}", f"--log={log}", *target]
            result = subprocess.run(
                [sys.executable, "-m", "pip", *arguments, requirement],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
            )
            if result.returncode == 0:
                (wheel,) = Path(scratch).glob("*.whl")
                return read_wheel(wheel.name, wheel.read_bytes())
            said = log.read_text("utf-8", errors="replace") if log.exists() else ""
        unreachable = _UNREACHABLE.search(said)
        if not unreachable and _NO_MATCH.search(result.stderr):
            return None
        errors = re.findall(r"^ERROR: (.*)", result.stderr, re.MULTILINE) or [result.stderr.strip()[-200:]]
        cause = unreachable[1] if unreachable else errors[0]
        raise LoadError(f"cannot fetch {requirement}: pip said {cause!r}; check the network and pip's settings")


@dataclass(frozen=True)
class Build:
    """A package's entry in Pyodide's lock file."""

    name: str
    version: Version
    filename: str
    sha256: str
    depends: Sequence[str]
    is_library: bool
    """Whether it is a shared library that other builds link to, and no Python package."""


class Distribution:
    """Pyodide's own builds. The pinned lock file lists them, unless a mirror is set, which has its own."""

    def __init__(self, cache: Path) -> None:
        self._cache = cache
        self._mirror = os.environ.get(MIRROR_VARIABLE)
        self._folder = native_folder(self._mirror or urljoin(CDN, f"/pyodide/v{PYODIDE.version}/full/"))

    @cached_property
    def builds(self) -> dict[str, Build]:
        text = self._fetch(_LOCK) if self._mirror else (fetch_runtime() / _LOCK).read_bytes()
        try:
            lock = json.loads(text)
            abi = lock["info"]["abi_version"]
            builds = [
                Build(
                    canonicalize_name(entry["name"]),
                    Version(entry["version"]),
                    entry["file_name"],
                    entry["sha256"],
                    [canonicalize_name(name) for name in entry["depends"]],
                    entry["install_dir"] == "dynlib",
                )
                for entry in lock["packages"].values()
            ]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise self._failure(_LOCK, f"it is not a lock file ({error!r})") from error
        if f"pyodide_{abi}_wasm32" not in PLATFORMS:
            raise self._failure(_LOCK, f"it is for another Pyodide, whose ABI is {abi}")
        return {build.name: build for build in builds}

    def download(self, build: Build) -> Package:
        if not re.fullmatch(r"[\w.+!-]+\.(whl|zip)", build.filename):
            raise self._failure(build.name, f"{_LOCK} gives it the file name {build.filename!r}")
        if (content := read_cached(self._cache, build.sha256)) is None:
            content = self._fetch(build.filename)
            if sha256_hex(content) != build.sha256:
                raise self._failure(build.filename, f"it does not have the hash that {_LOCK} lists")
        if build.is_library:
            return Package(build.name, build.version, build.filename, content, depends=build.depends)
        package = read_wheel(build.filename, content)
        return dataclasses.replace(package, name=build.name, version=build.version, depends=build.depends)

    def _fetch(self, filename: str) -> bytes:
        try:
            return bytes(asyncio.run(self._folder.fetch(filename)).read())
        except LoadError as error:
            raise self._failure(filename, str(error).rpartition("; ")[0]) from error

    def _failure(self, what: str, cause: str) -> LoadError:
        way_out = f"check the network, or set {MIRROR_VARIABLE} to a copy of Pyodide {PYODIDE.version}'s full release"
        return LoadError(f"cannot get {what} from Pyodide's distribution: {cause}; {way_out}")


def read_cached(cache: Path, sha256: str) -> bytes | None:
    """The cached file with this hash, unless it is missing or damaged."""
    try:
        content = (cache / sha256).read_bytes()
    except OSError:
        return None
    return content if sha256_hex(content) == sha256 else None
