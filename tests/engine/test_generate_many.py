import asyncio
import itertools
import pickle

import pytest

import pyweb
from pyweb.engine.generate_many import MAX_ALIVE
from tests.support import TINY

SHORT = {"temperature": 0, "max_tokens": 2}


def load(family="llama"):
    return pyweb.load(TINY / family, quant="f16", device="cpu", context=128)


async def test_replies_are_in_order_and_each_is_the_one_that_its_prompt_gets_alone():
    prompts = ["sky " * 20, [{"role": "user", "content": "Why?"}], *(f"Count to {number}" for number in range(5))]
    settings, reports = {"seed": 5, "temperature": 1.0, "max_tokens": 16}, []
    async with await load() as model:
        prompts.append("~" * (128 - model.count_tokens("~")))  # The context leaves this one token, so it ends first.
        replies = await model.generate_many(prompts, lambda *report: reports.append(report), **settings)
        alone = [(await model.generate(prompt, **settings)).token_ids for prompt in prompts]
        assert await model.generate_many([]) == []
    assert [reply.token_ids for reply in replies] == alone and len(set(map(tuple, alone))) == len(prompts)
    assert reports == [("generate", done, 8) for done in range(9)]


async def test_a_generator_is_read_only_a_window_ahead_and_its_prompts_share_steps():
    reports, ahead, seated = [], [], []

    def prompts():
        messages = [{"role": "user"}]  # The same list each time, as a careless generator would give it.
        for number in range(MAX_ALIVE + 20):
            ahead.append(number + 1 - reports[-1][1])
            seated.append(len(model._engine.scheduler.running))
            messages[0]["content"] = "~" * (number % 7 + 1)
            yield messages

    async with await load() as model:
        replies = await model.generate_many(prompts(), lambda *report: reports.append(report), **SHORT)
        lengths = [model.count_tokens("~" * (number % 7 + 1)) for number in range(MAX_ALIVE + 20)]
    assert [reply.usage.prompt_tokens for reply in replies] == lengths
    assert max(ahead) <= MAX_ALIVE and max(seated) > 1
    assert reports[-1] == ("generate", MAX_ALIVE + 20, 0)


def failing(*_):
    raise KeyError("the caller's own")


@pytest.mark.parametrize(
    ("last", "error", "message"),
    [
        ([7], pyweb.BadArgument, "^prompt 3: "),
        (["sky " * 300], pyweb.ContextOverflow, "^prompt 3: the prompt has .*; shorten"),
        (map(failing, "a"), KeyError, "the caller's own"),
    ],
)
async def test_a_bad_prompt_is_named_and_the_others_are_cancelled(last, error, message):
    async with await load() as model:
        with pytest.raises(error, match=message):
            await model.generate_many(itertools.chain("abc", last, itertools.repeat("d")), logit_bias={2: -100})
        assert not model._engine.scheduler.running and not model._engine.scheduler.waiting
        assert len(await model.generate_many(["a"], **SHORT)) == 1


async def test_an_error_keeps_the_replies_that_were_finished():
    prompts, reports = [*("~" * (number % 7 + 1) for number in range(MAX_ALIVE + 5)), "sky " * 300], []
    async with await load() as model:
        with pytest.raises(pyweb.ContextOverflow, match=r"`replies` holds the \d+") as caught:
            await model.generate_many(prompts, lambda *report: reports.append(report), **SHORT)
        alone = {prompt: (await model.generate(prompt, **SHORT)).token_ids for prompt in prompts[:7]}
    kept = pickle.loads(pickle.dumps(caught.value)).replies
    assert len(kept) >= reports[-1][1] > 5
    assert all(reply.token_ids == alone[prompts[index]] for index, reply in kept.items())


async def test_calls_that_share_a_failure_keep_their_own_replies():
    lost = pyweb.DeviceError("the GPU is lost")

    async def kept(prompt):
        def fail(stage, done, total):
            if done:
                raise lost

        with pytest.raises(pyweb.DeviceError) as caught:
            await model.generate_many([prompt], fail, **SHORT)
        return caught.value

    async with await load() as model:
        for prompt, error in [(prompt, await kept(prompt)) for prompt in ("~", "~~~")]:
            assert error.replies[0].usage.prompt_tokens == model.count_tokens(prompt)


async def test_cancelling_it_cancels_every_request():
    async with await load() as model:
        scheduler = model._engine.scheduler
        task = asyncio.ensure_future(model.generate_many(itertools.repeat("a"), logit_bias={2: -100}))
        while len(scheduler.running) < 2:
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        assert not scheduler.running and not scheduler.waiting


async def test_bad_arguments_are_not_blamed_on_a_prompt():
    async with await load() as model:
        for single in "Hello", b"Hello", {"role": "user", "content": "Hello"}, None:
            with pytest.raises(pyweb.BadArgument, match="use generate for one"):
                await model.generate_many(single)
        without_prompts = [([], wrong) for wrong in ({"top_p": 2}, {"progress": 1}, {"speculate": "no"})]
        for prompts, wrong in *without_prompts, (["a"], {"logit_bias": {10**6: 1}}):
            with pytest.raises(pyweb.BadArgument, match=f"^{next(iter(wrong))} "):
                await model.generate_many(prompts, **wrong)
    with pytest.raises(pyweb.Error, match="closed"):
        await model.generate_many([])


async def test_embed_reports_progress_and_a_failing_callback_ends_only_its_own_call():
    texts, reports = [f"Count to {number}" for number in range(40)], []
    async with await load("bert") as model:
        failure, vectors = await asyncio.gather(
            model.embed(texts, lambda stage, done, total: done and failing()),
            model.embed(iter(texts), lambda *report: reports.append(report)),
            return_exceptions=True,
        )
    assert isinstance(failure, KeyError) and len(vectors) == 40
    assert (reports[0], reports[-1]) == (("embed", 0, 40), ("embed", 40, 40))
    assert len(reports) > 2 and reports == sorted(reports)
