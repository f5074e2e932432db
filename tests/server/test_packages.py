"""Which packages a site gets. The index and the mirror of Pyodide's distribution are folders that the tests fill."""

import hashlib
import json
import os
import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from hypothesis import given
from hypothesis import strategies as st
from packaging.requirements import Requirement

import pyweb
from pyweb.cli.site_options import build_site
from pyweb.server.bundle import read_application
from pyweb.server.packages import find_packages
from pyweb.server.packages.package import read_wheel
from pyweb.server.packages.sources import Distribution, Index
from pyweb.server.runtime import fetch_runtime
from pyweb.server.script import Script
from pyweb.server.site import site_files
from pyweb.weights import cache
from tests.damage import or_refused, spoilt
from tests.server.support import WASM, archive, wheel, write, write_lock
from tests.text.properties import examples

SCRIPT = "import pyweb\n@pyweb.expose\ndef hello(): ...\n"
LINUX = "cp314-cp314-manylinux_2_28_x86_64"


@pytest.fixture(scope="module")
def runtime():
    return fetch_runtime()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    monkeypatch.setenv("PYWEB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYWEB_PYODIDE_MIRROR", str(tmp_path / "mirror"))
    write_lock(tmp_path / "mirror", {})
    return tmp_path / "mirror"


@pytest.fixture
def pip_index(tmp_path, monkeypatch, mirror):
    """The only folder in which pip looks."""
    for name in [name for name in os.environ if name.startswith("PIP_")]:
        monkeypatch.delenv(name)
    for name, value in {"CONFIG_FILE": os.devnull, "NO_INDEX": "1", "FIND_LINKS": tmp_path / "index"}.items():
        monkeypatch.setenv(f"PIP_{name}", str(value))
    return tmp_path / "index"


@pytest.fixture
def index(tmp_path, monkeypatch, mirror):
    """A folder of wheels, read without pip, which takes a second for each question."""

    def download(_, text):
        wanted = Requirement(text)
        found = [read_wheel(path.name, path.read_bytes()) for path in tmp_path.glob(f"index/{wanted.name}-*")]
        return max((each for each in found if each.version in wanted.specifier), key=lambda p: p.version, default=None)

    monkeypatch.setattr(Index, "download", download)
    return tmp_path / "index"


def releases(*wanted):
    return {f"{package.name}-{package.version}" for package in find_packages(wanted)}


def test_pip_finds_the_browsers_wheels_and_later_starts_need_no_index(pip_index, mirror):
    markers = ["fast; sys_platform == 'emscripten'", "host; sys_platform != 'emscripten'", "old; python_version<'3.14'"]
    wheel(pip_index, "top-1", *markers)
    wheel(pip_index, "fast-1", tag=WASM)
    wheel(pip_index, "fast-2", tag=LINUX)
    assert releases("Top") == {"top-1", "fast-1"}
    with pytest.raises(pyweb.Unsupported, match="the script needs missing, which cannot run in a browser"):
        releases("missing")

    first = find_packages(["Top"])
    (kept,) = cache.entries()
    (kept.path / hashlib.sha256(first[0].content).hexdigest()).write_bytes(first[1].content)
    assert find_packages(["Top"]) == first
    shutil.rmtree(pip_index)
    shutil.rmtree(mirror)
    assert find_packages(["Top"]) == first


def test_pip_failing_to_reach_its_index_is_not_a_missing_package(pip_index, mirror, monkeypatch):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(403)

    wheel(mirror, "frames-1", tag=WASM)
    write_lock(mirror, {})
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        Thread(target=server.serve_forever).start()
        monkeypatch.delenv("PIP_NO_INDEX")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("PIP_INDEX_URL", f"http://me:secret@127.0.0.1:{server.server_port}/")
        try:
            with pytest.raises(pyweb.LoadError, match=r"cannot fetch frames: pip said .*403") as caught:
                releases("frames")
        finally:
            server.shutdown()
    assert "secret" not in str(caught.value)


def test_extras_and_conflicts_are_resolved_and_the_sites_own_packages_are_not_fetched(index):
    wheel(index, "a-2", "shared>=2")
    extras = ["plot; extra == 'plots'", "torch; extra == 'train'", "broken (>=1.*); extra == 'dev'"]
    wheel(index, "a-1", "shared", "NumPy>=2", "jinja2", "MarkupSafe", *extras, extras=["plots", "train"])
    wheel(index, "b-1", "shared<2", "a[plots]")
    for release in "shared-1", "shared-2", "plot-1", "numpy-3":
        wheel(index, release)
    own = ["pyweb[browser] @ git+https://example.org/pyweb", "numpy", "torch; sys_platform == 'linux'"]
    assert releases("a", "b", *own) == {"a-1", "b-1", "shared-1", "plot-1"}
    assert releases("a") == {"a-2", "shared-2"}


