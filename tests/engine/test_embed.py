"""Embeddings against sentence-transformers."""

import asyncio
import json

import numpy as np
import pytest

import pyweb
import pyweb.sync
from tests.models.test_logits import load_as_hardware
from tests.support import DATA, TINY, altered, rename_tensors

EXPECTED = np.load(DATA / "embeddings.npz")
TEXTS = json.loads(str(EXPECTED["texts"]))


def least_cosine(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, np.float32)
    lengths = np.linalg.norm(found, axis=1), np.linalg.norm(expected, axis=1)
    np.testing.assert_allclose(*lengths, rtol=5e-3)
    return ((found * expected).sum(axis=1) / lengths[0] / lengths[1]).min()


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["bert", "qwen3_embedding"])
def test_tiny_models_in_a_batch_and_alone(name, device):
    with pyweb.sync.load(TINY / name, quant="f16", device=device) as model:
        together = model.embed(TEXTS, truncate=True)
        assert least_cosine(together, EXPECTED[f"{name} document"]) >= 0.9999
        queries = model.embed(TEXTS[:4], kind="query")
        assert least_cosine(queries, EXPECTED[f"{name} query"][:4]) >= 0.9999
        np.testing.assert_array_equal(model.embed(TEXTS[:4], prefix="Ask: "), queries)
        alone = np.concatenate([model.embed([text]) for text in TEXTS[:5]])
        assert least_cosine(alone, together[:5]) >= 0.999999


@pytest.mark.parametrize("features", [False, True])
@pytest.mark.parametrize("name", ["bert", "qwen3_embedding"])
async def test_a_real_gpus_kernels_with_and_without_features(name, features):
    async with await load_as_hardware(TINY / name, "f16", features) as model:
        assert least_cosine(await model.embed(TEXTS[:4]), EXPECTED[f"{name} document"][:4]) >= 0.9999


@pytest.mark.parametrize(("quant", "cosine"), [("f16", 0.9999), ("q8", 0.999)])
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_real_models(name, quant, cosine):
    key = name.replace("/", " ")
    with pyweb.sync.load(name, quant=quant, device="cpu") as model:
        assert least_cosine(model.embed(TEXTS, truncate=True), EXPECTED[f"{key} document"]) >= cosine
        assert least_cosine(model.embed(TEXTS[:5], prefix="query: "), EXPECTED[f"{key} prefixed"][:5]) >= cosine


def test_texts_share_steps_and_more_of_them_need_no_more_memory(monkeypatch):
    with pyweb.sync.load(TINY / "bert", device="gpu") as model:
        device, reads = model._inner._engine.workspace.device, []
        read = device.read
        model._inner._engine.scheduler.chunk_rows = 32  # so that the few already fill the largest step
        monkeypatch.setattr(device, "read", lambda *arguments: reads.append(1) or read(*arguments))
        texts = ["a", "the sky", "is"] * 2
        few = model.embed(texts)
        assert len(reads) == 1
        before = model.info.gpu_bytes
        many = model.embed(text for text in texts * 10)
        assert model.info.gpu_bytes == before
        assert least_cosine(many, np.tile(few, (10, 1))) >= 0.999999
        assert model.embed([]).shape == (0, 64)


