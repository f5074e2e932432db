"""`serve --api`: its flags, and how it shuts down."""

import os
import signal
import socket
import subprocess

import openai
import pytest

from pyweb.cli.serve import serve
from pyweb.errors import BadArgument
from tests.cli.support import command
from tests.server.openai.support import PATIENCE, Api, asking
from tests.support import ROOT, TINY, altered

KEY = "open-sesame"


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("PYWEB_API_KEY", raising=False)


@pytest.fixture
def nothing_binds(monkeypatch):
    def create_server(*_, **__):
        raise BadArgument("would listen")

    monkeypatch.setattr(socket, "create_server", create_server)


@pytest.mark.parametrize(
    ("flags", "outcome"),
    [
        ({"api": True}, "would listen"),
        ({"api": True, "host": "::1"}, "would listen"),
        ({"api": True, "host": "0.0.0.0"}, "give --api-key"),
        ({"api": True, "host": "::"}, "give --api-key"),
        ({"api": True, "host": "0.0.0.0", "api_key": KEY}, "would listen"),
        ({"api": True, "allow_host": ["models.example"]}, "--allow-host.*give --api-key"),
        ({"api": True, "api_key": ""}, "--api-key is empty"),
        ({"api": True, "api_key": KEY + "\n"}, "printable ASCII"),
        ({"api": True, "device": "tpu"}, "device must be"),
        ({"api": True, "check": True}, "--check"),
        ({"host": "0.0.0.0"}, "would listen"),
        ({"api_key": KEY}, "add --api"),
        ({"device": "cpu"}, "add --api"),
        ({"kv_cache_tokens": 9000}, "add --api"),
        ({"api": True, "kv_cache_tokens": 0}, "at least 1"),
        ({"api": True, "kv_cache_tokens": 100, "context": 200}, "at least 200"),
    ],
)
def test_flags_are_checked_before_anything_listens(nothing_binds, flags, outcome):
    with pytest.raises(BadArgument, match=outcome) as caught:
        serve(**flags)
    assert KEY not in str(caught.value)


def test_each_model_needs_a_name_of_its_own_and_there_must_be_one(tmp_path):
    namesakes = [str(TINY / "llama"), str(altered("qwen3", tmp_path / "llama"))]
    with pytest.raises(BadArgument, match="two models are named llama"):
        serve(namesakes, api=True, device="cpu", port=0)
    (tmp_path / "app.py").write_text("import pyweb\n@pyweb.expose\ndef greet(): return 'Hello'\n")
    with pytest.raises(BadArgument, match="no model to run"):
        serve(script=tmp_path / "app.py", context=64, api=True, port=0)


def test_the_kv_caches_budget_reaches_the_models_that_generate():
    with pytest.raises(BadArgument, match=r"kv_cache_tokens is 20, .* context of 8192"):
        serve([str(TINY / "bert"), str(TINY / "llama")], api=True, device="cpu", port=0, kv_cache_tokens=20)


@pytest.mark.posix
def test_it_serves_two_models_behind_a_key_and_ends_quietly_in_the_middle_of_an_answer():
    models = ["--model", TINY / "llama", "--model", TINY / "bert", "--context", "8000", "--device", "cpu"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"PYWEB_API_KEY": KEY}}
    with subprocess.Popen(command("serve", "--api", "--port", "0", *models), cwd=ROOT, text=True, **options) as process:
        try:
            api = Api(process.stdout.readline().strip(), key=KEY)
            assert api.http.get("models").status_code == 401
            assert api.client.embeddings.create(model="bert", input="Why?").data[0].embedding
            with pytest.raises(openai.BadRequestError, match="holds 8000"):
                api.client.chat.completions.create(**asking("sky " * 9000, model="llama"))

            unfinished = api.connection()
            unfinished.request(
                "POST", "/v1/embeddings", headers={"Content-Length": 9, "Authorization": f"Bearer {KEY}"}
            )
            answer = api.client.chat.completions.create(**asking(model="llama", stream=True, temperature=0))
            next(answer)
            process.send_signal(signal.SIGINT)
            with pytest.raises(openai.APIError, match="shutting down"):
                list(answer)
            output, notices = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert (process.returncode, output) == (0, "")
    assert notices.endswith("needs its key.\n") and KEY not in notices
