import shutil

import pytest
from huggingface_hub import constants

from tests.weights.support import DATA, Server, save


@pytest.fixture(autouse=True)
def packs(tmp_path, monkeypatch):
    """Where this test's own, empty cache keeps its packs."""
    monkeypatch.setenv("PYWEB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "packs"


@pytest.fixture
def llama(tmp_path):
    """f16 with a tied head, and a feed-forward width that is no multiple of 32."""
    return shutil.copytree(DATA / "tiny" / "llama", tmp_path / "llama")


@pytest.fixture
def qwen3(tmp_path):
    """bf16 with a head of its own."""
    return shutil.copytree(DATA / "tiny" / "qwen3", tmp_path / "qwen3")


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
