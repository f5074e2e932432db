import asyncio
import json
import shutil
from pathlib import Path
from urllib.parse import urljoin

import pytest
from huggingface_hub import constants

from pyweb import host, sources
from pyweb.errors import BadArgument, Unsupported
from pyweb.host.native import files
from pyweb.weights import cache
from tests.weights.support import HTML, contents, editing, flip_last_byte, load, refused, shard_of

NAME = "acme/tiny"


def test_a_hub_model_is_converted_once_and_then_needs_no_network(hub, qwen3, packs):
    hub.publish(NAME, qwen3)
    reports = []
    pack = load(NAME, progress=lambda *report: reports.append(report))
    assert (pack.name, Path(pack.folder.location).parent) == (NAME, packs)
    size = (qwen3 / "model.safetensors").stat().st_size
    assert list(dict.fromkeys(stage for stage, _, _ in reports)) == ["download", "convert"]
    assert ("download", size, size) in reports
    assert not hub.fetched("expected.npz")
    hub.requests.clear()
    assert load(NAME).folder == load(NAME, "q8").folder == pack.folder
    assert not hub.requests
    assert pack.manifest.files == load(qwen3).manifest.files


def test_a_cut_download_resumes_in_the_same_load_or_the_next(hub, qwen3):
    weights = hub.publish(NAME, qwen3) + "model.safetensors"
    size = len(hub.files[weights])
    hub.mishaps[weights] = ["cut", "cut", "drop"]
    with refused("model.safetensors cannot be fetched"):
        load(NAME)
    assert load(NAME).manifest.files == load(qwen3).manifest.files
    three_quarters = size // 2 + (size - size // 2) // 2
    assert hub.fetched(".safetensors") == [0, size // 2, three_quarters, three_quarters]


def test_another_quantization_is_made_offline_from_the_earlier_download(hub, qwen3):
    hub.publish(NAME, qwen3)
    automatic = load(NAME)
    hub.gone = True
    assert load(NAME, "f16").quant == "f16"
    assert load(NAME).folder == automatic.folder


def test_a_new_revision_is_taken_once_the_old_is_removed(hub, qwen3):
    hub.publish(NAME, qwen3)
    load(NAME)
    (qwen3 / "chat_template.jinja").write_text("newer")
    hub.publish(NAME, qwen3)
    cache.remove(*cache.entries())
    assert load(NAME).chat_template == "newer"


def test_a_pack_of_an_older_converter_is_not_used(hub, qwen3):
    hub.publish(NAME, qwen3)
    path = Path(load(NAME).folder.location)
    path.rename(path.with_name(path.name.rpartition("-")[0] + "-v0"))
    assert load(NAME).folder.location == str(path)


def test_an_unsupported_family_is_refused_before_its_weights_are_fetched(hub, qwen3):
    with editing(qwen3 / "config.json") as config:
        config["model_type"] = "mamba"
    hub.publish(NAME, qwen3)
    with refused("mamba.*llama", Unsupported):
        load(NAME)
    assert hub.fetched("config.json")
    assert not hub.fetched(".safetensors")


def test_a_misspelt_or_private_id(hub):
    with refused("acme/tinny is neither a folder here nor a model on the Hub.*spelling.*private"):
        load("acme/tinny")


def test_a_gated_model(hub, qwen3):
    hub.refusals[hub.publish(NAME, qwen3)] = (401, "GatedRepo")  # Its description is public; its files are not.
    with refused(f"{NAME} is gated. Accept its terms at {hub.url}/{NAME}"):
        load(NAME)


def test_no_network(hub):
    hub.gone = True
    with refused(f"{NAME} is neither a folder here nor cached.*Check the network"):
        load(NAME)


def test_offline_mode(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with refused("HF_HUB_OFFLINE is set"):
        load(NAME)


def test_a_captive_portal_in_place_of_the_hub(hub):
    hub.files[f"/api/models/{NAME}"] = HTML
    with refused(f"{hub.url}/{NAME} did not answer as the Hub does"):
        load(NAME)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_web_page_in_place_of_a_hub_file_is_not_cached(hub, qwen3, packs, tmp_path, name):
    path = hub.publish(NAME, qwen3) + name
    hub.files[path] = HTML
    with refused(f"{hub.url}{path} is a web page"):
        load(NAME)
    assert not list(packs.glob("*"))
    assert HTML not in contents(tmp_path / "hub").values()


@pytest.mark.parametrize("mishap", ["cut", "flip"])
def test_a_bad_hub_download_is_repeated(hub, qwen3, mishap):
    hub.mishaps[hub.publish(NAME, qwen3) + "model.safetensors"] = [mishap]
    assert load(NAME).manifest.shards == load(qwen3).manifest.shards
    assert len(hub.fetched("model.safetensors")) == 2


def test_a_hub_repository_that_holds_a_pack(hub, ready):
    hub.publish(NAME, ready)
    assert contents(Path(load(NAME).folder.location)) == contents(ready)
    hub.requests.clear()
    with refused("pack in q8", BadArgument):
        load(NAME, "q4tp")
    assert load(NAME).quant == "q8"
    assert not hub.requests


@pytest.mark.parametrize("source", ["./acme/tiny", "../tiny", "~/acme-tiny", "a/b/c", "acme/tiny/", "tiny", Path(NAME)])
def test_a_missing_path_is_not_looked_for_on_the_hub(hub, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with refused("There is no folder"):
        load(source)
    assert not hub.requests


def test_a_folder_wins_over_a_hub_id(hub, ready, tmp_path, monkeypatch):
    shutil.copytree(ready, tmp_path / NAME)
    monkeypatch.chdir(tmp_path)
    assert load(NAME).folder.location == str(tmp_path / NAME)
    assert not hub.requests


def test_a_file_or_an_unrelated_folder(qwen3, tmp_path):
    with refused("is a file"):
        load(qwen3 / "model.safetensors")
    with refused("has no config.json"):
        load(tmp_path)


@pytest.mark.parametrize("source", ["", " ", None, 7, b"bytes", "a\0b", "a\nb"])
def test_a_source_must_be_a_name(source):
    with refused("A model is named by", BadArgument):
        load(source)


def test_an_unknown_quantization_lists_the_known_ones(qwen3):
    with refused("auto, q4tp, q8, f16, not 'q5'", BadArgument):
        load(qwen3, "q5")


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
    with refused(f"Cannot fetch {server.url}/other/manifest.json"):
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
    server.mishaps[shard] = ["drop"] * files.ATTEMPTS
    with refused(f"Cannot fetch {server.url}{shard}"):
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
    server.mishaps[shard] = [mishap] * files.ATTEMPTS
    with refused(f"{server.url}{shard} {message}"):
        load(server.host(ready))
    assert not list(packs.iterdir())


def test_a_url_with_no_pack(server):
    with refused(f"{server.url}/none/manifest.json answered with HTTP status 404"):
        load(f"{server.url}/none")
    with refused("not a valid URL"):
        load(f"{server.url}/a b")


def test_a_web_folder_counts_bytes_and_stops_an_oversized_file(server, monkeypatch):
    server.files["/some%20file"] = bytes(3000)
    folder, counts = host.open_folder(server.url), []
    assert asyncio.run(folder.fetch("some file", on_bytes=counts.append)).size == counts[-1] == 3000
    monkeypatch.setattr(files, "LARGEST_DOWNLOAD", 2999)
    with refused("no file of a pack"):
        asyncio.run(folder.fetch("some file"))


@pytest.fixture
def site(server, ready, monkeypatch):
    """The rules of a browser, with this server as its site and its Hub."""
    monkeypatch.setattr(host, "IN_BROWSER", True)
    monkeypatch.setattr(host, "open_folder", lambda url: files.native_folder(urljoin(f"{server.url}/site/", url)))
    monkeypatch.setattr(sources, "HUB", server.url)
    server.host(ready, "/site/packs/x/")
    server.host(ready, "/acme/packed/resolve/main/")
    server.files["/site/site.json"] = json.dumps({"packs": [{"name": NAME, "url": "packs/x/", "size": 1}]}).encode()
    return server


@pytest.mark.parametrize("source", [NAME, "packs/x", "./packs/x/", "/site/packs/x", "{url}/site/packs/x"])
def test_a_browser_finds_its_sites_pack(site, packs, source):
    assert load(source.format(url=site.url)).folder.location == f"{site.url}/site/packs/x/"
    assert not site.fetched(".safetensors")
    assert not packs.exists()


def test_a_browser_finds_a_pack_on_the_hub_from_a_site_that_is_not_ours(site):
    del site.files["/site/site.json"]
    assert load("acme/packed").folder.location == f"{site.url}/acme/packed/resolve/main/"


def test_a_browser_cannot_convert(site):
    with refused(f"acme/checkpoint.*`pyweb convert`.*this site's: {NAME}"):
        load("acme/checkpoint")
    with refused("pack in q8", BadArgument):
        load(NAME, "f16")
