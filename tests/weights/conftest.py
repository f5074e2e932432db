import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
from huggingface_hub import constants

from pyweb.cli import main
from tests.support import TINY
from tests.weights.server import Server
from tests.weights.support import save


@pytest.fixture(autouse=True)
def packs(tmp_path, monkeypatch):
    """Gives each test an empty cache, and returns its folder of packs."""
    monkeypatch.setenv("PYWEB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "packs"


@pytest.fixture
def llama(tmp_path):
    """f16 with a tied head, and a feed-forward width that is no multiple of 32."""
    return shutil.copytree(TINY / "llama", tmp_path / "llama")


@pytest.fixture
def qwen3(tmp_path):
    """bf16 with a head of its own."""
    return shutil.copytree(TINY / "qwen3", tmp_path / "qwen3")


@pytest.fixture
def ready(qwen3, tmp_path):
    """A q8 pack's folder."""
    save(qwen3, tmp_path / "ready")
    return tmp_path / "ready"


@pytest.fixture
def server():
    with Server() as server:
        yield server
        server.shutdown()


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The server, standing in for the Hub."""
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", server.url + "/{repo_id}/resolve/{revision}/{filename}"
    )
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    return server


@pytest.fixture
def pyweb(monkeypatch, capsys):
    """Runs a command. Gives its output or, if it should fail, its one-line error."""

    def run(*arguments, fails=False):
        monkeypatch.setattr(sys, "argv", ["pyweb", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            main()
        out, err = capsys.readouterr()
        assert caught.value.code == int(fails), err
        if fails:
            (line,) = [line for line in err.splitlines() if not line.endswith("...")]
            assert not out
            return line
        return json.loads(out) if "--json" in arguments else out

    with Path(os.devnull).open() as nothing:
        monkeypatch.setattr(sys, "stdin", nothing)
        yield run


@pytest.fixture
def pauses(monkeypatch):
    """Skips and records a download's pauses. Sleeps under a second belong to other code, and still happen."""
    asked, sleep = [], time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: asked.append(seconds) if seconds >= 1 else sleep(seconds))
    return asked