def test_pyodides_builds_come_with_their_libraries_and_the_sites_numpy(index, mirror):
    needs = ["numpy>=2", "dates>=2", "zones>=2", "unused", "sheets; extra == 'excel'"]
    wheel(mirror, "frames-3", *needs, tag=WASM, extras=["excel"])
    archive(mirror / "libmath-1.zip", {"libmath.so": ""})
    for release in "numpy-2.4", "dates-2", "zones-1", "sheets-1":
        wheel(mirror, release)
    write_lock(mirror, {"frames": ["numpy", "libmath", "dates", "zones"]})
    for release in "frames-0.1", "dates-3", "zones-2", "libmath-9":
        wheel(index, release)
    for _ in "resolved", "cached":
        assert releases("frames[excel]") == {"frames-3", "libmath-1", "dates-2", "zones-2", "sheets-1"}
    assert releases("dates", "frames<1") == {"dates-3", "frames-0.1"}


def test_a_mirror_that_cannot_be_trusted_is_refused(index, mirror):
    path = wheel(mirror, "frames-3", tag=WASM)
    write_lock(mirror, {})
    lock = (mirror / "pyodide-lock.json").read_text("utf-8")
    for files, message in [
        ({path.name: "other"}, "does not have the hash"),
        ({"pyodide-lock.json": lock.replace(path.name, "../a.whl")}, "gives it the file name"),
        ({"pyodide-lock.json": lock.replace('"2026_0"', '"2025_0"')}, "for another Pyodide"),
        ({"pyodide-lock.json": "[]"}, "not a lock file"),
    ]:
        write(mirror, files)
        with pytest.raises(pyweb.LoadError, match=f"{message}.*PYWEB_PYODIDE_MIRROR"):
            releases("frames")


def test_without_a_mirror_the_pinned_lock_file_lists_the_builds(runtime, tmp_path, monkeypatch):
    monkeypatch.delenv("PYWEB_PYODIDE_MIRROR", raising=False)
    builds = Distribution(tmp_path).builds
    assert builds["pillow"].filename.endswith(f"{WASM}.whl")
    assert {"numpy", "pillow"} <= set(builds["matplotlib"].depends)
    assert (builds["libgeos"].is_library, builds["pandas"].is_library) == (True, False)


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        ("app", "app -> middle 9 needs native>=1, which cannot run in a browser"),
        ("reserved", "the script needs reserved, which cannot run"),
        ("legacy", "legacy 1 needs numpy<2, but the site has numpy 2"),
        ("pyweb>99", "the script needs pyweb>99, but the site has pyweb"),
        ("legacy>1", r"no release for the browser fits \(the newest is 1\)"),
        ("middle[nope]==1", "middle 1 has no extra called nope"),
        ("two words", "'two words' is not a package"),
        ("--index-url=x", "is not a package"),
        ("a @ git+https://example.org/a", "the URL of a is not a wheel's"),
        ("missing.whl", "cannot read the wheel missing.whl"),
    ],
)
def test_what_cannot_run_is_named_before_the_model_is_looked_for(index, tmp_path, wanted, message):
    wheel(index, "app-1", "middle")
    wheel(index, "middle-1")
    for version in range(2, 10):
        wheel(index, f"middle-{version}", "native>=1")
    wheel(index, "reserved-0.0.1", files={"reserved/__init__.py": ""})
    wheel(index, "legacy-1", "numpy<2")
    write(tmp_path, {"app.py": SCRIPT})
    with pytest.raises(pyweb.Error, match=message):
        build_site(["./missing"], script=tmp_path / "app.py", packages=[wanted])


def test_given_wheels_need_no_index_or_mirror_and_only_what_they_lack_is_fetched(index, mirror, tmp_path):
    mine = wheel(tmp_path / "my @ wheels", "mine-1", "Other_One (>=2)", "numpy", "pytest; extra == 'dev'")
    other = wheel(tmp_path, "other_one-2", tag=WASM)
    shutil.move(mirror, tmp_path / "away")
    assert releases(mine, str(mine), f"other-one @ {other.as_uri()}") == {"mine-1", "other-one-2"}
    shutil.move(tmp_path / "away", mirror)
    wheel(index, "helper-1")
    assert releases(wheel(tmp_path, "mine-1", "helper")) == {"mine-1", "helper-1"}


@pytest.mark.parametrize(
    ("release", "requires", "options", "message"),
    [
        ("fast-1", [], {"tag": LINUX}, "not pure Python"),
        ("fast-1", [], {"tag": "cp313-cp313-pyemscripten_2025_0_wasm32"}, "built for another platform"),
        ("fast-1", [], {"files": {"fast/core.so": "\x7fELF"}}, "it holds fast/core.so"),
        ("numpy-1", [], {}, "has numpy already"),
        ("a-1", [], {"tag": "odd"}, "not a wheel"),
        ("a-1", ["b >>= 1"], {}, "malformed Requires-Dist"),
        ("a-1", ["b @ https://example.org/b.whl"], {}, "a needs b from a URL"),
    ],
)
def test_a_wheel_that_cannot_work_is_refused(index, tmp_path, release, requires, options, message):
    with pytest.raises(pyweb.Error, match=message):
        releases(wheel(tmp_path, release, *requires, **options))


