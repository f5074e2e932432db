"""Whole models with `kv_cache="q8"`."""

import numpy as np
import pytest

import pyweb
from tests.models.test_logits import FAMILIES
from tests.routers import TOKENS, write_routed_pack
from tests.support import TINY, transformers_logits

MOST_KL = 0.02
"""Ten times what real models are allowed: the tiny ones have very peaked attention, and routers near a tie."""


def divergence(found, expected):
    found, expected = (each - np.logaddexp.reduce(each, axis=1, keepdims=True) for each in (found, expected))
    return (np.exp(expected) * (expected - found)).sum(axis=1, dtype=np.float64).mean()


@pytest.mark.parametrize("family", FAMILIES)
async def test_every_family_stays_close_to_transformers(family):
    tokens, expected = transformers_logits(family)
    async with await pyweb.load(TINY / family, quant="f16", device="cpu", kv_cache="q8") as model:
        assert 1e-6 < divergence(await model.logits(tokens), expected) < MOST_KL


async def test_dash_and_a_copied_page_on_the_gpu_in_half_the_memory(tmp_path):
    pack, logits, sizes = await write_routed_pack(tmp_path), {}, {}
    for device, kv_cache in ("gpu", "q8"), ("cpu", "q8"), ("cpu", "f16"):
        async with await pyweb.load(pack, device=device, attention="dash", kv_cache=kv_cache) as model:
            await model.logits(TOKENS[:-21], last=1)
            logits[device, kv_cache] = await model.logits(TOKENS[:-1], last=20), await model.logits(TOKENS, last=1)
            cache = model._engine.programs._blueprint.caches[0]
            sizes[device] = sum(part.nbytes for part in cache.tensors) / cache.tensors[0].shape[0]
    gpu, cpu, unrounded = map(np.concatenate, logits.values())
    assert np.abs(gpu - cpu).mean() < np.abs(cpu - unrounded).mean() / 5
    assert sizes["gpu"] == 64 * 2 * cache.heads.kv * cache.heads.width  # a byte a channel


async def test_drafts_change_no_token_behind_a_sliding_window():
    replies = []
    for speculate in False, True:
        async with await pyweb.load(TINY / "gemma3", device="cpu", kv_cache="q8") as model:
            model._engine.scheduler.step_cost = lambda rows: 1
            replies.append(await model.generate("a b c " * 40, temperature=0, max_tokens=40, speculate=speculate))
    assert replies[1].usage.drafted_tokens > 0
    assert replies[0].token_ids == replies[1].token_ids
