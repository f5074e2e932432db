"""How a source's name is resolved, natively and in a browser."""

import json
import shutil
from pathlib import Path
from urllib.parse import urljoin

import pytest

from pyweb import host
from pyweb import loader as sources
from pyweb.errors import BadArgument
from pyweb.host.native import files
from tests.weights.support import load, refused

NAME = "acme/tiny"


@pytest.mark.parametrize("source", ["./acme/tiny", "../tiny", "~/acme-tiny", "a/b/c", "acme/tiny/", "tiny", Path(NAME)])
def test_a_missing_path_is_not_looked_for_on_the_hub(hub, tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    with refused("there is no folder"):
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
    with refused("a model is named by", BadArgument):
        load(source)


def test_an_unknown_quantization_lists_the_known_ones(qwen3):
    with refused("auto, q4tp, q8, f16, not 'q5'", BadArgument):
        load(qwen3, "q5")


@pytest.fixture
def site(server, ready, monkeypatch):
    """Makes loading behave as in a browser, with this server as the site and the Hub."""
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
