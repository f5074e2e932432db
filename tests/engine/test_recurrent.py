"""Qwen3.5's state cannot be rewound, yet every request must get a fresh model's answer."""

import numpy as np
import pytest

import pyweb
from tests.engine.test_requests import SAMPLED, load
from tests.support import LOGITS_TOLERANCE, TINY, relative_error

MODEL = TINY / "qwen3_5"
OPENING = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why is the sky blue?"}]


async def fresh_tokens(prompt, **settings):
    async with await pyweb.load(MODEL, quant="f16", device="cpu") as model:
        return (await model.generate(prompt, **SAMPLED | settings)).token_ids


def tokens_through(model, messages):
    text = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)
    return model.count_tokens(text, raw=True)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
async def test_a_later_turn_prefills_only_from_the_last_assistant_message(device):
    async with await load(device, MODEL) as model:
        messages = OPENING
        reply = await model.generate(messages, **SAMPLED)
        for turn in range(5):  # more turns than there are checkpoints
            earlier = messages
            messages = [*messages, {"role": "assistant", "content": "Edited."}, {"role": "user", "content": f"{turn}?"}]
            reply = await model.generate(messages, **SAMPLED | {"max_tokens": 6})
            assert reply.usage.cached_tokens == tokens_through(model, earlier)
        assert reply.token_ids == await fresh_tokens(messages, max_tokens=6)

        another_chat = [OPENING[0], {"role": "user", "content": "Tell me a story."}]
        reply = await model.generate(another_chat, **SAMPLED)
        assert reply.usage.cached_tokens == tokens_through(model, OPENING[:1])
        assert reply.token_ids == await fresh_tokens(another_chat)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
async def test_steps_past_a_stop_or_a_cancel_leave_no_trace(device):
    expected = await fresh_tokens(OPENING)
    async with await load(device, MODEL) as model:
        async with model.stream(OPENING, **SAMPLED) as stream:
            for _ in range(3):
                await anext(stream)
        sampled, read = stream._sequence.tokens, stream.reply.usage.prompt_tokens + len(stream.reply.token_ids)
        assert len(sampled) > read

        # A prompt that goes on from the last token read, or sampled, is the one that a later state would tempt.
        for tokens in [*sampled[: read - 1], 50, 60], [*sampled[:-1], 50, 60]:
            async with await pyweb.load(MODEL, quant="f16", device="cpu") as fresh:
                assert relative_error(await model.logits(tokens, 1), await fresh.logits(tokens, 1)) < LOGITS_TOLERANCE

        stop = next(text for token in expected[5:] if (text := model.tokenizer.decode([token])).isalpha())
        assert (await model.generate(OPENING, stop=stop, **SAMPLED)).finish_reason == "stop"
        assert (await model.generate(OPENING, **SAMPLED)).token_ids == expected


async def test_raw_prompts_and_a_stream_that_gave_way(monkeypatch):
    monkeypatch.setattr("pyweb.stream._PATIENCE", 0)
    async with await load("cpu", MODEL) as model:
        paused = model.stream("Once there was", raw=True, **SAMPLED)
        await anext(paused)
        await model.logits(np.arange(20))
        async for _ in paused:
            pass
    assert paused.reply.token_ids == await fresh_tokens("Once there was", raw=True)
