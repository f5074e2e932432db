"""The decode loop under a grammar, against the plainest way to obey one."""

import numpy as np
import pytest

from pyweb.engine.sequence import Sequence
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
