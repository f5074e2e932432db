"""A package for the browser: reading its wheel, and what it needs there."""

import io
import re
import zipfile
import zlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from packaging import tags
from packaging.markers import Marker
from packaging.metadata import parse_email
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from pyweb.errors import BadArgument, Error
from pyweb.server.pins import NUMPY, PYODIDE_PYTHON

PYTHON = f"{PYODIDE_PYTHON}.2"
PLATFORMS = (NUMPY.platform, NUMPY.platform.replace("pyemscripten", "pyodide"))
"""The platform tag of a wasm wheel, and the name that it had before PEP 783."""
ENVIRONMENT = {
    "implementation_name": "cpython",
    "implementation_version": PYTHON,
    "os_name": "posix",
    "platform_machine": "wasm32",
    "platform_python_implementation": "CPython",
    "platform_release": "5.0.3",
    "platform_system": "Emscripten",
    "platform_version": "#1",
    "python_full_version": PYTHON,
    "python_version": PYODIDE_PYTHON,
    "sys_platform": "emscripten",
}
"""What environment markers see in the pinned Pyodide."""

_PYTHON_VERSION = Version(PYODIDE_PYTHON).release
_WASM_TAGS = {
    *tags.cpython_tags(_PYTHON_VERSION, [f"cp{PYODIDE_PYTHON.replace('.', '')}"], PLATFORMS),
    *tags.compatible_tags(_PYTHON_VERSION, platforms=PLATFORMS),
}
MAX_BYTES = 1 << 30
"""Of a wheel, packed or unpacked, since a tab holds it in memory."""
_COMPILED = (".so", ".pyd", ".dll", ".dylib")
_WASM_MAGIC = b"\0asm"
_TOP_LEVEL_NAME = re.compile(r"(?:[^/]+\.data/(?:purelib|platlib)/)?([^/.]*)")


@dataclass(frozen=True)
class Package:
    name: str
    version: Version
    filename: str = ""
    """A wheel, or the zip of one of Pyodide's shared libraries. Empty for a package that every site has."""
    content: bytes = field(default=b"", repr=False)
    modules: frozenset[str] = frozenset()
    requires: Sequence[str] = ()
    """The Requires-Dist lines of its metadata."""
    extras: frozenset[str] = frozenset()
    depends: Sequence[str] | None = None
    """For a build of Pyodide's, the names that its lock file lists. They overrule `requires`, but have no versions."""
    is_placeholder: bool = False
    """Whether it has no code and no dependency, like a release that only reserves a name."""

    def requirements(self, extras: Collection[str] = ()) -> list[Requirement]:
        """What it needs in the browser. With `extras`, only what those add."""
        always = self._declared("")
        if extras:
            return [each for extra in sorted(extras) for each in self._declared(extra) if each not in always]
        if self.depends is None:
            return always
        declared: dict[str, Requirement] = {canonicalize_name(each.name): each for each in always}
        return [declared.get(name) or Requirement(name) for name in self.depends]

    def _declared(self, extra: str) -> list[Requirement]:
        try:
            # The marker comes first, since older wheels have invalid versions in extras that nobody asks for.
            lines = [line.partition(";") for line in self.requires]
            return [Requirement(text) for text, _, marker in lines if not marker or holds(Marker(marker), extra)]
        except ValueError as error:
            raise BadArgument(f"{self.filename} has a malformed Requires-Dist line; use another release") from error


def holds(marker: Marker | None, extra: str = "") -> bool:
    """Whether an environment marker is true in the browser."""
    return marker is None or marker.evaluate(ENVIRONMENT | {"extra": extra})


def check_size(filename: str, size: int) -> None:
    if size > MAX_BYTES:
        raise BadArgument(f"{filename} holds over {MAX_BYTES >> 30} GiB, too much for a tab; use a smaller package")


def read_wheel(filename: str, content: bytes) -> Package:
    """Raises unless the wheel is whole, and is either pure Python or built for the pinned Pyodide."""
    not_a_wheel = f"{filename} is not a wheel; name a package or a .whl file, such as `pip wheel NAME` makes"
    try:
        _, version, _, wheel_tags = parse_wheel_filename(filename)
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            check_size(filename, sum(each.file_size for each in archive.infolist()))
            members = archive.namelist()
            (metadata_file,) = [name for name in members if re.fullmatch(r"[^/]+\.dist-info/METADATA", name)]
            metadata, _ = parse_email(archive.read(metadata_file))
            if archive.testzip() or not metadata.get("name"):
                raise BadArgument(not_a_wheel)
            compiled = [name for name in members if name.endswith(_COMPILED)]
            native = [name for name in compiled if not archive.read(name).startswith(_WASM_MAGIC)]
            has_code = any(each.file_size for each in archive.infolist() if ".dist-info/" not in each.filename)
    except Error:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, OSError, RuntimeError) as error:
        raise BadArgument(not_a_wheel) from error

    if native or not any((tag.abi, tag.platform) == ("none", "any") or tag in _WASM_TAGS for tag in wheel_tags):
        cause = f"it holds {native[0]}" if native else "it is built for another platform"
        way_out = f"use a wheel that is pure, or built for Python {PYODIDE_PYTHON} on {PLATFORMS[0]}"
        raise BadArgument(f"{filename} is not pure Python, and cannot run in a browser ({cause}); {way_out}")
    requires = metadata.get("requires_dist", [])
    return Package(
        canonicalize_name(metadata["name"]),
        version,
        filename,
        content,
        modules=frozenset(match[1] for name in members if (match := _TOP_LEVEL_NAME.match(name))),
        requires=requires,
        extras=frozenset(map(canonicalize_name, metadata.get("provides_extra", []))),
        is_placeholder=not (has_code or requires),
    )
