"""DASH in whole models."""

import dataclasses
import json

import numpy as np
import pytest

import pyweb
from pyweb.weights.dash import read_dash_config
from tests.engine.test_requests import SAMPLED, load
from tests.routers import SMALL, TOKENS, write_routed_pack
from tests.support import LOGITS_TOLERANCE, TINY, relative_error, transformers_logits


@pytest.mark.parametrize("device", ["cpu", "gpu"])
async def test_chunked_prefill_equals_decoding_and_both_differ_from_dense(tmp_path, device):
    pack = await write_routed_pack(tmp_path)
    async with await load("cpu", pack) as dense, await load("cpu", pack, attention="dash") as reference:
        dense_logits, expected = await dense.logits(TOKENS), await reference.logits(TOKENS)
    async with await load(device, pack, attention="dash") as model:
        stepped = np.concatenate([await model.logits(TOKENS[: i + 1], last=1) for i in range(len(TOKENS))])
        assert relative_error(stepped, expected) < LOGITS_TOLERANCE
        assert relative_error(await model.logits(TOKENS), stepped) < LOGITS_TOLERANCE
    assert relative_error(expected[-30:], dense_logits[-30:]) > 10 * LOGITS_TOLERANCE


@pytest.mark.parametrize(
    ("family", "layer", "device"),
    [
        *[("llama", 1, "cpu"), ("qwen2", 0, "cpu"), ("olmo2", 1, "cpu"), ("lfm3", 3, "cpu"), ("qwen3_5", 1, "gpu")],
        *[(family, 1, "cpu") for family in ("granitemoe", "qwen3_moe", "qwen3_5_moe")],
    ],
)
async def test_reading_every_block_with_no_prior_is_transformers_attention(tmp_path, family, layer, device):
    tokens, expected = transformers_logits(family)
    dash = dataclasses.replace(SMALL, layers=(f"model.layers.{layer}.self_attn",), top_k=4)
    pack = await write_routed_pack(tmp_path, dash, sigma=1e9, family=family)
    async with await load(device, pack, attention="dash") as model:
        assert relative_error(await model.logits(tokens), expected) < LOGITS_TOLERANCE


@pytest.mark.parametrize("device", ["cpu", "gpu"])
async def test_cancelling_reuse_and_a_growing_cache_leave_the_summaries_right(tmp_path, device):
    pack, opening = await write_routed_pack(tmp_path), "Once there was a little model. " * 4
    prompt = opening + "It was running in a tab, 1234567890. " * 10
    async with await load("cpu", pack, attention="dash") as fresh:
        expected = await fresh.generate(prompt, raw=True, **SAMPLED)
    async with await load(device, pack, attention="dash") as model:
        async with model.stream(opening + "~" * 50, raw=True, **SAMPLED) as stream:
            await anext(stream)
        reply = await model.generate(prompt, raw=True, **SAMPLED)
    assert reply.usage.cached_tokens % SMALL.block
    assert reply.usage.prompt_tokens + len(reply.token_ids) > 256
    assert reply.token_ids == expected.token_ids


async def test_a_pack_without_routers_names_the_command_that_makes_them():
    with pytest.raises(pyweb.Unsupported, match="fit-router"):
        await pyweb.load(TINY / "llama", device="cpu", attention="dash")


@pytest.mark.parametrize("change", [{"top_k": 17}, {"block": 33}, {"width": "128"}, {"layers": 3}, {"sink_blocks": 3}])
def test_settings_that_make_no_sense(change):
    assert read_dash_config(SMALL.encode(), "routers.json") == SMALL
    with pytest.raises(pyweb.LoadError, match=r"routers\.json"):
        read_dash_config(json.dumps(dataclasses.asdict(SMALL) | change).encode(), "routers.json")