INLINE = """#!/usr/bin/env python
# /// script
# requires-python = ">=3.14"
#
# dependencies = [
#   "pyweb",
#   "reader>=1",  # café
# ]
# ///
# A comment.
import pdf
"""


@pytest.mark.parametrize(("line_end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig")])
def test_inline_metadata_puts_packages_on_the_site(runtime, index, tmp_path, line_end, encoding):
    content = wheel(index, "reader-1", files={"pdf/__init__.py": "pass"}).read_bytes()
    write(tmp_path, {"app.py": (INLINE + SCRIPT).replace("\n", line_end).encode(encoding)})
    files = site_files(build_site(None, script=tmp_path / "app.py"), runtime)
    site, path = json.loads(files["site.json"]), "app/reader-1-py3-none-any.whl"
    assert site["application"]["packages"] == {path: len(content)}
    assert (files[path], site["files"][path]) == (content, hashlib.sha256(content).hexdigest())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("# ///\n", "", "not closed"),
        ("# A comment.", "# /// script\n# ///", "repeated"),
        ('"pyweb",', "pyweb,", "malformed: .*line 6"),
        ('"pyweb"', "1", "not a list of strings"),
        (">=3.14", "three", "malformed"),
    ],
)
def test_a_mistake_in_inline_metadata_is_named(index, tmp_path, old, new, message):
    write(tmp_path, {"app.py": INLINE.replace(old, new) + SCRIPT})
    with pytest.raises(pyweb.BadArgument, match=message):
        read_application(tmp_path / "app.py", None, [], [])


def test_a_script_for_other_pythons_is_shipped_with_a_warning(tmp_path, caplog):
    write(tmp_path, {"app.py": '# /// script\n# requires-python = "<3.14"\n# ///\n' + SCRIPT})
    read_application(tmp_path / "app.py", None, [], [])
    assert "app.py asks for Python <3.14, but the browser has 3.14" in caplog.text


@examples(80)
@given(
    st.lists(
        st.text(st.characters(codec="utf-8", min_codepoint=32, exclude_characters="\x7f"), max_size=6), max_size=3
    ),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.lists(st.tuples(st.integers(0, 60), st.sampled_from([*"#\n[\"'= /\\", "# ///\n", "[" * 2000])), max_size=2),
)
def test_inline_metadata_reads_back_and_damage_to_it_is_named(tmp_path_factory, dependencies, line_end, insertions):
    items = "".join(f"#   {json.dumps(each, ensure_ascii=False)},\n" for each in dependencies)
    block, path = f"# /// script\n# dependencies = [\n{items}# ]\n# ///\n", tmp_path_factory.getbasetemp() / "any.py"
    path.write_text(block + SCRIPT, "utf-8", newline=line_end)
    assert Script(path).dependencies == dependencies
    for at, piece in insertions:
        block = block[:at] + piece + block[at:]
    path.write_text(block + SCRIPT, "utf-8", newline=line_end)
    with or_refused():
        assert all(isinstance(each, str) for each in Script(path).dependencies)


@pytest.fixture(scope="module")
def sound_wheel(tmp_path_factory):
    return wheel(tmp_path_factory.mktemp("wheel"), "a-1", "b>1", files={"a.so": "\0asm"})


@examples(150)
@given(st.data())
def test_a_damaged_wheel_needs_what_it_did_or_is_refused(sound_wheel, data):
    content = sound_wheel.read_bytes()
    change = st.tuples(st.integers(0, len(content) - 1), st.sampled_from([1, 8, 12, 14, 99]) | st.integers(0, 255))
    with or_refused():
        package = read_wheel(sound_wheel.name, spoilt(content, data.draw(st.lists(change, min_size=1, max_size=3))))
        assert (package.name, package.requirements()) == ("a", [Requirement("b>1")])


def test_a_script_or_a_wheel_past_its_limit_is_refused_unread(tmp_path, sound_wheel):
    content = sound_wheel.read_bytes()
    size = content.index(b"PK\1\2") + 24  # Where the zip's directory says how large its first file is, once unpacked.
    with pytest.raises(pyweb.BadArgument, match="over 1 GiB"):
        read_wheel(sound_wheel.name, content[:size] + (1 << 30).to_bytes(4, "little") + content[size + 4 :])
    for name, read, limit in ("app.py", Script, "16 MiB"), (sound_wheel.name, releases, "1 GiB"):
        (tmp_path / name).touch()
        os.truncate(tmp_path / name, (1 << 30) + 1)
        with pytest.raises(pyweb.BadArgument, match=f"over {limit}"):
            read(tmp_path / name)
