"""The wheels given to `--package`. The browser unpacks them as they are, and fetches nothing for them."""

import email
import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pyweb.errors import BadArgument
from pyweb.server.pins import JINJA, MARKUPSAFE, NUMPY
from pyweb.server.wheels import Wheel

_BUILT_IN = ("pyweb", NUMPY.name, JINJA.name, MARKUPSAFE.name)
_COMPILED = (".so", ".pyd", ".dll", ".dylib")


@dataclass(frozen=True)
class Package:
    wheel: Wheel
    name: str
    modules: frozenset[str]
    requires: Sequence[str]
    """Without those under a marker, which are for extras or for other Pythons more often than not."""


def read_packages(paths: Sequence[Path]) -> list[Package]:
    packages = [_read(path) for path in dict.fromkeys(paths)]
    names = [*_BUILT_IN, *(package.name for package in packages)]
    for package in packages:
        filename = package.wheel.filename
        if names.count(package.name) > 1:
            raise BadArgument(f"--package {filename}: the site has {package.name} already; leave this one out.")
        if missing := [name for name in package.requires if name not in names]:
            raise BadArgument(f"--package {filename} needs {', '.join(missing)}; give each one's wheel to --package.")
    return packages


def _read(path: Path) -> Package:
    not_a_wheel = f"--package {path} is not a wheel; name a .whl file, such as `pip wheel NAME` makes."
    if path.suffix != ".whl":
        raise BadArgument(not_a_wheel)
    try:
        content = path.read_bytes()
    except OSError as error:
        raise BadArgument(f"Cannot read --package {path} ({error.strerror}); name a .whl file.") from error
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.namelist()
            (metadata_file,) = [name for name in members if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
            metadata = email.message_from_bytes(archive.read(metadata_file))
            if archive.testzip() or not metadata["Name"]:
                raise BadArgument(not_a_wheel)
    except (zipfile.BadZipFile, zlib.error, ValueError) as error:
        raise BadArgument(not_a_wheel) from error

    compiled = [name for name in members if name.endswith(_COMPILED)]
    if compiled or not path.name.endswith("-none-any.whl"):
        cause = f"it holds {compiled[0]}" if compiled else "its name does not end in -none-any.whl"
        raise BadArgument(f"--package {path.name} is not pure Python ({cause}); a site can carry only pure wheels.")
    modules = frozenset(PurePosixPath(name).parts[0].removesuffix(".py") for name in members)
    requires = [_project(line) for line in metadata.get_all("Requires-Dist", []) if ";" not in line]
    return Package(Wheel(path.name, content), _project(metadata["Name"]), modules, requires)


def _project(requirement: str) -> str:
    name = re.split(r"[^\w.-]", requirement.strip())[0]
    return re.sub(r"[-_.]+", "-", name).lower()