def watch_steps(model):
    """A list that gets the number of texts in each step."""
    device, steps = model._engine.workspace.device, []
    read = device.read
    device.read = lambda buffer, size, *rest: (
        steps.append(size // (4 * model._engine.programs.width)) or read(buffer, size, *rest)
    )
    return steps


@pytest.mark.parametrize("name", ["bert", "qwen3_embedding"])
async def test_several_callers_share_a_step(name):
    texts = ["a", "the sky", "is"]
    async with await pyweb.load(TINY / name, quant="f16", device="cpu") as model:
        alone = np.concatenate([await model.embed([text]) for text in texts])
        steps = watch_steps(model)
        together = np.concatenate(await asyncio.gather(*(model.embed([text]) for text in texts)))
    assert steps == [3]
    assert least_cosine(together, alone) >= 0.999999


async def test_one_text_overtakes_many_and_cancelling_those_ends_their_work():
    async with await pyweb.load(TINY / "bert", quant="f16", device="cpu") as model:
        steps, many = watch_steps(model), asyncio.ensure_future(model.embed(["the sky is"] * 2048))
        while not steps:
            await asyncio.sleep(0)
        found = await model.embed(TEXTS[:1])
        assert sum(steps) < 200
        many.cancel()
        async with model._engine.lock.take():  # which waits for the last step
            assert sum(steps) < 300
    assert least_cosine(found, EXPECTED["bert document"][:1]) >= 0.9999


async def test_steps_run_while_texts_are_read_and_a_bad_text_is_refused_before_any_progress():
    async with await pyweb.load(TINY / "bert", quant="f16", device="cpu") as model:
        steps, reports = watch_steps(model), []

        def texts():
            yield from ["the sky is"] * 1000
            assert steps
            yield "~" * 200

        with pytest.raises(pyweb.ContextOverflow, match="text 1000 has"):
            await model.embed(texts(), lambda *report: reports.append(report))
        async with model._engine.lock.take():
            assert (reports, sum(steps) < 500) == ([], True)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
async def test_large_steps_over_several_batches_of_the_tokenizer(device):
    async with await pyweb.load(TINY / "bert", quant="f16", device=device) as model:
        engine, steps, reports = model._engine, watch_steps(model), []
        engine.scheduler.chunk_rows, engine.programs.largest_bucket, engine.pace.longest_step = 512, 1024, 1e6
        short = [i for i, text in enumerate(TEXTS) if model.count_tokens(text) < 12]
        picks = np.random.default_rng(0).choice(short, 600)
        found = await model.embed((TEXTS[i] for i in picks), lambda *report: reports.append(report))
        assert engine.programs.embed(1024, 1).pieces
    assert least_cosine(found, EXPECTED["bert document"][picks]) >= 0.9999
    assert (reports[0], reports[-1], sum(steps)) == (("embed", 0, 600), ("embed", 600, 600), 600)


async def test_cancelling_a_long_text_ends_its_work():
    async with await pyweb.load(TINY / "qwen3_embedding", quant="f16", device="cpu") as model:
        model._engine.scheduler.chunk_rows = 4
        steps, long = watch_steps(model), asyncio.ensure_future(model.embed(["~" * 90]))
        while not steps:
            await asyncio.sleep(0)
        long.cancel()
        async with model._engine.lock.take():
            assert len(steps) < 5
        found = await model.embed(TEXTS[:1])
    assert least_cosine(found, EXPECTED["qwen3_embedding document"][:1]) >= 0.9999


def test_the_first_token_can_be_the_pool(tmp_path):
    def first_states(name, texts, **pooling):
        folder = altered("bert", tmp_path / name, "1_Pooling/config.json", **pooling)
        with pyweb.sync.load(folder, quant="f16", device="cpu") as model:
            return model.embed(texts)

    # An empty text is its two special tokens, so its mean lies half-way between the first and the last.
    first = first_states("cls", [""], pooling_mode=None, pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)
    last = first_states("last", [""], pooling_mode="lasttoken")
    assert least_cosine((first + last) / 2, EXPECTED["bert document"][[TEXTS.index("")]]) >= 0.9999
    assert least_cosine(first / np.linalg.norm(first), last / np.linalg.norm(last)) < 0.99


def embed_with(folder, texts, **options):
    with pyweb.sync.load(folder, quant="f16", device="cpu") as model:
        return model.embed(texts, **options)


def test_berts_older_tensor_names(tmp_path):
    def older(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    folder = altered("bert", tmp_path / "model")
    rename_tensors(folder / "model.safetensors", older)
    assert least_cosine(embed_with(folder, TEXTS[:4]), EXPECTED["bert document"][:4]) >= 0.9999


def test_a_saved_width_and_an_empty_prompt_that_overrules_the_default(tmp_path):
    settings = {"truncate_dim": 24, "prompts": {"query": "Ask: ", "document": ""}, "default_prompt_name": "query"}
    folder = altered("bert", tmp_path / "model", "config_sentence_transformers.json", **settings)
    assert least_cosine(embed_with(folder, TEXTS[:4]), EXPECTED["bert document"][:4, :24]) >= 0.9999


def test_a_tokenizer_that_truncates_on_the_left(tmp_path):
    folder = altered("bert", tmp_path / "model", "tokenizer_config.json", truncation_side="left")
    ending = "~" * 98  # the limit of 100 tokens, less the two special ones
    found = embed_with(folder, ["the sky" * 50 + ending], truncate=True)
    assert least_cosine(found, embed_with(TINY / "bert", [ending])) >= 0.999999


def test_errors(tmp_path):
    with pyweb.sync.load(TINY / "bert", device="cpu") as model:
        with pytest.raises(pyweb.ContextOverflow, match=r"text 5 has \d+ tokens and the model takes 100"):
            model.embed(TEXTS)
        for texts, options in ("one text", {}), (["a", None], {}), (["a"], {"kind": "passage"}), (["a"], {"prefix": 1}):
            with pytest.raises(pyweb.BadArgument):
                model.embed(texts, **options)
        with pytest.raises(pyweb.Unsupported, match="use embed"):
            model.generate("Hello")
    with pyweb.sync.load(TINY / "llama", device="cpu") as model, pytest.raises(pyweb.Unsupported, match="pooled"):
        model.embed(["a"])
    with pytest.raises(pyweb.Unsupported, match="pools by 'max'; pyweb pools by one of mean"):
        pyweb.sync.load(altered("bert", tmp_path / "max", "1_Pooling/config.json", pooling_mode="max"))
