"""Finding pyodide-build and keeping what it makes. A script stands in for it, since it needs Pyodide's Python."""

import importlib.util
import marshal
import sys
import zipfile

import pytest

from pyweb.results import no_progress
from pyweb.server import precompile

STAND_IN = f"""#!{sys.executable}
import importlib.util, marshal, pathlib, sys, zipfile
assert sys.argv[1] == "py-compile"
path = pathlib.Path(sys.argv[-1])
with zipfile.ZipFile(path) as archive:
    members = {{name: archive.read(name) for name in archive.namelist()}}
path.unlink()
with zipfile.ZipFile(str(path).replace("-py3-", "-cp314-"), "w") as archive:
    for name, source in members.items():
        code = marshal.dumps(compile(source, name, "exec"))
        archive.writestr(zipfile.ZipInfo(name + "c"), importlib.util.MAGIC_NUMBER + bytes(12) + code)
"""
WHEEL = "numpy-1-py3-none-any.whl"


@pytest.fixture
def runtime(tmp_path, monkeypatch):
    folder = tmp_path / "runtime" / "pyodide-1"
    folder.mkdir(parents=True)
    (folder / "pyodide.mjs").write_text("export {}")
    with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
        wheel.writestr("numpy/__init__.py", "answer = 42")
        wheel.writestr("numpy/lib/tests/test_it.py", "")
    (tmp_path / "pyodide").write_text(STAND_IN)
    (tmp_path / "pyodide").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(precompile, "PYODIDE_PYTHON", "9.9")
    monkeypatch.setattr(precompile, "PYODIDE_BYTECODE", importlib.util.MAGIC_NUMBER)
    return folder


def test_the_copy_has_the_same_names_is_reused_and_is_mended(runtime, monkeypatch, caplog):
    folder = precompile.precompiled(runtime, no_progress)
    assert folder != runtime and sorted(path.name for path in folder.iterdir()) == [WHEEL, "pyodide.mjs"]
    with zipfile.ZipFile(folder / WHEEL) as wheel:
        assert wheel.namelist() == ["numpy/__init__.pyc"]
        assert 42 in marshal.loads(wheel.read("numpy/__init__.pyc")[16:]).co_consts

    (folder / "pyodide.mjs").write_text("damaged")
    assert (precompile.precompiled(runtime, no_progress) / "pyodide.mjs").read_text("utf-8") == "export {}"
    monkeypatch.setenv("PATH", "")
    assert precompile.precompiled(runtime, no_progress) == folder
    assert caplog.messages == []


@pytest.mark.parametrize("fault", ["absent", "another Python's", "failing"])
def test_otherwise_the_plain_runtime_is_used_with_one_notice(runtime, monkeypatch, caplog, fault):
    if fault == "absent":
        monkeypatch.setenv("PATH", "")
    elif fault == "another Python's":
        monkeypatch.setattr(precompile, "PYODIDE_BYTECODE", b"none")
    else:
        with zipfile.ZipFile(runtime / WHEEL, "a") as wheel:
            wheel.writestr("numpy/broken.py", "(")
    assert [precompile.precompiled(runtime, no_progress) for _ in range(2)] == [runtime, runtime]
    (notice,) = caplog.messages
    assert "without precompiling" in notice and ("SyntaxError" if fault == "failing" else "python9.9") in notice
    assert list(runtime.parent.iterdir()) == [runtime]
