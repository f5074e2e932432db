"""The packages that a script needs, with their dependencies. They are resolved once, and then come from the cache."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from pyweb.errors import BadArgument
from pyweb.host.native.files import cache_root, sha256_hex
from pyweb.results import Progress, no_progress
from pyweb.server.packages.package import Package, check_size, holds, read_wheel
from pyweb.server.packages.sources import MIRROR_VARIABLE, Distribution, read_cached
from pyweb.server.pins import JINJA, MARKUPSAFE, NUMPY, PYODIDE
from pyweb.server.runtime import install
from pyweb.version import __version__

_BUILT_IN = {
    "pyweb": Package("pyweb", Version(__version__)),
    **{pin.name: Package(pin.name, Version(pin.version)) for pin in (NUMPY, JINJA, MARKUPSAFE)},
}
_FILE_ENDINGS = (".whl", ".zip", ".tar.gz", ".txt")


def find_packages(wanted: Sequence[str | Path], progress: Progress = no_progress) -> list[Package]:
    """The packages to put on a site. Each of `wanted` is a requirement, or the path of a wheel."""
    requirements = [each for each in _parse_all(wanted) if isinstance(each, Requirement)]
    given = _read_wheels(wheel_paths(wanted))
    requirements += [Requirement(package.name) for package in given]
    if not requirements:
        return []

    # `pyweb cache` lists and removes the folder as a part of the runtime.
    cache = cache_root() / "runtime" / f"pyodide-{PYODIDE.version}-packages"
    fixed = [*_BUILT_IN.values(), *given]
    inputs = [
        sorted({str(requirement) for requirement in requirements}),
        [(package.name, str(package.version), package.requires, sorted(package.extras)) for package in fixed],
        os.environ.get(MIRROR_VARIABLE),
    ]
    record = cache / f"{sha256_hex(json.dumps(inputs).encode())}.json"
    if (fetched := _recall(record)) is None:
        from pyweb.server.packages.resolver import resolve  # Most starts need no resolver.

        fetched = resolve(requirements, fixed, Distribution(cache), progress)
        _remember(record, fetched)
    return [*given, *fetched]


def wheel_paths(wanted: Sequence[str | Path]) -> list[Path]:
    """The wheels on this machine that `wanted` names, by path or by a `file:` URL."""
    paths = []
    for each in _parse_all(wanted):
        if isinstance(each, Path):
            paths.append(each)
        elif (url := urlsplit(each.url or "")).scheme == "file":
            paths.append(Path(url2pathname(url.path)))
    return list({path.resolve(): path for path in paths}.values())


def _parse_all(wanted: Sequence[str | Path]) -> list[Requirement | Path]:
    return [parsed for each in wanted if (parsed := each if isinstance(each, Path) else _parse(each))]


def _parse(text: str) -> Requirement | Path | None:
    """Returns None for a requirement whose marker is false in the browser."""
    if text.lower().endswith(_FILE_ENDINGS) and "://" not in text:
        return Path(text)
    try:
        requirement = Requirement(text)
        if not holds(requirement.marker):
            return None
        is_wheel = urlsplit(requirement.url or "").path.endswith(".whl")
    except (ValueError, KeyError):
        way_out = "give a name, a requirement such as 'pypdf>=5' or 'name @ https://...', or a .whl file"
        raise BadArgument(f"{text!r} is not a package; {way_out}") from None
    if canonicalize_name(requirement.name) in _BUILT_IN:
        requirement.url = None  # It says where a native run gets the package.
    if requirement.url and not is_wheel:
        raise BadArgument(f"the URL of {requirement.name} is not a wheel's; build one, and give it to --package")
    return requirement


def _read_wheels(paths: Sequence[Path]) -> list[Package]:
    packages: dict[str, Package] = {}
    for path in paths:
        try:
            check_size(path.name, path.stat().st_size)
            package = read_wheel(path.name, path.read_bytes())
        except OSError as error:
            raise BadArgument(f"cannot read the wheel {path} ({error.strerror}); name a .whl file") from error
        if package.name in packages | _BUILT_IN:
            raise BadArgument(f"{path.name}: the site has {package.name} already; leave this one out")
        packages[package.name] = package
    return list(packages.values())


def _recall(record: Path) -> list[Package] | None:
    """The packages that `_remember` stored, unless the record or any of its files is missing or damaged."""
    packages = []
    try:
        for name, version, filename, sha256 in json.loads(record.read_bytes()):
            if (content := read_cached(record.parent, sha256)) is None:
                return None
            is_wheel = filename.endswith(".whl")
            packages.append(
                read_wheel(filename, content) if is_wheel else Package(name, Version(version), filename, content)
            )
    except (OSError, ValueError, TypeError):
        return None
    return packages


def _remember(record: Path, packages: Sequence[Package]) -> None:
    entries = [(each.name, str(each.version), each.filename, sha256_hex(each.content)) for each in packages]
    files = {sha256_hex(each.content): each.content for each in packages} | {record.name: json.dumps(entries).encode()}
    install(record.parent, "the packages", lambda scratch: files)
