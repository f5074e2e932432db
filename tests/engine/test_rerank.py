"""Rerankers against sentence-transformers' `CrossEncoder.predict`."""

import asyncio
import json

import numpy as np
import pytest

import pyweb
import pyweb.sync
from tests.engine.test_embed import watch_steps
from tests.support import DATA, TINY, altered

RECORDED = json.loads((DATA / "reranked.json").read_text("utf-8"))
QUERIES, DOCUMENTS, SCORES = RECORDED["queries"], RECORDED["documents"], RECORDED["scores"]
REAL = "cross-encoder/ms-marco-MiniLM-L6-v2"
TINY_RERANKERS = [name for name in SCORES if name != REAL]
BERT = np.array(SCORES["bert_reranker"][0])
CLOSE = {"atol": 5e-4, "rtol": 0}


def scores_of(folder):
    with pyweb.sync.load(folder, quant="f16", device="cpu") as model:
        return model.rerank(QUERIES[0], DOCUMENTS)


@pytest.mark.parametrize("name", TINY_RERANKERS)
def test_tiny_models_with_pairs_of_every_length(name):
    with pyweb.sync.load(TINY / name, quant="f16", device="cpu") as model:
        found = np.array([model.rerank(query, iter(DOCUMENTS)) for query in QUERIES])
        assert model.rerank("Why?", []).shape == (0,)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, SCORES[name], **CLOSE)


@pytest.mark.parametrize(("quant", "error"), [("f16", 0.01), ("q8", 0.1)])
def test_the_real_model(quant, error):
    with pyweb.sync.load(REAL, quant=quant, device="cpu") as model:
        np.testing.assert_allclose(model.rerank(QUERIES[0], DOCUMENTS[:6]), SCORES[REAL][0][:6], atol=error)


async def test_several_callers_share_a_step_and_each_hears_its_progress():
    heard = []
    async with await pyweb.load(TINY / "bert_reranker", quant="f16", device="cpu") as model:
        steps = watch_steps(model)
        calls = (model.rerank(QUERIES[0], [each], lambda *report: heard.append(report)) for each in DOCUMENTS[:3])
        np.testing.assert_allclose(np.concatenate(await asyncio.gather(*calls)), BERT[:3], **CLOSE)
    assert steps == [3]
    assert heard == [("rerank", 0, 1)] * 3 + [("rerank", 1, 1)] * 3


@pytest.mark.parametrize(
    "older",
    [
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}},
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
        {},
    ],
)
def test_the_activation_where_older_versions_saved_it_and_by_default(tmp_path, older):
    folder = altered("bert_reranker", tmp_path / "model", **older)
    for name in "modules.json", "config_sentence_transformers.json":
        (folder / name).unlink()
    found = scores_of(folder)
    np.testing.assert_allclose(1 / (1 + np.exp(-found)) if older else found, BERT, **CLOSE)


def test_token_types_are_used_only_if_the_tokenizer_gives_them(tmp_path):
    def with_class(name):
        settings = {"model_input_names": None, "tokenizer_class": name}
        return scores_of(altered("bert_reranker", tmp_path / name, "tokenizer_config.json", **settings))

    np.testing.assert_allclose(with_class("BertTokenizerFast"), BERT, **CLOSE)
    assert np.abs(with_class("XLMRobertaTokenizer") - BERT).max() > 0.01


def test_errors(tmp_path):
    with pyweb.sync.load(TINY / "bert_reranker", device="cpu") as model:
        with pytest.raises(pyweb.ContextOverflow, match=r"document 1 has 65 tokens with the query, and .* takes 64"):
            model.rerank("~", ["~" * 60, "~" * 61], truncate=False)
        for query, documents in ("a", "one text"), ("a", ["a", None]), (["a"], ["a"]), ("a", 1):
            with pytest.raises(pyweb.BadArgument, match=r"query|document"):
                model.rerank(query, documents)
        for call in model.generate, model.embed, model.logits:
            with pytest.raises(pyweb.Unsupported, match=r"is a reranker, which \w+ nothing; use rerank"):
                call(["a"])
    for name in "bert", "llama":
        with pyweb.sync.load(TINY / name, device="cpu") as model, pytest.raises(pyweb.Unsupported, match="not a rer"):
            model.rerank("a", ["a"])
    with pytest.raises(pyweb.Unsupported, match="a classifier with 3 labels"):
        scores_of(altered("bert_reranker", tmp_path / "nli", id2label=dict.fromkeys("012", "label")))
    with pytest.raises(pyweb.Unsupported, match=r"activation 'mine.Tanh' is not supported"):
        file = "config_sentence_transformers.json"
        scores_of(altered("bert_reranker", tmp_path / "own", file, activation_fn="mine.Tanh"))
