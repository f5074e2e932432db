"""Fetching the browser runtime. The registries are used for real; the CDN is a folder served on loopback."""

import dataclasses
import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from starlette.applications import Starlette
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles

from pyweb.errors import LoadError
from pyweb.server import pins, runtime
from pyweb.server.chromium import hosted

SCRIPT = b"export const answer = 42;"
PIN = pins.Pin("npm", "@scope/tool", "1.2.3", len(SCRIPT), {"dist/tool.mjs": hashlib.sha256(SCRIPT).hexdigest()})


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYWEB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def on_cdn(cache, tmp_path, monkeypatch):
    """The CDN's copy of the only pinned file, on a machine without npm."""
    script = tmp_path / "cdn" / "@scope" / "tool@1.2.3" / "dist" / "tool.mjs"
    script.parent.mkdir(parents=True)
    script.write_bytes(SCRIPT)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(runtime, "PINS", (PIN,))
    monkeypatch.setattr(runtime, "TYPESETTING", {})
    files = StaticFiles(directory=tmp_path / "cdn")
    with hosted(Starlette(routes=[Mount("/", files)])) as url:
        monkeypatch.setattr(runtime, "CDN", url.rstrip("/"))
        yield script


def stored(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_a_first_use_fetches_every_pin_and_a_second_fetches_nothing(cache):
    reports = []
    folder = runtime.fetch_runtime(lambda *report: reports.append(report))
    assert folder.parent == cache / "runtime"
    assert stored(folder) == sorted(name for pin in pins.PINS for name in pin.files)
    (typesetting,) = set(folder.parent.iterdir()) - {folder}
    assert stored(typesetting) == sorted(name for pin in pins.TYPESETTING.values() for name in pin.files)
    size = sum((folder.parent / name).stat().st_size for name in stored(folder.parent))
    assert (reports[0], reports[-1]) == (("runtime", 0, size), ("runtime", size, size))

    reports.clear()
    assert runtime.fetch_runtime(lambda *report: reports.append(report)) == folder
    assert reports == []


def test_without_npm_the_cdn_is_used(on_cdn):
    assert (runtime.fetch_runtime() / "dist/tool.mjs").read_bytes() == SCRIPT


def test_a_new_typesetting_library_does_not_move_python(on_cdn, cache, monkeypatch):
    folder = runtime.fetch_runtime()
    monkeypatch.setattr(runtime, "TYPESETTING", {"tool": PIN})
    assert runtime.fetch_runtime() == folder
    assert len(stored(cache)) == 2


def test_a_damaged_file_is_fetched_again(on_cdn):
    script = runtime.fetch_runtime() / "dist/tool.mjs"
    script.write_bytes(SCRIPT.replace(b"42", b"43"))
    runtime.fetch_runtime()
    assert script.read_bytes() == SCRIPT


def test_several_first_uses_at_once_all_succeed(on_cdn):
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: runtime.fetch_runtime(), range(4)))
    assert stored(folder) == ["dist/tool.mjs"]


def test_a_file_with_another_hash_is_refused_and_not_kept(on_cdn, cache):
    on_cdn.write_text("<!doctype html>")
    with pytest.raises(LoadError, match=r"@scope/tool 1\.2\.3.*dist/tool\.mjs does not have its pinned hash"):
        runtime.fetch_runtime()
    assert stored(cache) == []


def test_a_missing_file_names_its_url(on_cdn):
    on_cdn.unlink()
    with pytest.raises(LoadError, match=r"http://127.*/@scope/tool@1\.2\.3/dist/tool\.mjs answered .*404"):
        runtime.fetch_runtime()


def test_a_failure_of_pip_is_one_line(cache, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setattr(runtime, "PINS", (dataclasses.replace(pins.JINJA, version="0.0.0"),))
    with pytest.raises(LoadError, match=r"jinja2 0\.0\.0.*pip said 'ERROR: Could not find") as caught:
        runtime.fetch_runtime()
    assert "\n" not in str(caught.value)


def test_a_cache_that_cannot_be_written_names_the_way_out(cache):
    cache.write_text("a file, not a folder")
    with pytest.raises(LoadError, match="PYWEB_CACHE"):
        runtime.fetch_runtime()
