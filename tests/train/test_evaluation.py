import json
import shutil
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

from pyweb.errors import BadArgument
from pyweb.train import corpus, evaluation
from tests.cli.in_process import error_of
from tests.cli.support import MODEL
from tests.support import TINY, altered, transformers_logits
from tests.train.support import DECODERS, HELD_OUT, output_of, result_of, with_models
from tests.weights.support import checkpoint_tensors, refused, save

LLAMA = TINY / "llama"


class Numerals:
    """A tokenizer whose words are token ids in base 36, so that a text can give exactly the tokens of a fixture."""

    def __init__(self, opening=(), closing=()):
        self.opening, self.closing = opening, closing

    def encode(self, text, add_special_tokens=True):
        ids = [int(word, 36) for word in text.split()]
        return [*self.opening, *ids, *self.closing] if add_special_tokens else ids


def spelt(ids):
    return " ".join(np.base_repr(token, 36) for token in ids)


def softmax(logits):
    weights = np.exp(logits.astype(np.float64))
    return weights / weights.sum(axis=1, keepdims=True)


def measured(ids, *sources, device="cpu"):
    async def work(model, reference=None):
        for each in filter(None, (model, reference)):
            each.tokenizer = Numerals()
        return await evaluation.measure(model, spelt(ids), len(ids), reference)

    return with_models(work, *sources, device=device)


@pytest.mark.parametrize(("family", "device"), [(family, "cpu") for family in DECODERS] + [("llama", "gpu")])
def test_perplexity_is_that_of_transformers_logits(family, device, monkeypatch):
    monkeypatch.setattr(evaluation, "_LOGIT_ROWS", 7)
    ids, logits = transformers_logits(family)
    found = measured(ids, (TINY / family, "f16"), device=device)
    likelihoods = softmax(logits)[np.arange(len(ids) - 1), ids[1:]]
    assert found.perplexity == pytest.approx(np.exp(-np.log(likelihoods).mean()), rel=5e-3)
    assert (found.tokens, found.kl, found.top_token_agreement) == (len(ids) - 1, None, None)


def test_kl_runs_from_the_reference_to_the_model(tmp_path):
    ids, logits = transformers_logits("llama")
    sharper = shutil.copytree(LLAMA, tmp_path / "sharper")  # Scaling the last norm scales every logit.
    tensors = checkpoint_tensors(LLAMA)
    tensors["model.norm.weight"] *= 4
    safetensors.numpy.save_file(tensors, sharper / "model.safetensors")
    p, q = softmax(logits[:-1]), softmax(logits[:-1] * 4)
    forward, backward = (p * np.log(p / q)).sum(axis=1).mean(), (q * np.log(q / p)).sum(axis=1).mean()
    assert backward != pytest.approx(forward, rel=0.05)
    found = measured(ids, (sharper, "f16"), (LLAMA, "f16"))
    assert (found.kl, found.top_token_agreement) == (pytest.approx(forward, rel=5e-3), 1)


def test_kl_covers_exactly_the_positions_asked_for(monkeypatch):
    monkeypatch.setattr(evaluation, "_LOGIT_ROWS", 7)
    ids, _ = transformers_logits("llama")

    async def check(model, reference):
        found = await evaluation.evaluate(model, reference, [ids], slice(40, None))
        p, q = softmax((await reference.logits(ids))[40:]), softmax((await model.logits(ids))[40:])
        assert found.kl == pytest.approx((p * np.log(p / q)).sum(axis=1).mean(), rel=1e-3)

    with_models(check, (LLAMA, "q4tp"), (LLAMA, "f16"))


def test_agreement_counts_the_same_top_tokens():
    ids, logits = transformers_logits("llama")
    coarse = with_models(lambda model: model.logits(ids), (LLAMA, "q4tp"))
    expected = np.mean(coarse.argmax(axis=1)[:-1] == logits.argmax(axis=1)[:-1])
    assert 0 < expected < 1
    assert measured(ids, (LLAMA, "q4tp"), (LLAMA, "f16")).top_token_agreement == pytest.approx(expected)


