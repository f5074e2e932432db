import numpy as np
import pytest

from tests.cli.in_process import error_of, pyweb, result_of
from tests.engine.test_rerank import BERT, CLOSE, DOCUMENTS, QUERIES
from tests.support import TINY

RERANK = ["rerank", "--model", TINY / "bert_reranker", "--quant", "f16", "--device", "cpu", QUERIES[0]]


def test_lines_come_best_first_with_their_scores(tmp_path):
    (tmp_path / "notes.txt").write_bytes("\r\n\r\n".join(DOCUMENTS[:3]).encode("utf-16"))
    best = np.argsort(-BERT[:3])
    assert result_of(*RERANK, tmp_path / "notes.txt")["results"] == [
        {"line": 2 * index + 1, "score": pytest.approx(BERT[index], abs=CLOSE["atol"]), "text": DOCUMENTS[index]}
        for index in best
    ]
    printed = pyweb(*RERANK, "--top", "2", piped="\n".join(DOCUMENTS[:3]).encode()).stdout.decode()
    scores, texts = zip(*(line.split("\t") for line in printed.splitlines()), strict=True)
    assert list(texts) == [DOCUMENTS[index] for index in best[:2]]
    np.testing.assert_allclose(np.array(scores, float), BERT[best[:2]], **CLOSE)


def test_a_line_stays_text_and_a_long_one_can_be_refused():
    assert pyweb(*RERANK, piped=b"\x1b[2J").stdout.endswith(b"\t\\x1b[2J\n")
    assert "line 3 has" in error_of(*RERANK, "--no-truncate", piped=b"a\n\n" + b"~" * 70)
