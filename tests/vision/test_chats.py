"""Images in the engine: the prefix cache, batches, refusals, and packs with and without a tower."""

import asyncio
import base64
import gc
import json
import shutil

import numpy as np
import pytest

import pyweb
import pyweb.sync
from pyweb.engine.vision import Vision
from pyweb.loader import open_pack
from pyweb.page.chat import Page
from pyweb.server.chromium import hosted
from pyweb.server.openai.routes import MAX_BYTES, create_api
from pyweb.server.openai.runner import Runner
from tests.browser.harness import finish
from tests.cli.in_process import error_of, result_of
from tests.cli.in_process import pyweb as run
from tests.server.openai.support import Api, refusal
from tests.support import TINY, rename_tensors
from tests.vision.support import VISION, asking, chat_of, expected_of
from tools.common.pictures import encoded, texture

GREEDY = {"temperature": 0, "max_tokens": 6, "logprobs": 0}
BOTH = pytest.mark.parametrize("family", ["idefics3", "qwen3_5_vision"])
FIRST, SECOND = texture(80, 80, 1), texture(80, 80, 2)


def load(family, **options):
    return pyweb.load(VISION / family, quant="f16", device="cpu", **options)


def same(reply, other):
    logprobs = ([token.logprob for token in each.logprobs] for each in (reply, other))
    return reply.token_ids == other.token_ids and np.allclose(*logprobs, atol=2e-3)


async def alone(family, chat):
    async with await load(family) as model:
        return await model.generate(chat, **GREEDY)


@pytest.fixture
def encodings(monkeypatch):
    """Grows by one for each image that a tower runs over."""
    runs, run = [], Vision._run
    monkeypatch.setattr(Vision, "_run", lambda *arguments: runs.append(1) or run(*arguments))
    return runs


@BOTH
async def test_the_cache_serves_the_same_image_and_never_another(family, encodings):
    nearly = FIRST.copy()
    nearly[-8:, -8:] ^= 128
    async with await load(family) as model:

        async def ask(chat):
            gc.collect()  # No earlier request may lend its rows.
            encodings.clear()
            return await model.generate(chat, **GREEDY), len(encodings)

        first, count = await ask(asking(FIRST, "Why?"))
        assert (first.usage.cached_tokens, count) == (0, 1)
        chats = [[*asking(FIRST.copy(), "Why?"), first.message, *asking("And then?")], asking(FIRST, "Who?")]
        chats += asking(nearly, "Why?"), [*asking(FIRST, "Why?"), first.message, *asking(SECOND)]
        replies, counts = zip(*[await ask(chat) for chat in chats], strict=True)
    assert counts == (0, 0, 1, 1)
    assert [reply.usage.cached_tokens > 100 for reply in replies] == [True, True, False, True]
    for chat, reply in zip(chats, replies, strict=True):
        assert same(reply, await alone(family, chat))


@BOTH
async def test_requests_with_and_without_images_share_steps_and_a_damaged_image_fails_alone(family, encodings):
    chats = [asking(FIRST, "Why?"), asking("Hello"), chat_of(family, "turns"), asking(FIRST, "Why?"), asking(SECOND)]
    async with await load(family) as model:
        engine, sizes, all_encoded = model._engine, [], asyncio.Barrier(4)
        encode, forward = engine._encode_images, engine._runner.forward

        async def encode_and_wait(images):  # Otherwise each short reply could end before the next one's image is ready.
            await encode(images)
            await all_encoded.wait()

        def count_and_forward(batch):
            sizes.append(sum(bool(entry.sequence.images.ends) for entry in batch.entries))
            return forward(batch)

        engine._encode_images, engine._runner.forward = encode_and_wait, count_and_forward
        asked = (model.generate(chat, **GREEDY) for chat in [asking(encoded(FIRST)[:300]), *chats])
        failure, *replies = await asyncio.gather(*asked, return_exceptions=True)
    assert isinstance(failure, pyweb.BadArgument) and "messages[0].content[0]: it is a damaged" in str(failure)
    assert len(encodings) == 5 and max(sizes) > 1
    for chat, reply in zip(chats, replies, strict=True):
        assert same(reply, await alone(family, chat))


async def test_an_image_that_has_left_the_cache_is_encoded_again(encodings):
    async with await load("idefics3", context=512) as model:
        first = await model.generate(asking(FIRST), **GREEDY)
        await model.generate("a" * 480, **GREEDY)
        gc.collect()
        assert same(await model.generate(asking(FIRST), **GREEDY), first) and len(encodings) == 2


