import numpy as np

import pyweb.sync as library
from tests.cli.support import error_of, pyweb, result_of
from tests.support import TINY

EMBED = ["embed", "--model", TINY / "bert", "--device", "cpu"]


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
    assert "the model takes 100" in error_of(*EMBED, piped=b"~" * 200)
