import numpy as np
import pytest

from tests.engine.test_rerank import BERT, CLOSE, DOCUMENTS, QUERIES
from tests.server.openai.support import BODIES, CHAT, CHATS, EMBEDDER, RERANKER


def post(api, route="rerank", **changes):
    body = BODIES["rerank"] | {"query": QUERIES[0], "documents": DOCUMENTS} if route == "rerank" else BODIES[route]
    return api.http.post(route, json=body | changes).json()


def test_results_come_best_first(api):
    best = np.argsort(-BERT[:4]).tolist()
    answer = post(api, documents=[{"text": DOCUMENTS[0]}, *DOCUMENTS[1:4]])
    assert answer["results"] == [
        {"index": i, "relevance_score": pytest.approx(BERT[i], abs=CLOSE["atol"]), "document": {"text": DOCUMENTS[i]}}
        for i in best
    ]
    bare = post(api, documents=DOCUMENTS[:4], top_n=2, return_documents=False)["results"]
    assert [(each["index"], len(each)) for each in bare] == [(index, 2) for index in best[:2]]
    assert post(api, query="~", documents=["~~", "~" * 99])["usage"]["total_tokens"] == 6 + 64


def test_refusals(api):
    for changes, param, code in [
        ({"model": CHAT}, "model", "invalid_value"),
        ({"model": EMBEDDER}, "model", "invalid_value"),
        ({"documents": [{"image": "a.png"}]}, "documents", "invalid_value"),
        ({"truncation": False}, "documents", "context_length_exceeded"),
    ]:
        error = post(api, **changes)["error"]
        assert (error["param"], error["code"]) == (param, code)
    assert "send it to /v1/rerank" in post(api, CHATS, model=RERANKER)["error"]["message"]
    assert "does not embed" in post(api, "embeddings", model=RERANKER)["error"]["message"]