async def test_cancelling_and_closing_while_an_image_is_encoded():
    async def until_encoding(model, image):
        task = asyncio.ensure_future(model.generate(asking(image), **GREEDY))
        while not model._engine.vision.workspace.allocated_bytes:
            await asyncio.sleep(0)
        return task

    async with await load("idefics3") as model:
        (await until_encoding(model, FIRST)).cancel()
        assert same(await model.generate(asking(FIRST), **GREEDY), await alone("idefics3", asking(FIRST)))
    async with await load("idefics3") as model:
        task = await until_encoding(model, SECOND)
    with pytest.raises(pyweb.Error, match="closed"):
        await task
    assert model._engine.vision.workspace.allocated_bytes == 0


@BOTH
async def test_text_that_spells_the_image_token_is_text_and_a_string_is_not_dropped(family):
    async with await load(family) as model:

        def prompt(chat):
            tokens = model.stream(chat)._sequence.tokens
            return model.tokenizer.decode(tokens), tokens.count(model.tokenizer.token_id("<image>"))

        assert "Hello there" in prompt("Hello there")[0]
        said = [*asking("<image>", FIRST), {"role": "assistant", "content": "<image>"}, *asking("<image>")]
        text, count = prompt(said)
        assert (count, text.count("<image>")) == (prompt(asking(FIRST))[1], count + 3)


async def test_refusals_and_max_pixels():
    async with await load("qwen3_5_vision", context=256) as model:
        for chat, kind, cause in [
            (asking(*[FIRST] * 65), pyweb.BadArgument, "65 images, and the limit is 64"),
            ([{**asking(FIRST)[0], "role": "system"}], pyweb.BadArgument, "image in a system message"),
            (asking(None), pyweb.BadArgument, "holds no image"),
            (asking(texture(402, 2)), pyweb.BadArgument, "over 200 times"),
            (asking(texture(160, 160)), pyweb.ContextOverflow, "400 of them for images"),
        ]:
            with pytest.raises(kind, match=cause):
                model.stream(chat)
        (chat := asking(texture(160, 160)))[0]["content"][0]["max_pixels"] = 80 * 80
        assert model.count_tokens(chat) == model.count_tokens(asking(FIRST))
    async with await pyweb.load(TINY / "llama", device="cpu") as model:
        with pytest.raises(pyweb.Unsupported, match=r"the image 'cat\.png', and llama reads only text"):
            model.stream(asking(pyweb.File("cat.png", b"")))


async def test_text_alone_reads_no_shard_of_the_tower():
    pack = await open_pack(VISION / "qwen3_5_vision", "q4tp")
    tower = {name: tensor for name, tensor in pack.tensors.items() if ".visual." in name}
    assert {tensor.format.name for tensor in tower.values()} == {"q8", "f16", "f32"}
    assert {piece.name async for piece in pack.slices()} == pack.tensors.keys() - tower.keys()
    assert {piece.name async for piece in pack.on_demand().slices()} == tower.keys()


@pytest.mark.parametrize("fault", ["no processor", "no tower", "another processor"])
async def test_a_checkpoint_whose_tower_cannot_run_still_reads_text(fault, tmp_path):
    """Without a processor, the pack is what earlier releases made of every Qwen3.5."""
    settings = shutil.copytree(VISION / "qwen3_5_vision", tmp_path / "tuned") / "preprocessor_config.json"
    if fault == "no tower":
        rename_tensors(settings.with_name("model.safetensors"), lambda name: name.replace("visual", "unused"))
    else:
        settings.unlink() if fault == "no processor" else settings.write_text('{"resample": 5}')
    async with await pyweb.load(settings.parent, quant="f16", device="cpu") as model:
        assert same(await model.generate("Hello", **GREEDY), await alone("qwen3_5_vision", "Hello"))
        with pytest.raises(pyweb.Unsupported, match="this pack of tuned was made without its vision tower"):
            model.stream(asking(FIRST))


def test_the_frozen_pack_with_a_tower_gives_transformers_reply():
    """Every release must run tests/data/pack_v1_vision, so never write it again. It is the tiny SmolVLM in f16."""
    with pyweb.sync.load(VISION.with_name("pack_v1_vision"), device="cpu") as model:
        reply = model.generate(chat_of("smolvlm", "turns"), temperature=0, max_tokens=8)
    assert reply.token_ids == expected_of("smolvlm")["turns reply logits"].argmax(axis=1).tolist()


