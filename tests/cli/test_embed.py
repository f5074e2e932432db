import numpy as np

import pyweb.sync as library
from pyweb.host.native.cpu import CpuDevice
from tests.cli.in_process import error_of, pyweb, result_of
from tests.cli.support import EMBED
from tests.support import TINY


def test_a_vector_for_each_line_of_a_file_or_a_pipe(tmp_path):
    with library.load(TINY / "bert", device="cpu") as model:
        expected = model.embed(["the sky", "é"], kind="query")
    (tmp_path / "mes textes é.txt").write_bytes("the sky\r\n\r\né".encode("utf-16"))
    result = result_of(*EMBED, "--kind", "query", tmp_path / "mes textes é.txt")
    assert result["texts"] == ["the sky", "é"]
    np.testing.assert_allclose(result["embeddings"], expected, atol=1e-5)
    printed = pyweb(*EMBED, "--prefix", "Ask: ", piped="the sky\né\n".encode()).stdout
    np.testing.assert_allclose(np.loadtxt(printed.splitlines()), expected, atol=1e-5)


def test_errors(tmp_path):
    assert "missing.txt" in error_of(*EMBED, tmp_path / "missing.txt")
    assert "only blank lines" in error_of(*EMBED, piped=b" \n\n")
    assert "over 1,000,000 lines" in error_of(*EMBED, piped=b"a\n" * 1_000_001)
    assert "line 3 has over 4 MiB" in error_of(*EMBED, "--truncate", piped=b"a\n\n" + "雨".encode() * 1_500_000)


def test_many_lines_keep_their_order():
    three = result_of(*EMBED, piped=b"a\nb\n\nc")["embeddings"]
    np.testing.assert_allclose(result_of(*EMBED, piped=b"a\nb\n\nc\n" * 50)["embeddings"], three * 50, atol=1e-5)


def test_a_line_that_is_too_long_is_named_without_waiting_for_the_work(monkeypatch):
    reads, read = [], CpuDevice.read
    monkeypatch.setattr(CpuDevice, "read", lambda *arguments: reads.append(1) or read(*arguments))
    assert "line 1 has 202 tokens" in error_of(*EMBED, piped=b"~" * 200)
    for_loading = len(reads)
    error = error_of(*EMBED, piped=b"a\n\n" * 2000 + b"~" * 200)
    assert "line 4001 has 202 tokens and the model takes 100" in error
    # The good lines fill 47 steps, of which at most two begin while each of 8 batches is tokenized.
    assert len(reads) - 2 * for_loading <= 16
