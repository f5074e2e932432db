"""Requests that run at once: they share steps and caches, and each gets the answer that it would get alone."""

import asyncio

import pytest

import pyweb
from pyweb.nn.step import PAGE
from tests.engine.test_constrained import RECORD
from tests.engine.test_requests import GREEDY, SAMPLED, load, prefilled, watch
from tests.models.test_logits import FAMILIES, load_as_hardware
from tests.routers import write_routed_pack
from tests.support import TINY

STORY = "Once there was a little model, and it was running in a tab. "
SYSTEM = {"role": "system", "content": "0123456789 " * 14}
CACHE_KINDS = ["llama", "gemma3", "qwen3_5", "gemma4", "lfm3"]
"""Full attention alone, with sliding windows, with recurrent states, with layers that share a cache, and with all three
pools."""
MIXED = [
    ("Hello", {"temperature": 0}),
    ("Hello", {"temperature": 1.0, "top_k": 20, "repetition_penalty": 1.3, "seed": 1}),
    ("Hello", {"temperature": 1.0, "top_k": 20, "repetition_penalty": 1.3, "seed": 2}),
    (STORY * 4, {"temperature": 0.8, "top_p": 0.7, "frequency_penalty": 1, "logit_bias": {50: 4}, "seed": 3}),
    (STORY * 3 + "1234567890", {"temperature": 0, "logprobs": 2, "max_tokens": 5}),
    ("Who?", {"temperature": 1.0, "schema": RECORD, "seed": 4, "max_tokens": 30}),
    ("How many?", {"temperature": 0, "schema": {"type": "array", "items": {"type": "integer"}, "minItems": 5}}),
]


def ask(model, prompt, settings):
    return model.generate(prompt, **{"max_tokens": 12} | settings)


async def alone(source, requests, **options):
    """Each request's reply from an empty prefix cache, with no other request and no drafts."""
    replies = []
    async with await pyweb.load(source, quant="f16", device="cpu", **options) as model:
        for prompt, settings in requests:
            model._engine.scheduler.blocks.clear()
            replies.append(await ask(model, prompt, settings | {"speculate": False}))
    return replies


async def together(model, requests):
    return await asyncio.gather(*(ask(model, *request) for request in requests))


def tokens_of(replies):
    return [reply.token_ids for reply in replies]


@pytest.mark.parametrize(
    ("family", "device"),
    [*((family, "cpu") for family in [*FAMILIES, "dash"]), ("dash", "gpu"), ("qwen3_5", "real gpu")],
)
async def test_requests_with_different_settings_share_steps(tmp_path, family, device):
    source, options = TINY / family, {}
    if family == "dash":
        source, options = await write_routed_pack(tmp_path), {"attention": "dash"}
    requests = MIXED if device == "cpu" else [*MIXED[:4], MIXED[5]]
    loading = load_as_hardware(source, "f16", True) if device == "real gpu" else load(device, source, **options)
    async with await loading as model:
        if device != "cpu":
            model._engine.scheduler.chunk_rows = 32  # Each larger bucket takes a software adapter long to compile.
        batches = watch(model)
        replies = await together(model, requests)
    assert tokens_of(replies) == tokens_of(await alone(source, requests, **options))
    assert replies[1].token_ids != replies[2].token_ids
    for prefill in True, False:
        assert max(len(batch.entries) for batch in batches if batch.prefill == prefill) >= 3


@pytest.mark.parametrize("family", CACHE_KINDS)
@pytest.mark.parametrize("at_once", [True, False])
async def test_a_shared_system_prompt_is_computed_and_stored_once(family, at_once):
    requests = [([SYSTEM, {"role": "user", "content": f"{i}?"}], GREEDY | {"max_tokens": 4}) for i in range(5)]
    async with await load("cpu", TINY / family) as model:
        batches = watch(model)
        replies = await together(model, requests) if at_once else [await ask(model, *each) for each in requests]
        system = model.count_tokens(f"<|im_start|>system\n{SYSTEM['content']}<|im_end|>\n", raw=True)
        pool = model._engine.scheduler.blocks.pools["full"]
    assert 2 * PAGE < system < replies[0].usage.prompt_tokens + 4 < 3 * PAGE
    assert prefilled(batches) <= system + 5 * (replies[0].usage.prompt_tokens - system)
    assert min(reply.usage.cached_tokens for reply in replies[1:]) >= system
    assert pool.capacity - len(pool.free) == 2 + 5
    assert tokens_of(replies) == tokens_of(await alone(TINY / family, requests))


