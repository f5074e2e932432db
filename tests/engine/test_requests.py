"""Streams, stops, cancelling and the cached prefix."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import pyweb
import pyweb.sync
from pyweb.engine.runner import Pace
from tests.support import TINY, altered

GREEDY = {"temperature": 0, "max_tokens": 24}
SAMPLED = {"temperature": 1.0, "top_k": 50, "repetition_penalty": 1.2, "seed": 3, "max_tokens": 40}


async def load(device="cpu", source=TINY / "llama", **options):
    model = await pyweb.load(source, quant="f16", device=device, **options)
    model._engine.pace = Pace(batches_in_flight=3, readback_seconds=0.05)  # run ahead, as on a real GPU
    return model


def watch(model):
    """A list that gets each of the model's batches as it is read back."""
    scheduler, batches = model._engine.scheduler, []
    finish = scheduler.finish
    scheduler.finish = lambda results: (batches.append(scheduler.in_flight[0]), finish(results))
    return batches


def prefilled(batches):
    return sum(len(entry.positions) for batch in batches if batch.prefill for entry in batch.entries)


async def fresh_answer(prompt, **settings):
    async with await pyweb.load(TINY / "llama", quant="f16", device="cpu") as model:
        return await model.generate(prompt, **settings)


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return request.param


async def test_the_pieces_join_to_the_reply(device):
    async with await load(device) as model:
        stream = model.stream("Hello", **SAMPLED)
        assert stream.reply is None
        pieces = [piece async for piece in stream]
        reply = stream.reply
        assert "".join(pieces) == reply.text == model.tokenizer.decode(reply.token_ids, skip_special_tokens=True)
        assert (reply.finish_reason, reply.usage.completion_tokens) == ("length", 40)
        assert reply.usage.prompt_tokens == model.count_tokens("Hello")
        assert reply.message == {"role": "assistant", "content": reply.text}
        assert reply.token_ids == (await fresh_answer("Hello", **SAMPLED)).token_ids
        assert reply.token_ids != (await model.generate("Hello", **SAMPLED | {"seed": 4})).token_ids


async def test_greedy_decoding_follows_the_logits_across_a_growth_of_the_cache(device):
    async with await load(device) as model:
        text = "word " * 200
        while len(prompt := model.tokenizer.encode(text)) > 250:
            text = text[:-1]
        reply = await model.generate(text, raw=True, **GREEDY)
        logits = await model.logits(prompt + reply.token_ids[:-1], last=len(reply.token_ids))
        assert len(prompt) + len(reply.token_ids) > 260
        assert (logits.max(axis=1) - logits[range(len(logits)), reply.token_ids]).max() < 0.02


async def test_a_stop_string_ends_the_text_and_overshooting_it_leaves_no_trace(device):
    whole = await fresh_answer("Hello", **SAMPLED)
    stop = next(whole.text[i : i + 3] for i in range(8, len(whole.text)) if whole.text[i : i + 3].isascii())
    async with await load(device) as model:
        reply = await model.generate("Hello", stop=["never said", stop], **SAMPLED)
        assert (reply.text, reply.finish_reason) == (whole.text.partition(stop)[0], "stop")
        assert reply.token_ids == whole.token_ids[: len(reply.token_ids)]
        assert not model._engine.scheduler.running
        assert (await model.generate("Hello", **SAMPLED)).token_ids == whole.token_ids


async def test_any_listed_end_token_ends_the_reply(tmp_path):
    whole = (await fresh_answer("Hello", **SAMPLED)).token_ids
    source = altered("llama", tmp_path / "model", "generation_config.json", eos_token_id=[2, whole[5]])
    async with await load(source=source) as model:
        reply = await model.generate("Hello", **SAMPLED)
    assert (reply.token_ids, reply.finish_reason) == (whole[: whole.index(whole[5])], "stop")


async def test_a_later_turn_reuses_the_prefix_and_answers_as_a_fresh_model(device):
    async with await load(device) as model:
        messages = [{"role": "user", "content": "Hello"}]
        first = await model.generate(messages, **GREEDY)
        messages += [first.message, {"role": "user", "content": "And then?"}]
        second = await model.generate(messages, **GREEDY)
        again = await model.generate(messages, **GREEDY)
    assert first.usage.cached_tokens == 0
    assert first.usage.prompt_tokens <= second.usage.cached_tokens < second.usage.prompt_tokens - 1
    assert again.usage.cached_tokens == again.usage.prompt_tokens - 1
    assert second.token_ids == again.token_ids == (await fresh_answer(messages, **GREEDY)).token_ids


async def test_cancelling_keeps_what_was_read_and_spoils_nothing(device):
    whole = await fresh_answer("Hello", **SAMPLED)
    async with await load(device) as model:
        stream, pieces = model.stream("Hello", **SAMPLED), []
        async for piece in stream:
            pieces.append(piece)
            if len(pieces) == 3:
                stream.cancel()
        reply = stream.reply
        assert (len(pieces), reply.text, reply.finish_reason) == (3, "".join(pieces), "cancelled")
        assert reply.token_ids == whole.token_ids[: len(reply.token_ids)] != []
        assert (await model.generate("Hello", **SAMPLED)).token_ids == whole.token_ids


