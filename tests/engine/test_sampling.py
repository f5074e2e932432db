"""Penalties, biases, log-probabilities and speculative decoding, in whole models."""

import asyncio

import numpy as np
import pytest

from tests.engine.test_batching import alone, together, tokens_of
from tests.engine.test_constrained import RECORD
from tests.engine.test_requests import load, watch
from tests.support import LOGITS_TOLERANCE, TINY, transformers_logits


async def continuation(model, tokens, **settings):
    stream = model._stream("", tokens, settings, frozenset())
    async for _ in stream:
        pass
    return stream.reply


def assert_logprobs(found, logits, size, tolerance):
    """`found` has three alternatives, and `logits` are the true ones at its place."""
    expected, tolerance = logits - np.logaddexp.reduce(logits), float(tolerance)
    for each in found, *found.top:
        assert each.logprob == pytest.approx(expected[each.token_id], abs=tolerance)
    assert len({each.token_id for each in found.top}) == 3
    assert [each.logprob for each in found.top] == pytest.approx(np.sort(expected[:size])[:-4:-1], abs=tolerance)


@pytest.mark.parametrize(("family", "device"), [("qwen3", "cpu"), ("qwen3_5", "cpu"), ("qwen3", "gpu")])
async def test_logprobs_are_those_of_transformers_whatever_the_settings(family, device):
    tokens, logits = transformers_logits(family)
    settings = {"logprobs": 3, "max_tokens": 2, "temperature": 0.5, "top_k": 5, "presence_penalty": 1, "seed": 1}
    async with await load(device, TINY / family) as model:
        size = model.tokenizer.size
        cuts = [cut for cut in range(3, len(tokens), 9) if tokens[cut] < size][:4]
        # The bias makes the first token the one that Transformers was given, so that the second can be checked too.
        asked = (continuation(model, tokens[:cut], logit_bias={tokens[cut]: 100}, **settings) for cut in cuts)
        replies = await asyncio.gather(*asked)
        assert (await continuation(model, tokens, max_tokens=1)).logprobs is None
        assert (await continuation(model, tokens, max_tokens=1, logprobs=0)).logprobs[0].top == []
    assert len(cuts) == 4
    for cut, reply in zip(cuts, replies, strict=True):
        assert [each.token_id for each in reply.logprobs] == reply.token_ids == [tokens[cut], reply.token_ids[1]]
        for found, row in zip(reply.logprobs, logits[cut - 1 : cut + 1], strict=True):
            assert_logprobs(found, row, size, LOGITS_TOLERANCE * np.abs(logits).max())


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
async def test_logprobs_under_a_schema_are_unmasked_and_cover_forced_text(family):
    tokens, logits = transformers_logits(family)
    settings, tolerance = {"schema": RECORD, "temperature": 0, "raw": True}, LOGITS_TOLERANCE * np.abs(logits).max()
    async with await load("cpu", TINY / family) as model:
        reply = await continuation(model, tokens[:20], logprobs=3, max_tokens=40, **settings)
        assert reply.token_ids == (await continuation(model, tokens[:20], max_tokens=40, **settings)).token_ids
        later = await model.logits(tokens[:20] + reply.token_ids[:-1], last=len(reply.token_ids) - 1)
    assert "the first of its keys" in reply.text
    for found, row in zip(reply.logprobs, [logits[19], *later], strict=True):
        assert_logprobs(found, row, model.tokenizer.size, tolerance)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
async def test_penalties_and_biases_follow_their_definitions(device):
    prompt, bias = [40, 41, 42, 40, 40], {40: 9, 41: 9, 50: 9, 51: 9, 52: -100}
    cases = [(0, 0), (2, 0), (0, 0.7), (-1, 1.5)]

    async def by_definition(model, presence, frequency):
        answer = []
        for _ in range(12):
            scores = (await model.logits(prompt + answer, last=1))[0, : model.tokenizer.size]
            counts = np.bincount(np.array(answer, int), minlength=len(scores))  # The prompt does not count.
            scores[[*bias]] += [*bias.values()]
            answer.append(int((scores - frequency * counts - presence * (counts > 0)).argmax()))
        return answer

    async with await load() as reference, await load(device) as model:
        expected = [await by_definition(reference, *case) for case in cases]
        settings = {"temperature": 0, "max_tokens": 12, "logit_bias": bias}
        asked = (continuation(model, prompt, presence_penalty=p, frequency_penalty=f, **settings) for p, f in cases)
        assert tokens_of(await asyncio.gather(*asked)) == expected
    assert len({tuple(answer) for answer in expected}) == len(cases)


async def load_with_cheap_rows(device, family):
    """On a real GPU a few more rows cost little, which is what makes drafts pay."""
    model = await load(device, TINY / family)
    model._engine.scheduler.step_cost = lambda rows: 1 + rows / 100 if rows <= 32 else np.inf
    model._engine.pace.observe = lambda *_: None  # How soon it reacts must not depend on this machine's speed.
    model._engine.pace.steps_per_batch = 2
    return model


# A bias toward two tokens makes a tiny model repeat itself, though not always.
REPEATING = {"max_tokens": 60, "logit_bias": {40: 30, 41: 27}, "logprobs": 1}
PENALIZED = {"temperature": 1.0, "seed": 1, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 1}


@pytest.mark.parametrize(("family", "device"), [("llama", "cpu"), ("gemma3", "cpu"), ("llama", "gpu")])
async def test_speculation_changes_no_token(family, device):
    requests = [("Hello", REPEATING | {"temperature": 0}), ("Hello", REPEATING | PENALIZED)]
    requests += [("Hello", REPEATING | PENALIZED | {"speculate": False})]
    expected = await alone(TINY / family, requests)
    async with await load_with_cheap_rows(device, family) as model:
        replies = await together(model, requests)
    assert tokens_of(replies) == tokens_of(expected)
    for reply, plain in zip(replies, expected, strict=True):
        found, wanted = ([each.logprob for each in one.logprobs] for one in (reply, plain))
        assert found == pytest.approx(wanted, abs=0.02)
    greedy, sampled, switched_off = (reply.usage for reply in replies)
    assert 5 < greedy.accepted_tokens <= greedy.drafted_tokens
    assert 5 < sampled.accepted_tokens < sampled.drafted_tokens
    assert switched_off.drafted_tokens == 0


async def test_speculation_switches_itself_off_while_drafts_would_fail():
    noisy = {"temperature": 2, "top_p": 1, "seed": 1, "max_tokens": 200}
    async with await load_with_cheap_rows("cpu", "llama") as model:
        assert (await continuation(model, [5, 6], **noisy | {"max_tokens": 50})).usage.drafted_tokens == 0
        # This repeats one token until the penalty has used up its bias.
        batches = watch(model)
        reply = await continuation(model, [5, 6], logit_bias={40: 60}, frequency_penalty=2, **noisy)
    assert reply.usage.accepted_tokens > 5
    last_drafts = max(i for i, batch in enumerate(batches) if batch.entries[0].samples > 1)
    assert sum(batch.steps for batch in batches[last_drafts + 1 :]) > 80


async def test_a_recurrent_model_drafts_nothing():
    async with await load_with_cheap_rows("cpu", "qwen3_5") as model:
        reply = await model.generate("Hello", max_tokens=30, logit_bias={40: 100})
    assert (reply.token_ids, reply.usage.drafted_tokens) == ([40] * 30, 0)
