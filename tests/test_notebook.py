"""pyweb in a real Jupyter kernel: its progress bars, and what a cell shows of its objects."""

import subprocess
import sys

import pytest
from jupyter_client.manager import start_new_kernel

import pyweb
import pyweb.sync
from tests.support import TINY

LOAD = f"load({str(TINY / 'llama')!r}, device='cpu', quant='f16'"


@pytest.fixture(scope="module")
def run():
    """Runs a cell, and returns the last state of each of its displays."""
    manager, client = start_new_kernel(startup_timeout=600)

    def run(code):
        messages = []
        reply = client.execute_interactive(code, output_hook=messages.append, timeout=600)["content"]
        assert reply["status"] == "ok", reply
        shown = [message["content"] for message in messages if message["msg_type"].endswith("display_data")]
        return list({each["transient"]["display_id"]: each["data"] for each in shown}.values())

    run("import pyweb, pyweb.sync")
    yield run
    client.stop_channels()
    manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(("wait", "module"), [("await ", "pyweb"), ("", "pyweb.sync")])
def test_a_cell_has_bars_unless_the_caller_takes_the_progress(run, wait, module):
    (loading,) = run(f"model = {wait}{module}.{LOAD})")
    assert "Loading: 100%" in loading["text/plain"].splitlines()

    (bars,) = run(f"for _ in range(2): {wait}model.generate_many(['a', 'b', 'c'], max_tokens=2)")
    assert bars["text/plain"] == "Generating: 3 of 3"
    assert '<progress value="3" max="3"' in bars["text/html"]
    (bars,) = run(f"{wait}model.generate_many(iter('ab'), max_tokens=2)")
    assert bars["text/plain"] == "Generating: 2"

    assert run(f"{wait}model.generate_many(['a', 'b'], lambda *report: None, max_tokens=2)") == []
    assert run(f"{wait}{module}.{LOAD}, progress=lambda *report: None)") == []


def test_embedding_has_a_bar_but_not_for_one_text(run):
    run(f"embedder = await pyweb.load({str(TINY / 'bert')!r}, device='cpu')")
    assert [bars["text/plain"] for bars in run("await embedder.embed(['a', 'b'])")] == ["Embedding: 2 of 2"]
    assert run("await embedder.embed(['a'])") == []


def test_ipython_in_a_terminal_prints_nothing(tmp_path):
    code = f"import pyweb.sync; print(len(pyweb.sync.{LOAD}).generate_many(['a', 'b'], max_tokens=1)))"
    command = [sys.executable, "-m", "IPython", f"--ipython-dir={tmp_path}", "--colors=nocolor", "-c", code]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "2\n"


@pytest.mark.parametrize(
    ("parameters", "gpu_bytes", "sizes"),
    [(134_515_008, 151_200_000, ("135M", "151 MB")), (999_885_952, 2_345_000_001, ("1B", "2.35 GB"))],
)
def test_info_reads_as_one_line(parameters, gpu_bytes, sizes):
    info = pyweb.Info("a/b", "llama", parameters, "q8", 8192, "gpu", "H200", gpu_bytes)
    assert repr(info) == "<Info 'a/b': llama, {} parameters, q8, context 8,192, on gpu (H200, {})>".format(*sizes)


def test_a_reply_shows_its_whole_answer_and_none_of_its_lists():
    usage, call = pyweb.Usage(1200, 0, 500, 0.1, 1.0), pyweb.ToolCall("c", "add", {"a": 1})
    text = "word\n" * 100
    assert repr(pyweb.Reply(text, [7] * 500, "stop", usage)) == (
        f"<Reply text={text!r}, finish_reason='stop', 1,200 + 500 tokens>"
    )
    shown = repr(pyweb.Reply("", [7] * 500, "tool_calls", usage, "First " + "hm " * 500 + "last.", [call]))
    assert "reasoning='First hm" in shown and "last.'" in shown and repr(call) in shown and len(shown) < 250


def test_a_model_and_a_stream_show_their_state():
    with pyweb.sync.load(TINY / "llama", device="cpu", quant="f16") as model:
        described = repr(model.info).removeprefix("<Info ").removesuffix(">")
        assert described.startswith("'llama': llama, ") and repr(model) == f"<sync.Model {described}>"
        stream = model.stream("Hello", temperature=0, max_tokens=6)
        assert repr(stream) == "<sync.Stream read='', not started>"
        first = next(stream)
        assert repr(stream) == f"<sync.Stream read={first!r}, unfinished>"
        text = first + "".join(stream)
        assert repr(stream) == f"<sync.Stream read={text!r}, finish_reason='length'>"
    assert repr(model) == f"<sync.Model {described}, closed>"