async def test_a_task_cancelled_during_prefill_spoils_nothing(device):
    prompt = "many words " * 150
    async with await load(device) as model:
        batches, task = watch(model), asyncio.create_task(model.generate(prompt, **GREEDY))
        while not batches:
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert prefilled(batches) < model.count_tokens(prompt)
        assert (await model.generate(prompt, **GREEDY)).token_ids == (await fresh_answer(prompt, **GREEDY)).token_ids


async def test_a_stream_that_nobody_reads_gives_way_and_can_go_on_later(monkeypatch):
    monkeypatch.setattr("pyweb.stream._PATIENCE", 0)
    async with await load() as model:
        never_read, paused = model.stream("Never read"), model.stream("Hello", **SAMPLED)
        pieces = [await anext(paused)]
        other = await model.generate("Something else", **GREEDY)
        assert len(paused._tokens) < 40
        pieces += [piece async for piece in paused]
    assert never_read.reply is None
    assert other.token_ids == (await fresh_answer("Something else", **GREEDY)).token_ids
    assert "".join(pieces) == (await fresh_answer("Hello", **SAMPLED)).text


async def test_requests_at_once_each_get_their_own_answer(device):
    prompts = [f"Question {i}" for i in range(4)]
    async with await load(device) as model:
        replies = await asyncio.gather(*(model.generate(prompt, **SAMPLED) for prompt in prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.token_ids == (await fresh_answer(prompt, **SAMPLED)).token_ids


async def test_prompts_around_the_end_of_the_context(device):
    async with await load(device, context=40) as model:
        texts = {model.count_tokens("~" * n, raw=True): "~" * n for n in range(30, 45)}
        reply = await model.generate(texts[39], raw=True, temperature=0, max_tokens=10)
        assert (len(reply.token_ids), reply.finish_reason) == (1, "length")
        for count in 40, 41:
            with pytest.raises(pyweb.ContextOverflow, match=f"has {count} tokens and the context holds 40"):
                model.stream(texts[count], raw=True)
        assert len((await model.generate(texts[35], raw=True, temperature=0)).token_ids) == 5
        assert (await model.logits(range(40))).shape[0] == 40


async def test_spare_rows_of_the_token_table_are_never_chosen(device):
    async with await load(device, TINY / "qwen3") as model:
        prompt, reply = model.tokenizer.encode("Hello"), await model.generate("Hello", raw=True, **GREEDY)
        logits = await model.logits(prompt + reply.token_ids)
        assert logits.argmax(axis=1).max() >= model.tokenizer.size > max(reply.token_ids)


async def test_sampler_defaults_come_from_the_generation_config(tmp_path):
    async def answer(name, config, **settings):
        source = altered("llama", tmp_path / name, "generation_config.json", **config)
        async with await load(source=source) as model:
            return (await model.generate("Hello", max_tokens=20, seed=1, **settings)).token_ids

    assert await answer("a", {"do_sample": False, "temperature": 2.0}) == await answer("b", {}, temperature=0)
    assert await answer("c", {}) == await answer("d", {}, temperature=0.7, top_p=0.9)
    assert await answer("e", {"temperature": 3.0, "top_k": 4}) == await answer("f", {}, temperature=3, top_k=4)


async def test_closing_ends_requests_with_an_error():
    model = await load()
    running = asyncio.create_task(model.generate("Hello", temperature=1, seed=1, max_tokens=5000, stop=None))
    await asyncio.sleep(0)
    await model.close()
    await model.close()
    for request in running, model.generate("Hello"), model.logits([1]):
        with pytest.raises(pyweb.Error, match="closed"):
            await request


def test_a_model_outlives_its_event_loop(device):
    model = asyncio.run(load(device))

    async def two_at_once():
        return await asyncio.gather(model.generate("Hello", **GREEDY), model.generate("Hello", **GREEDY))

    answers = {tuple(reply.token_ids) for _ in range(2) for reply in asyncio.run(two_at_once())}
    asyncio.run(model.close())
    assert len(answers) == 1


def test_a_stream_outlives_its_event_loop():
    async def read(stream):
        return await anext(stream, None)

    model = asyncio.run(load())
    stream, loops = model.stream("Hello", **SAMPLED), 1
    while asyncio.run(read(stream)) is not None:
        loops += 1
    asyncio.run(model.close())
    assert loops > 5
    assert stream.reply.token_ids == asyncio.run(fresh_answer("Hello", **SAMPLED)).token_ids


def test_the_blocking_api_from_several_threads():
    expected = asyncio.run(fresh_answer("Hello", **SAMPLED))
    with pyweb.sync.load(TINY / "llama", quant="f16", device="cpu") as model, ThreadPoolExecutor(3) as threads:
        texts = threads.map(lambda _: "".join(model.stream("Hello", **SAMPLED)), range(3))
        assert list(texts) == [expected.text] * 3
        with model.stream("Hello", **SAMPLED) as stream:
            first = next(stream)
        assert (stream.reply.text, stream.reply.finish_reason) == (first, "cancelled")
        config = json.loads((TINY / "llama" / "config.json").read_text("utf-8"))
        assert (model.info.family, model.info.quantization, model.info.device) == (config["model_type"], "f16", "cpu")
