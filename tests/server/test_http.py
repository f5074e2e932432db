"""The headers that make a second visit cheap, and those that keep other sites out."""

import asyncio
import re
import shutil
import tempfile

import httpx
import pytest
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

from pyweb.errors import BadArgument, LoadError
from pyweb.loader import open_pack
from pyweb.server.chromium import check_site, hosted
from pyweb.server.http import create_app
from pyweb.server.security import parse_host_name, parse_origin
from pyweb.server.site import Site
from pyweb.server.static_files import FileTable
from tests.support import TINY

ORIGIN = "https://notebook.example"


@pytest.fixture(scope="module")
def pack():
    return asyncio.run(open_pack(TINY / "llama", "f16"))


@pytest.fixture(scope="module")
def client(pack):
    app = create_app([pack], hosts=["models.example"], origins=[ORIGIN])
    with hosted(app) as url, httpx.Client(base_url=url, trust_env=False, timeout=None) as client:
        yield client


@pytest.fixture(scope="module")
def paths(client, pack):
    site = client.get("site.json").json()
    folder = site["packs"][0]["url"]
    return {
        "page": "",
        "listing": "site.json",
        "our wheel": site["runtime"]["wheels"][-1],
        "manifest": folder + "manifest.json",
        "config": folder + "config.json",
        "wasm": site["runtime"]["pyodide"].replace(".mjs", ".asm.wasm"),
        "shard": folder + pack.manifest.shards[0].file,
    }


def test_only_files_named_by_their_contents_are_immutable_and_all_revalidate(client, paths):
    responses = {name: client.get(path) for name, path in paths.items()}
    caching = {name: response.headers["Cache-Control"] for name, response in responses.items()}
    assert {name for name, value in caching.items() if value != "no-cache"} == {"wasm", "shard"}
    assert "immutable" in caching["wasm"] and "immutable" in caching["shard"]
    assert len({response.headers["ETag"] for response in responses.values()}) == len(paths)
    for name, response in responses.items():
        again = client.get(paths[name], headers={"If-None-Match": f'"other", W/{response.headers["ETag"]}'})
        assert (again.status_code, again.content) == (304, b"")
        assert client.get(paths[name], headers={"If-None-Match": '"other"'}).content == response.content


@pytest.mark.parametrize("name", ["shard", "wasm", "our wheel"])
def test_a_range_is_of_the_file_s_own_bytes(client, paths, name):
    whole = client.get(paths[name]).content
    part = client.get(paths[name], headers={"Range": "bytes=1000-"})
    assert (part.status_code, part.content) == (206, whole[1000:])
    assert part.headers["Content-Range"] == f"bytes 1000-{len(whole) - 1}/{len(whole)}"
    assert client.get(paths[name], headers={"Range": f"bytes={len(whole)}-"}).status_code == 416
    assert client.get(paths[name], headers={"Range": "bytes=1000-", "If-Range": '"other"'}).content == whole


def test_the_runtime_is_compressed_for_those_who_ask_and_weights_never(client, paths):
    zipped, plain = (client.get(paths["wasm"], headers={"Accept-Encoding": each}) for each in ("br, gzip", "gzip;q=0"))
    assert zipped.content == plain.content and zipped.headers["ETag"] != plain.headers["ETag"]
    assert int(zipped.headers["Content-Length"]) < len(plain.content) / 2
    assert "Accept-Encoding" in zipped.headers["Vary"] and "Content-Encoding" not in plain.headers
    assert "Content-Encoding" not in client.get(paths["shard"]).headers


@pytest.mark.filterwarnings("error")  # Replacing the folder must not warn of a leak.
def test_temporary_copies_come_back_if_cleared_away_and_end_with_the_server(tmp_path, monkeypatch):
    app = create_app([])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with hosted(app) as url, httpx.Client(base_url=url, trust_env=False, timeout=None) as client:
        listing = client.get("site.json").json()
        (folder,) = tmp_path.iterdir()
        shutil.rmtree(folder)
        assert client.get("site.json").json() == listing
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("path", ["", "worker.js"])
def test_the_page_and_its_worker_run_only_the_site_s_scripts(client, path):
    policy = client.get(path).headers["Content-Security-Policy"].split("; ")
    assert {"default-src 'self'", "script-src 'self' 'wasm-unsafe-eval'", "base-uri 'none'"} <= set(policy)


def test_the_host_header_must_be_a_known_name_or_an_address(client):
    known = ["localhost:8000", "127.0.0.1", "[::1]:80", "192.0.2.7:8000", "Models.Example.:443"]
    unknown = ["other.example", "localhost.other.example", "127.0.0.1.other.example", "a@localhost", ""]
    found = {host: client.get("site.json", headers={"Host": host}).status_code for host in known + unknown}
    assert found == dict.fromkeys(known, 200) | dict.fromkeys(unknown, 400)


def test_only_an_allowed_origin_may_read(client, paths):
    def allowed(response):
        return response.headers.get("Access-Control-Allow-Origin")

    assert allowed(client.get(paths["shard"], headers={"Origin": ORIGIN})) == ORIGIN
    assert allowed(client.get(paths["shard"], headers={"Origin": ORIGIN + ".other"})) is None
    resuming = {"Origin": ORIGIN, "Access-Control-Request-Method": "GET", "Access-Control-Request-Headers": "range"}
    assert client.options(paths["shard"], headers=resuming).status_code == 200
    with hosted(create_app([])) as url:
        assert allowed(httpx.get(url + "site.json", headers={"Origin": ORIGIN}, trust_env=False)) is None


@pytest.mark.parametrize(
    ("parse", "text"),
    [(parse_origin, "example.org"), (parse_origin, "null"), (parse_host_name, "https://a.b"), (parse_host_name, "*")],
)
def test_a_name_or_origin_that_could_never_match_is_an_error(parse, text):
    with pytest.raises(BadArgument, match="--allow-"):
        parse(text)


def test_a_check_fails_with_what_the_page_shows(pack):
    page = HTMLResponse("<body data-state=failed><p role=alert>No GPU here.")
    with pytest.raises(LoadError, match="the page says: No GPU here"):
        list(check_site(Starlette(routes=[Route("/", page)]), Site([pack])))


def test_a_replaced_file_leaves_no_temporary_copy(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    table = FileTable({}, immutable=re.compile("none"))
    with hosted(Starlette(routes=[Route("/{path:path}", table.respond)])) as url:
        for version in b"first", b"second":
            table.replace({"a.zip": version})
            assert httpx.get(url + "a.zip", trust_env=False).content == version
        assert [path.read_bytes() for path in tmp_path.glob("*/*")] == [b"second"]


def test_a_file_that_is_deleted_under_the_server_gets_one_message(tmp_path, caplog):
    (file := tmp_path / "shard.safetensors").write_bytes(b"weights")
    table = FileTable({file.name: file}, immutable=re.compile(".*"))
    file.unlink()
    with hosted(Starlette(routes=[Route("/{path:path}", table.respond)])) as url:
        responses = [httpx.get(url + file.name) for _ in range(2)]
    assert all(each.status_code == 404 and "start the server again" in each.text for each in responses)
    assert caplog.text.count("shard.safetensors was deleted") == 1