@pytest.mark.parametrize("family", CACHE_KINDS)
async def test_a_small_pool_preempts_and_recomputes(family):
    # Each begins in one page and ends in three, and the pool has eight.
    requests = [(f"{i}" * 55, SAMPLED | {"raw": True, "max_tokens": 80, "logit_bias": {2: -100}}) for i in range(4)]
    async with await load("cpu", TINY / family, context=8 * PAGE) as model:
        batches, scheduler = watch(model), model._engine.scheduler
        replies = await together(model, requests)
    assert scheduler.preemptions and scheduler.blocks.evictions
    assert prefilled(batches) > sum(reply.usage.prompt_tokens for reply in replies) + PAGE / 2
    assert scheduler.blocks.pools["full"].capacity == 8
    assert tokens_of(replies) == tokens_of(await alone(TINY / family, requests))


async def test_the_pool_has_the_budget_that_it_is_given():
    async with await load(context=8 * PAGE, kv_cache_tokens=11 * PAGE) as model:
        await together(model, [(f"{i}" * 70, {"raw": True, "max_tokens": 1}) for i in range(7)])
        assert model._engine.scheduler.blocks.pools["full"].capacity == 11
    with pytest.raises(pyweb.BadArgument, match="kv_cache_tokens is 64, and one request may need"):
        await load(context=8 * PAGE, kv_cache_tokens=PAGE)


async def test_sliding_window_layers_keep_only_their_window():
    async with await load("cpu", TINY / "gemma3") as model:
        await model.logits([7] * 20 * PAGE, last=1)
        pools = model._engine.scheduler.blocks.pools
    assert (pools["full"].capacity >= 20, pools["window"].capacity) == (True, 4)


@pytest.mark.parametrize("family", CACHE_KINDS)
async def test_two_chats_that_alternate_each_keep_their_cache(family):
    async def tokens_prefilled(order):
        chats = [[], []]
        async with await load("cpu", TINY / family) as model:
            batches = watch(model)
            for which in order:
                chats[which].append({"role": "user", "content": f"{which}: and then?"})
                chats[which].append((await model.generate(chats[which], temperature=0, max_tokens=3)).message)
            return prefilled(batches), sum(model.count_tokens(chat) for chat in chats)

    (alternating, length), (in_order, _) = await tokens_prefilled([0, 1] * 8), await tokens_prefilled([0] * 8 + [1] * 8)
    assert alternating <= 1.1 * in_order
    assert alternating <= 1.6 * length  # With no cache it would be 4.5 times.


@pytest.mark.parametrize("family", CACHE_KINDS)
async def test_two_streams_read_side_by_side_each_keep_their_cache(family, monkeypatch):
    requests = [(f"{i} {STORY * 2}", SAMPLED | {"max_tokens": 20}) for i in range(2)]
    expected = await alone(TINY / family, requests)
    monkeypatch.setattr("pyweb.stream._PATIENCE", -1)  # Each pauses after every piece.
    async with await load("cpu", TINY / family) as model:
        batches, streams = watch(model), [model.stream(prompt, **settings) for prompt, settings in requests]
        while not all(stream.reply for stream in streams):
            for stream in streams:
                await anext(stream, None)
    assert tokens_of(stream.reply for stream in streams) == tokens_of(expected)
    assert prefilled(batches) <= sum(reply.usage.prompt_tokens + len(reply.token_ids) for reply in expected)


async def test_a_short_request_overtakes_a_long_one():
    async with await load() as model:
        model._engine.scheduler.chunk_rows = 32
        batches = watch(model)
        long = asyncio.ensure_future(model.generate("~" * 1500, raw=True, max_tokens=1))
        while not batches:
            await asyncio.sleep(0)
        short = await model.generate("Hello", temperature=0, max_tokens=8)
        assert len(short.token_ids) == 8
        assert prefilled(batches) < 1500 / 3
        assert (await long).usage.prompt_tokens >= 1500
