"""The decode loop under a grammar, against the plainest way to obey one."""

import numpy as np
import pytest

from pyweb.engine.sequence import Sequence
from pyweb.nn.ops.sampler import Sampling
from pyweb.text.grammar import GrammarCompiler, json_value
from pyweb.text.grammar.rules import sequence, text_until, text_without
from tests.engine.test_requests import load, prefilled, watch
from tests.support import TINY

RECORD = {
    "type": "object",
    "properties": {"the first of its keys": {"type": "string", "maxLength": 5}, "the second": {"type": "boolean"}},
    "required": ["the first of its keys", "the second"],
}


async def one_at_a_time(model, matcher, prompt, count):
    tokens, forced = list(prompt), 0
    while len(tokens) < len(prompt) + count and not matcher.finished:
        forced += (token := matcher.forced()) is not None
        if token is None:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little"))
            token = int(allowed[(await model.logits(tokens, last=1))[0, allowed].argmax()])
        matcher.push(token)
        tokens.append(token)
    return tokens[len(prompt) :], forced


@pytest.mark.parametrize(("family", "device"), [("llama", "gpu"), ("llama", "cpu"), ("qwen3_5", "cpu")])
async def test_running_ahead_and_feeding_forced_text_change_no_token(family, device):
    async with await load("cpu", TINY / family) as reference, await load(device, TINY / family) as model:
        engine, prompt = model._engine, model.tokenizer.encode("Once there was")
        grammars = GrammarCompiler(model.tokenizer, frozenset(), engine.programs.sampler.vocabulary, ())
        # Free text, in which steps are sent ahead, ends at a character that the model is known to come to.
        free, _ = await one_at_a_time(reference, grammars.matcher(text_until("\0\0"), prompt), prompt, 12)
        text = model.tokenizer.decode(free)
        ending = max(set(text) - {"\ufffd"}, key=text.index)
        rule = sequence(text_until(ending), json_value(RECORD))
        expected, forced = await one_at_a_time(reference, grammars.matcher(rule, prompt), prompt, 200)
        assert forced > 5

        found = [
            token async for token in engine.generate(Sequence(prompt, 200, matcher=grammars.matcher(rule, prompt)))
        ]
        assert found == expected
        assert model.tokenizer.decode(found).endswith("}")
        # Neither the mask nor the steps that overshot it outlast the request.
        replies = [
            await each.generate("Once there was", raw=True, temperature=0, max_tokens=8) for each in (model, reference)
        ]
        assert replies[0].token_ids == replies[1].token_ids


async def test_a_recurrent_model_never_prefills_its_reply_again():
    async with await load("cpu", TINY / "qwen3_5") as model:
        engine, prompt = model._engine, model.tokenizer.encode("Once there was")
        grammars = GrammarCompiler(model.tokenizer, frozenset(), engine.programs.sampler.vocabulary, ())
        # Noise has many parts of characters, and after each the mask changes.
        expected, _ = await one_at_a_time(model, grammars.matcher(text_without("\0\0"), prompt), prompt, 40)
        batches, matcher = watch(model), grammars.matcher(text_without("\0\0"), prompt)
        assert [token async for token in engine.generate(Sequence(prompt, 40, matcher=matcher))] == expected
        assert 0 < prefilled(batches) <= len(prompt)


async def test_steps_run_ahead_inside_a_long_string():
    async with await load() as model:
        bias = {model.tokenizer.token_id('"'): 50, 70: 100}
        settings = {"schema": {"type": "string"}, "logit_bias": bias, "max_tokens": 60}
        batches, scheduler, waits = watch(model), model._engine.scheduler, []
        awaits_mask = scheduler.awaits_mask
        scheduler.awaits_mask = lambda batch: waits.append(awaits_mask(batch)) or waits[-1]
        reply = await model.generate("Hello", temperature=0, **settings)
    assert reply.token_ids[-50:] == [70] * 50
    assert sum(waits) < 30
    assert prefilled(batches) == reply.usage.prompt_tokens


# With logprobs, forced text is sampled under masks of one token.
@pytest.mark.parametrize(("device", "logprobs"), [("cpu", None), ("cpu", 0), ("gpu", None)])
async def test_a_second_reply_under_a_schema_waits_for_few_masks(device, logprobs):
    keys = {key: {"type": "boolean"} for key in "abcdef"}
    rule = json_value({"type": "object", "properties": keys, "required": [*keys]})
    async with await load() as reference, await load(device) as model:
        engine, prompt, waits = model._engine, model.tokenizer.encode("Once there was"), []
        engine.pace.observe, engine.pace.steps_per_batch = lambda *_: None, 4  # whatever this machine's speed
        grammars = GrammarCompiler(model.tokenizer, frozenset(), engine.programs.sampler.vocabulary, ())
        expected, _ = await one_at_a_time(reference, grammars.matcher(rule, prompt), prompt, 200)
        awaits_mask, counts = engine.scheduler.awaits_mask, []
        engine.scheduler.awaits_mask = lambda batch: waits.append(awaits_mask(batch)) or waits[-1]
        for _ in range(2):
            reply = Sequence(prompt, 200, Sampling(logprobs=logprobs), matcher=grammars.matcher(rule, prompt))
            assert [token async for token in engine.generate(reply)] == expected
            counts.append(sum(waits))
            waits.clear()
    assert counts[1] < counts[0] / 2


async def test_the_token_that_reaches_a_limit_on_length_is_not_mispredicted_in_later_replies():
    async with await load() as model:
        bias = {model.tokenizer.token_id('"'): 50, 70: 100}
        settings = {"schema": {"type": "string", "maxLength": 50}, "logit_bias": bias, "temperature": 0}
        model._engine.pace.observe = lambda *_: None
        batches, tokens_prefilled = watch(model), []
        for _ in range(4):
            assert (await model.generate("Hello", **settings)).token_ids.count(70) == 50
            tokens_prefilled.append(prefilled(batches))  # After each wrong prediction, a token is prefilled.
            batches.clear()
    assert tokens_prefilled[3] <= tokens_prefilled[1]
