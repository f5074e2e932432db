"""What the server sends, and what it keeps to itself."""

import asyncio
import base64
import csv
import dataclasses
import email
import hashlib
import http.client
import io
import json
import shutil
import tomllib
import zipfile
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from pyweb.host import open_folder
from pyweb.loader import open_pack
from pyweb.results import no_progress
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from pyweb.server.runtime import ensure_runtime
from pyweb.server.site import Site, site_files
from pyweb.server.wheels import own_wheel
from pyweb.weights.pack import Pack
from tests.support import ROOT, TINY


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """A pack in a folder that also holds something private, as does the folder above."""
    folder = tmp_path_factory.mktemp("models") / "pack"
    shutil.copytree(asyncio.run(open_pack(str(TINY / "llama"), "f16", no_progress)).folder.location, folder)
    (folder / "private.txt").write_text("private")
    (folder.parent / "beside.txt").write_text("private")
    return asyncio.run(Pack.open(open_folder(str(folder))))


@pytest.fixture(scope="module")
def get(pack):
    with hosted(create_app(Site([pack], 100))) as url:

        def get(path):
            # http.client sends a path as it is, dots and all.
            with closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
                connection.request("GET", "/" + path)
                response = connection.getresponse()
                response.body = response.read()
                return response

        yield get


def renamed(pack, name):
    return Pack(pack.folder, dataclasses.replace(pack.manifest, name=name), {})


def test_the_listing_leads_to_every_file_of_the_pack(get, pack):
    site = json.loads(get("site.json").body)
    size = sum(len(get(f"packs/llama/{name}").body) for name in pack.manifest.files)
    assert site["packs"] == [{"name": pack.name, "url": "packs/llama/", "size": size, "embeds": False}]
    assert site["context"] == 100
    for name in ["manifest.json", *pack.manifest.files]:
        assert get("packs/llama/" + name).body == Path(pack.folder.location, name).read_bytes()


@pytest.mark.parametrize(
    "path",
    [
        "packs/llama/private.txt",
        "packs/llama/../beside.txt",
        "packs/llama/%2e%2e/beside.txt",
        "packs/llama/",
        "packs/other/manifest.json",
        "../pyproject.toml",
    ],
)
def test_nothing_else_is_served(get, path):
    assert get(path).status == 404


def test_files_have_the_types_that_browsers_insist_on(get):
    pyodide = json.loads(get("site.json").body)["runtime"]["pyodide"]
    types = {
        "": "text/html",
        "worker.js": "text/javascript",
        pyodide: "text/javascript",
        pyodide.replace(".mjs", ".asm.wasm"): "application/wasm",
    }
    assert {path: get(path).headers.get_content_type() for path in types} == types


def test_packs_with_awkward_or_equal_names_get_plain_and_distinct_urls(pack):
    names = ["org/Model-1.7B", "other/model-1.7b", "<img onerror=x>", "..", "雨"]
    files = site_files(Site([renamed(pack, name) for name in names]), ensure_runtime())
    listed = json.loads(files["site.json"])["packs"]
    assert [each["name"] for each in listed] == names
    slugs = ["model-1.7b", "model-1.7b-2", "img-onerror-x", "model", "model-2"]
    assert [each["url"] for each in listed] == [f"packs/{slug}/" for slug in slugs]


def test_our_wheel_holds_the_running_package_and_a_true_record():
    wheel = zipfile.ZipFile(io.BytesIO(own_wheel().content))
    assert wheel.read("pyweb/errors.py") == (ROOT / "pyweb/errors.py").read_bytes()
    assert wheel.read("pyweb/static/gpu.js") == (ROOT / "static/gpu.js").read_bytes()
    assert sum(name.endswith(".wgsl") for name in wheel.namelist()) == len(list(ROOT.glob("shaders/**/*.wgsl"))) > 0
    assert not [name for name in wheel.namelist() if name.endswith(".pyc")]

    (record,) = [name for name in wheel.namelist() if name.endswith("/RECORD")]
    hashes = {name: digest for name, digest, _ in csv.reader(wheel.read(record).decode().splitlines())}
    assert sorted(hashes) == sorted(wheel.namelist())
    for name in set(hashes) - {record}:
        digest = base64.urlsafe_b64decode(hashes[name].removeprefix("sha256=") + "=")
        assert digest == hashlib.sha256(wheel.read(name)).digest()


def test_our_wheel_requires_what_the_project_requires_in_a_browser():
    wheel = zipfile.ZipFile(io.BytesIO(own_wheel().content))
    (metadata,) = [email.message_from_bytes(wheel.read(name)) for name in wheel.namelist() if name.endswith("METADATA")]
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert metadata.get_all("Requires-Dist") == [each for each in declared if "!= 'emscripten'" not in each]
