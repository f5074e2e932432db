"""The `serve` command, as a process."""

import json
import re
import signal
import socket
import ssl
import subprocess
import urllib.error
import urllib.request

import pytest

import pyweb
from pyweb.cli.serve import serve
from pyweb.cli.site_options import build_site
from tests.browser.harness import serving
from tests.cli.support import command, error_of
from tests.server.support import certificate
from tests.support import ROOT, TINY, altered

SERVE = command("serve", "--model", TINY / "llama")


def test_it_prints_a_loopback_url_and_ends_quietly_on_ctrl_c():
    serving_f16 = [*SERVE, "--port", "0", "--quant", "f16", "--context", "64", "--kv-cache", "q8", "--exact"]
    with subprocess.Popen(serving_f16, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            site = json.load(urllib.request.urlopen(url + "site.json"))
            manifest = json.load(urllib.request.urlopen(url + site["packs"][0]["url"] + "manifest.json"))
            assert (site["context"], site["kv_cache"], site["exact"], manifest["quant"]) == (64, "q8", True, "f16")
            process.send_signal(signal.SIGINT)
            output, notices = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, output) == (0, "")
    assert "Traceback" not in notices


def test_a_chat_with_only_embedding_models_gets_a_notice(capsys):
    for names, noticed in (["bert"], True), (["bert_reranker"], True), (["bert", "llama"], False):
        build_site([str(TINY / name) for name in names])
        assert ("cannot chat" in capsys.readouterr().err) == noticed


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port} is in use" in error_of("serve", "--port", port)


def test_an_unknown_model_is_one_line_that_lists_the_known_ones(tmp_path):
    unknown = altered("llama", tmp_path / "unknown", model_type="mamba")
    assert re.search("mamba.*qwen3", error_of("serve", "--port", "0", "--model", unknown))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"port": 65536}, "--port is 65536"),
        ({"context": 0}, "context"),
        ({"context": 1_000_000}, "context"),
        ({"host": "a..b"}, "--host 'a..b'"),
        ({"allow_origin": ["https://example.org/page"]}, "--allow-origin"),
        ({"cert": ROOT / "pyproject.toml"}, "certificate .*pyproject.toml"),
        ({"key": ROOT / "pyproject.toml"}, "--cert"),
        ({"quant": "q3"}, "q3"),
        ({"models": ["./no/such/folder"]}, "no/such/folder"),
        ({"reload": True}, "--reload follows a script's files"),
        ({"reload": True, "script": ROOT / "app.py", "check": True}, "leave --reload out"),
        ({"check": True}, "found no no-such-browser"),
    ],
)
def test_a_bad_argument_is_one_line(flags, cause, monkeypatch):
    monkeypatch.setenv("CHROMIUM", "no-such-browser")
    monkeypatch.setattr("pyweb.server.http.serve_until_stopped", lambda *_: None)
    with pytest.raises(pyweb.Error, match=cause) as caught:
        serve(**{"models": [str(TINY / "llama")], "port": 0} | flags)
    assert "\n" not in str(caught.value)


def test_https_a_second_model_a_host_name_and_an_origin(tmp_path):
    cert, key = certificate(tmp_path)
    models = ["--model", str(TINY / "llama"), "--model", str(TINY / "qwen3"), "--quant", "f16"]
    access = ["--allow-host", "Models.Example", "--allow-origin", "https://Notebook.example:443/"]
    with serving(*models, "--cert", cert, "--key", key, *access) as url:

        def get(**headers):
            request = urllib.request.Request(url + "site.json", headers=headers)
            return urllib.request.urlopen(request, context=ssl.create_default_context(cafile=cert))

        assert url.startswith("https://127.0.0.1:")
        response = get(Host="models.example", Origin="https://notebook.example")
        assert response.headers["Access-Control-Allow-Origin"] == "https://notebook.example"
        assert len(json.load(response)["packs"]) == 2
        with pytest.raises(urllib.error.HTTPError, match="400"):
            get(Host="other.example")


def test_check_answers_and_comes_back_with_the_server_gone():
    result = subprocess.run([*SERVE, "--quant", "f16", "--check"], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    first, answer, second = result.stdout.splitlines()
    assert first.startswith("First visit: the model was ready") and "server gone: the model was ready" in second
    assert answer.startswith("Answer: ") and "sky" not in answer and len(answer) > len("Answer: ''")
