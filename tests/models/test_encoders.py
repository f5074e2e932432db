"""Encoder families, Dense modules and long texts, against sentence-transformers."""

import asyncio
import json

import numpy as np
import pytest

import pyweb
import pyweb.sync
from tests.support import DATA, TINY, altered

ENCODED = np.load(DATA / "encoders.npz")
ENCODED_TEXTS = json.loads(str(ENCODED["texts"]))
VECTOR_TOLERANCE = 1e-3
"""For each number of a unit vector."""


def embedded(folder, texts=ENCODED_TEXTS, device="cpu"):
    with pyweb.sync.load(folder, quant="f16", device=device) as model:
        return model.embed(texts, truncate=True)


@pytest.mark.parametrize(
    ("name", "longest"), [("xlm_roberta", 600), ("mpnet", 600), ("modernbert", 2048), ("embeddinggemma", 2048)]
)
async def test_short_and_long_texts_of_several_callers(name, longest):
    async with await pyweb.load(TINY / name, quant="f16", device="cpu") as model:
        assert model.info.context == longest
        assert 512 < model.count_tokens(ENCODED_TEXTS[3]) < 1024 < model.count_tokens(ENCODED_TEXTS[4])
        forwards, backwards = await asyncio.gather(
            model.embed(ENCODED_TEXTS, truncate=True), model.embed(ENCODED_TEXTS[::-1], truncate=True)
        )
    np.testing.assert_allclose(forwards, ENCODED[name], atol=VECTOR_TOLERANCE)
    np.testing.assert_allclose(backwards[::-1], ENCODED[name], atol=VECTOR_TOLERANCE)


@pytest.mark.parametrize("name", ["embeddinggemma", "mpnet"])
def test_the_kernels_with_short_and_long_texts(name):
    found = embedded(TINY / name, ENCODED_TEXTS[:4], "gpu")
    np.testing.assert_allclose(found, ENCODED[name][:4], atol=VECTOR_TOLERANCE)


def test_modernberts_config_as_it_was_published(tmp_path):
    older = {"layer_types": None, "rope_parameters": None, "global_attn_every_n_layers": 2}
    found = embedded(altered("modernbert", tmp_path / "model", **older), ENCODED_TEXTS[:3])
    np.testing.assert_allclose(found, ENCODED["modernbert"][:3], atol=VECTOR_TOLERANCE)


def test_robertas_first_positions_are_not_for_texts(tmp_path):
    folder = altered("xlm_roberta", tmp_path / "model", "tokenizer_config.json", model_max_length=None)
    np.testing.assert_allclose(embedded(folder), ENCODED["xlm_roberta"], atol=VECTOR_TOLERANCE)


def test_an_encoder_that_was_only_pretrained_is_pooled_by_its_mean(tmp_path):
    folder = altered("modernbert", tmp_path / "model", architectures=["ModernBertForMaskedLM"])
    (folder / "modules.json").unlink()
    (found,) = embedded(folder, ENCODED_TEXTS[:1])
    np.testing.assert_allclose(found / np.linalg.norm(found), ENCODED["modernbert"][0], atol=VECTOR_TOLERANCE)


@pytest.mark.parametrize(
    ("name", "file", "changes", "cause"),
    [
        ("xlm_roberta", "2_Dense/config.json", {"use_residual": True}, "use_residual in"),
        ("xlm_roberta", "2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "activation 'mish'"),
        ("xlm_roberta", "config.json", {"model_type": "deberta"}, "'deberta' is not supported.* xlm-roberta"),
        ("modernbert", "config.json", {"norm_bias": True}, "norm_bias in"),
    ],
)
def test_what_is_not_run_is_named(tmp_path, name, file, changes, cause):
    with pytest.raises(pyweb.Unsupported, match=cause):
        embedded(altered(name, tmp_path / "model", file, **changes))
