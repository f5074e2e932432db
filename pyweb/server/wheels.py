"""Builds the pure wheels that the page installs, from files that are already on this machine."""

import base64
import hashlib
import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pyweb.host.resources import PACKAGE, SHADERS, STATIC
from pyweb.version import __version__

_BROWSER_REQUIREMENTS = ("numpy>=2.0.0rc1; sys_platform == 'emscripten'", "jinja2>=3.1.6")
_NATIVE_ONLY = ("pyweb/bulk/", "pyweb/cli/", "pyweb/server/", "pyweb/train/")


class Wheel(NamedTuple):
    filename: str
    content: bytes


def files_under(folder: Path) -> dict[str, Path]:
    """A folder's files by relative path, without hidden ones or bytecode."""
    found = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    return {
        name.as_posix(): path
        for name, path in found.items()
        if not any(part.startswith(".") or part == "__pycache__" for part in name.parts)
    }


def own_wheel() -> Wheel:
    """A wheel of the running pyweb package, so that the browser runs the very same code."""
    folders = {"pyweb": PACKAGE, "pyweb/shaders": SHADERS, "pyweb/static": STATIC}
    files = {f"{to}/{name}": path for to, folder in folders.items() for name, path in files_under(folder).items()}
    files = {name: path for name, path in files.items() if not name.startswith(_NATIVE_ONLY)}
    return build_wheel("pyweb", __version__, files, _BROWSER_REQUIREMENTS)


def build_wheel(name: str, version: str, files: Mapping[str, Path], requirements: Sequence[str] = ()) -> Wheel:
    """A pure wheel of `files`. The build is reproducible, so an unchanged wheel stays in visitors' caches."""
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    metadata += [f"Requires-Dist: {requirement}" for requirement in requirements]

    members = {member: files[member].read_bytes() for member in sorted(files)}
    members[f"{info}/METADATA"] = _lines(metadata)
    members[f"{info}/WHEEL"] = _lines(["Wheel-Version: 1.0", "Root-Is-Purelib: true", "Tag: py3-none-any"])
    record = [f"{member},sha256={_record_digest(data)},{len(data)}" for member, data in members.items()]
    members[f"{info}/RECORD"] = _lines([*record, f"{info}/RECORD,,"])
    return Wheel(f"{name}-{version}-py3-none-any.whl", zip_of(members))


def zip_of(members: Mapping[str, bytes]) -> bytes:
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for member, data in members.items():
            # A bare ZipInfo has a fixed date, which keeps the archive reproducible.
            archive.writestr(zipfile.ZipInfo(member), data, zipfile.ZIP_DEFLATED)
    return content.getvalue()


def _lines(lines: Sequence[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()


def _record_digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