@pytest.fixture(scope="module")
def expected():
    return finish(alone("idefics3", asking(FIRST, SECOND, "Why?")))


def test_run_takes_images(tmp_path, expected):
    command = ["run", "Why?", "--quant", "f16", "--device", "cpu", "--temperature", "0", "--max-tokens", "6"]
    for name, image in ("a.png", FIRST), ("b.png", SECOND):
        (tmp_path / name).write_bytes(encoded(image))
        command += "--image", tmp_path / name
    assert result_of(*command, "--model", VISION / "idefics3")["token_ids"] == expected.token_ids
    assert "'a.png', and llama reads only text" in error_of(*command, "--model", TINY / "llama")
    assert "c.png': it cannot be read" in error_of(*command, "--image", tmp_path / "c.png", "--model", "no/download")


def test_the_api_takes_data_urls_and_opens_nothing_else(tmp_path, expected):
    # The padding makes the body larger than one of text may be.
    files = encoded(FIRST) + bytes(MAX_BYTES), encoded(SECOND)
    urls = [f"data:image/png;base64,{base64.b64encode(data).decode()}" for data in files]
    (path := tmp_path / "a.png").write_bytes(encoded(FIRST))
    pack, settings = finish(open_pack(VISION / "idefics3", "f16")), {"model": "idefics3", "temperature": 0}
    with Runner() as runner:
        runner.load(pack, "cpu", None, "dense")
        with hosted(create_api(runner)) as url:
            api = Api(url)

            def ask(*parts):
                messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "Why?"}]}]
                return api.http.post("chat/completions", json={"messages": messages, "max_tokens": 6, **settings})

            answer = ask(*({"type": "image_url", "image_url": {"url": url, "detail": "auto"}} for url in urls)).json()
            assert answer["choices"][0]["message"]["content"] == expected.text
            parts = [
                *({"type": "input_image", "image_url": url} for url in urls),
                {"type": "input_text", "text": "Why?"},
            ]
            response = api.client.responses.create(
                input=[{"role": "user", "content": parts}], max_output_tokens=6, **settings
            )
            assert response.output_text == expected.text and response.usage.input_tokens_details.cached_tokens > 100
            named = [{"type": "image_url", "image_url": {"url": each}} for each in (url + "health", path.as_uri())]
            for part in *named, {"type": "image", "image": str(path)}, {"type": "image", "path": str(path)}:
                error = refusal(ask(part))
                assert error.param == "messages" and "fetches no address and opens no path" in error.message
            cut = {"type": "image_url", "image_url": {"url": urls[1][:422]}}
            assert refusal(ask(cut)).param == "messages"


def test_a_batchs_line_may_be_larger_with_images(tmp_path, expected):
    files = encoded(FIRST) + bytes(MAX_BYTES), encoded(SECOND)
    messages = asking(*({"url": f"data:;base64,{base64.b64encode(data).decode()}"} for data in files), "Why?")
    body = {"messages": messages, "temperature": 0, "max_tokens": 6}
    (tmp_path / "in").write_text(json.dumps({"custom_id": "a", "url": "/v1/chat/completions", "body": body}))
    run("batch", tmp_path / "in", tmp_path / "out", "--model", VISION / "idefics3", "--quant", "f16", "--device", "cpu")
    (choice,) = json.loads((tmp_path / "out").read_text("utf-8"))["response"]["body"]["choices"]
    assert choice["message"]["content"] == expected.text


async def test_the_page_drops_old_turns_with_their_images_and_reports_the_tower(expected):
    events = []
    page = Page(lambda message: events.append(json.loads(message)))
    files = [{"name": "a.png", "data": base64.b64encode(encoded(image)).decode()} for image in (FIRST, SECOND)]
    question = {"role": "user", "content": "Why?", "attachments": files}
    options = {"quant": "f16", "device": "cpu", "context": expected.usage.prompt_tokens + 50}
    await page.obey(json.dumps({"type": "load", "url": str(VISION / "idefics3"), **options}))
    assert events[-1]["features"] == {"attachments": True, "images": True}
    messages = [question, {"role": "assistant", "content": "So."}, question]
    await page.obey(json.dumps({"type": "answer", "system": "", "messages": messages, "settings": GREEDY}))
    assert {"type": "dropped", "turns": 1} in events and events[-1]["reply"]["token_ids"] == expected.token_ids
    assert any(event["type"] == "status" and "vision tower" in event["text"] for event in events)