def test_logits_of_a_whole_window_are_never_held(tmp_path):
    vocabulary, window = 20_000, 1024
    wide = altered("llama", tmp_path / "wide", vocab_size=vocabulary)
    tensors = checkpoint_tensors(LLAMA)
    table = tensors["model.embed_tokens.weight"]
    tensors["model.embed_tokens.weight"] = np.resize(table, (vocabulary, table.shape[1]))
    safetensors.numpy.save_file(tensors, wide / "model.safetensors")

    async def peak(model):
        tracemalloc.start()
        try:
            assert (await evaluation.measure(model, HELD_OUT * 4, window, max_tokens=window)).tokens >= window - 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert with_models(peak, (wide, "f16")) < window * vocabulary * 4 / 2


def test_each_window_begins_with_the_bos_token():
    tokenizer = Numerals(opening=[1], closing=[2])
    assert list(corpus.Windows(tokenizer, "3 4 5 6 7", 3)) == [[1, 3, 4], [1, 5, 6], [1, 7]]
    assert list(corpus.Windows(tokenizer, "3 4 5 6 7", 3, max_tokens=3)) == [[1, 3, 4], [1, 5]]
    with pytest.raises(BadArgument, match="no room for text"):
        corpus.Windows(tokenizer, "3 4", 1)


def test_a_text_tokenized_in_pieces_has_the_same_tokens(monkeypatch):
    monkeypatch.setattr(corpus, "_CHUNK_CHARACTERS", 50)

    async def check(model):
        (tokens,) = corpus.Windows(model.tokenizer, HELD_OUT, 10_000)
        assert tokens == model.tokenizer.encode(HELD_OUT)
        (tokens,) = corpus.Windows(model.tokenizer, "雨" * 170, 10_000)
        assert model.tokenizer.decode(tokens, skip_special_tokens=True) == "雨" * 170

    with_models(check, (LLAMA, "f16"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(HELD_OUT)
    return tmp_path / "text.txt"


def test_a_checkpoint_is_compared_at_f16_and_a_pack_as_it_is(text, tmp_path):
    save(LLAMA, tmp_path / "pack", "q4tp")
    arguments = ["perplexity", text, "--device", "cpu", "--model", tmp_path / "pack", "--context", 64]
    result = result_of(*arguments, "--against", LLAMA)
    assert (result["quant"], result["against_quant"], result["context"]) == ("q4tp", "f16", 64)
    assert result["kl"] > 0.01 and 0 < result["top_token_agreement"] < 1 < result["perplexity"]
    lines = output_of(*arguments, "--against", tmp_path / "pack").splitlines()
    assert f"{result['tokens']} tokens" in lines[0]
    assert [line.split()[-1] for line in lines[1:]] == [f"{result['perplexity']:.3f}", "q4tp", "0.0000", "100.0%"]


def test_a_text_saved_by_windows_measures_the_same(text, tmp_path):
    (other := tmp_path / "texte sauvé.txt").write_bytes(f"\n{HELD_OUT.rstrip()}".replace("\n", "\r\n").encode("utf-16"))
    plain, saved = (result_of("perplexity", path, *MODEL, "--device", "cpu") for path in (text, other))
    assert plain == saved
    assert (plain["kl"], plain["top_token_agreement"], plain["context"]) == (None, None, 512)


@pytest.mark.parametrize(
    ("content", "problem"),
    [(None, "cannot read"), (b" \n", "is empty"), (b"caf\xe9", "save it as UTF-8")],
)
def test_unusable_files(tmp_path, content, problem):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with refused(problem, BadArgument):
        output_of("perplexity", tmp_path / "text", "--model", TINY / "qwen3", "--device", "cpu")


def test_one_token_is_too_few():
    with refused("too short", BadArgument):
        measured([5], (LLAMA, "f16"))


def test_models_with_different_tokenizers_are_not_compared(text, tmp_path):
    model = json.loads((LLAMA / "tokenizer.json").read_text("utf-8"))["model"]
    other = altered("llama", tmp_path / "other", "tokenizer.json", model=model | {"merges": []})
    assert "different tokens" in error_of("perplexity", text, *MODEL, "--device", "cpu", "--against", other)
