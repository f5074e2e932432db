"""The `serve` command, as a process."""

import json
import signal
import socket
import subprocess
import sys
import urllib.request

import pytest

from tests.browser.harness import ROOT, TINY

SERVE = [sys.executable, "-m", "pyweb", "serve", "--model", str(TINY / "llama")]


def error_of(*arguments):
    result = subprocess.run([*SERVE, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (1, "")
    (line,) = [line for line in result.stderr.splitlines() if line != "Converting..."]
    return line


def test_it_prints_a_loopback_url_and_ends_quietly_on_ctrl_c():
    command = [*SERVE, "--port", "0", "--quant", "f16", "--context", "64"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http://127.0.0.1:")
            site = json.load(urllib.request.urlopen(url + "site.json"))
            manifest = json.load(urllib.request.urlopen(url + site["packs"][0]["url"] + "manifest.json"))
            assert (site["context"], manifest["quant"]) == (64, "f16")
            process.send_signal(signal.SIGINT)
            output, notices = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, output) == (0, "")
    assert "Traceback" not in notices


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"Port {port} is in use" in error_of("--port", str(port))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--port", "65536"], "--port is 65536"),
        (["--port", "0", "--context", "0"], "context"),
        (["--port", "0", "--context", "1000000"], "context"),
        (["--port", "0", "--host", "a..b"], "--host 'a..b'"),
        (["--port", "0", "--quant", "q3"], "q3"),
        (["--port", "0", "--model", "./no/such/folder"], "no/such/folder"),
    ],
)
def test_a_bad_argument_is_one_line(arguments, cause):
    assert cause in error_of(*arguments)
