"""Makes a copy of the browser runtime whose Python is bytecode, with pyodide-build, where that can run."""

import functools
import logging
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from pyweb.host.native.files import sha256_hex
from pyweb.results import Progress
from pyweb.server.pins import PYODIDE_BYTECODE, PYODIDE_PYTHON
from pyweb.server.wheels import files_under

# Bytecode is larger than source, and leaving out NumPy's tests and type stubs more than makes up for that.
_NEVER_RUN = re.compile(r"^numpy/(.*/)?tests/|\.pyi$")
_log = logging.getLogger(__name__)


class _CannotCompile(Exception):
    pass


def precompiled(runtime: Path, progress: Progress) -> Path:
    """The precompiled copy of `runtime`, with the same file names. If none can be made, warns and returns `runtime`."""
    for folder in sorted(runtime.parent.glob(f"{runtime.name}-pyc-*")):
        if folder.name == _name(runtime, folder):
            return folder
        shutil.rmtree(folder, ignore_errors=True)
    try:
        with tempfile.TemporaryDirectory(dir=runtime.parent, prefix=".precompiling-") as scratch:
            return _make_copy(runtime, _find_compiler(Path(scratch)), Path(scratch), progress)
    except (_CannotCompile, OSError) as error:
        _notify_once(runtime, str(error))
        return runtime


@functools.cache
def _notify_once(runtime: Path, cause: str) -> None:
    _log.warning("Pages start slower without precompiling: %s.", cause)


def _name(runtime: Path, folder: Path) -> str:
    """The name for a precompiled folder. It has a hash of the contents, since browsers cache them as immutable."""
    hashes = [name.encode() + bytes.fromhex(sha256_hex(path)) for name, path in sorted(files_under(folder).items())]
    return f"{runtime.name}-pyc-{sha256_hex(b''.join(hashes))[:12]}"


def _make_copy(runtime: Path, compiler: Sequence[str], scratch: Path, progress: Progress) -> Path:
    draft = scratch / "draft"
    files = files_under(runtime)
    for done, (name, path) in enumerate(files.items()):
        progress("precompile", done, len(files))
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(_compile(compiler, path, scratch) if path.suffix in (".whl", ".zip") else path, draft / name)
    progress("precompile", len(files), len(files))
    folder = runtime.with_name(_name(runtime, draft))
    try:
        draft.rename(folder)
    except OSError:
        if not folder.is_dir():  # Otherwise another process has just made the same files.
            raise
    return folder


def _find_compiler(scratch: Path) -> list[str]:
    """The first `pyodide` command whose bytecode the pinned Pyodide can load."""
    probe = scratch / "probe.zip"
    with zipfile.ZipFile(probe, "w") as archive:
        archive.writestr("probe.py", "")
    for command in _candidates():
        try:
            with zipfile.ZipFile(_compile(command, probe, scratch)) as archive:
                if archive.read("probe.pyc").startswith(PYODIDE_BYTECODE):
                    return command
        except (_CannotCompile, OSError, KeyError):
            continue
    raise _CannotCompile(f"install pyodide-build for python{PYODIDE_PYTHON}")


def _candidates() -> Iterator[list[str]]:
    if sysconfig.get_python_version() == PYODIDE_PYTHON:
        yield [sys.executable, "-m", "pyodide_cli"]
    if python := shutil.which(f"python{PYODIDE_PYTHON}"):
        yield [python, "-m", "pyodide_cli"]
    if program := shutil.which("pyodide"):  # as pipx and uv install it
        yield [program]


def _compile(compiler: Sequence[str], archive: Path, scratch: Path) -> Path:
    # pyodide-build replaces its input and renames a wheel, so it gets a copy in a folder of its own.
    folder = Path(tempfile.mkdtemp(dir=scratch))
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(folder / archive.name, "w") as copy:
        for name in source.namelist():
            if not _NEVER_RUN.search(name):
                copy.writestr(name, source.read(name))
    # With a fixed date, every machine makes the same bytes, and a new deployment costs visitors no download.
    result = subprocess.run(
        [*compiler, "py-compile", "--silent", "--compression-level=9", str(folder / archive.name)],
        env=os.environ | {"SOURCE_DATE_EPOCH": "315532800", "PYTHONOPTIMIZE": ""},
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    made = list(folder.glob(f"*{archive.suffix}"))
    if result.returncode != 0 or len(made) != 1:
        cause = result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
        raise _CannotCompile(f"pyodide-build failed on {archive.name} ({cause})")
    return made[0]
