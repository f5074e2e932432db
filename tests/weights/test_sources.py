"""How a source's name is resolved, natively and in a browser."""

import shutil
from pathlib import Path

import pytest

from pyweb.errors import BadArgument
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
