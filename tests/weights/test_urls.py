"""Packs at a URL, natively."""

import asyncio
import ssl
import sys
from pathlib import Path

import pytest

from pyweb import host
from pyweb.host.native import download
from tests.server.support import certificate
from tests.weights.server import HTML, Server
from tests.weights.support import contents, flip_last_byte, load, refused, shard_of


@pytest.fixture
def shard(ready):
    return f"/pack/{shard_of(load(ready)).name}"


def test_a_url_is_cached_and_loads_with_the_server_gone(server, ready, shard):
    url = server.host(ready)
    pack = load(url)
    assert contents(Path(pack.folder.location)) == contents(ready)
    assert load(url.rstrip("/")).folder == pack.folder
    server.gone = True
    assert load(url).folder == pack.folder
    assert len(server.fetched(shard)) == 1
    with refused(f"cannot fetch {server.url}/other/manifest.json"):
        load(f"{server.url}/other")


def test_a_url_follows_its_server(server, ready, llama):
    assert load(server.host(ready)).name == "qwen3"
    assert load(server.host(Path(load(llama).folder.location))).name == "llama"


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_resumes(server, ready, shard, ranges):
    url = server.host(ready)
    server.mishaps[shard], server.ranges = ["cut"], ranges
    assert contents(Path(load(url).folder.location)) == contents(ready)
    assert server.fetched(shard) == [0, len(server.files[shard]) // 2]


def test_a_download_that_failed_keeps_its_finished_files_for_the_next_try(server, ready, shard):
    url = server.host(ready)
    server.mishaps[shard] = ["drop"] * download.ATTEMPTS
    with refused(f"cannot fetch {server.url}{shard}"):
        load(url)
    assert contents(Path(load(url).folder.location)) == contents(ready)
    assert len(server.fetched("/tokenizer.json")) == 1


def test_a_byte_flipped_on_the_way_or_in_the_cache_costs_only_that_shard(server, ready, shard):
    url = server.host(ready)
    server.mishaps[shard] = ["flip"]
    flip_last_byte(shard_of(load(url)))
    assert contents(Path(load(url).folder.location)) == contents(ready)
    assert (len(server.fetched(shard)), len(server.fetched("/tokenizer.json"))) == (3, 1)


@pytest.mark.parametrize(("mishap", "message"), [("flip", "does not match its SHA-256"), ("html", "is a web page")])
def test_a_wrong_shard_is_named_and_nothing_is_cached(server, ready, shard, packs, mishap, message):
    server.mishaps[shard] = [mishap] * download.ATTEMPTS
    with refused(f"{server.url}{shard} {message}"):
        load(server.host(ready))
    assert not list(packs.iterdir())


def test_a_url_with_no_pack(server):
    with refused(f"{server.url}/none/manifest.json answered with HTTP status 404"):
        load(f"{server.url}/none")
    with refused("not a valid URL"):
        load("http://127.0.0.1:port/pack")


def test_a_web_folder_counts_bytes_and_stops_an_oversized_file(server, monkeypatch):
    server.files["/some file"] = bytes(3000)
    folder, counts = host.open_folder(server.url), []
    assert asyncio.run(folder.fetch("some file", on_bytes=counts.append)).size == counts[-1] == 3000
    monkeypatch.setattr(download, "LARGEST_DOWNLOAD", 2999)
    with refused("no file of a pack"):
        asyncio.run(folder.fetch("some file"))


@pytest.mark.parametrize("path", ["/mon modèle/", "/mon%20mod%C3%A8le/"])
def test_an_address_may_have_spaces_and_accents(server, ready, path):
    server.host(ready, "/mon modèle/")
    assert load(server.url + path).name == "qwen3"


def test_a_busy_server_is_given_the_time_that_it_asks_for(server, ready, shard, pauses):
    server.mishaps[shard] = [(429, {"Retry-After": 7}), (503, {})]
    assert contents(Path(load(server.host(ready)).folder.location)) == contents(ready)
    assert pauses == [7, 2]


def test_a_server_that_asks_for_too_long_keeps_what_has_come(server, ready, shard, pauses):
    server.mishaps[shard] = [(429, {"Retry-After": 3600})]
    with refused(f"{shard} answered with HTTP status 429; try again later"):
        load(server.host(ready))
    load(server.host(ready))
    assert (pauses, len(server.fetched("/tokenizer.json"))) == ([], 1)


@pytest.mark.parametrize("page", [HTML, b"\xef\xbb\xbf\r\n<!-- portal -->" + HTML, b'<meta http-equiv="refresh">'])
def test_a_captive_portal_is_named_unless_the_pack_is_cached(server, ready, page):
    pack = load(server.host(ready))
    server.files = dict.fromkeys(["/pack/manifest.json", "/other/manifest.json"], page)
    assert load(f"{server.url}/pack").folder == pack.folder
    with refused(f"{server.url}/other/manifest.json is a web page"):
        load(f"{server.url}/other")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process add to the system's certificates")
def test_https_trusts_the_systems_certificates_though_python_has_none(tmp_path, monkeypatch):
    """python.org's Python for macOS is like that."""
    monkeypatch.setattr(ssl, "_create_default_https_context", lambda: ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT))
    cert, key = certificate(tmp_path)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(cert, key)
    with Server(tls) as server:
        server.files["/a"] = b"private"
        with refused("certificate verify failed"):
            download.download(f"{server.url}/a")
        monkeypatch.setenv("SSL_CERT_FILE", cert)
        assert download.download(f"{server.url}/a") == b"private"
        with refused("not valid for 'localhost'"):
            download.download(f"https://localhost:{server.server_port}/a")
        server.shutdown()
