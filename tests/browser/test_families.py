"""Families, embeddings, grammars and DASH in a real Pyodide, whose NumPy and GPU compiler are not the native ones."""

import json

import jsonschema
import numpy as np
import pytest

import pyweb.sync
from pyweb.loader import open_pack
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from tests.browser.harness import finish
from tests.engine.test_batching import alone
from tests.engine.test_rerank import BERT, CLOSE, DOCUMENTS, QUERIES
from tests.engine.test_sampling import PENALIZED, REPEATING
from tests.models.test_encoders import ENCODED, ENCODED_TEXTS, VECTOR_TOLERANCE
from tests.routers import TOKENS, write_routed_pack
from tests.support import DATA, LOGITS_TOLERANCE, TINY, altered, relative_error, transformers_logits
from tests.text.tools.support import calling_model
from tools.common.driven_python import Python

DECODERS = ["gemma3", "gemma4", "qwen3_5", "lfm3", "olmo2", "granite4_moe"]
"""The others add nothing to these and to the page's tests."""
EMBEDDERS = ["bert", "qwen3_embedding"]


@pytest.fixture(scope="module")
def routed(tmp_path_factory):
    return finish(write_routed_pack(tmp_path_factory.mktemp("routed")))


@pytest.fixture(scope="module")
def calling(tmp_path_factory):
    return calling_model("qwen3", "qwen3_5", tmp_path_factory.mktemp("models") / "calling")


@pytest.fixture(scope="module")
def ending(tmp_path_factory):
    """A model with an end token that only its config lists and a padding row that scores best, and its reply."""
    with pyweb.sync.load(TINY / "qwen3", quant="f16", device="cpu") as model:
        *tokens, end = model.generate("Hello", raw=True, temperature=0, max_tokens=24).token_ids
        tokens = tokens[: tokens.index(end)] if end in tokens else tokens
        best = model.logits(model.tokenizer.encode("Hello") + tokens, last=len(tokens) + 1).argmax(axis=1)
        assert best.max() >= model.tokenizer.size
    return altered("qwen3", tmp_path_factory.mktemp("models") / "ending", eos_token_id=[2, end]), tokens


@pytest.fixture(scope="module")
def python(browser, routed, calling, ending):
    sources = [
        routed,
        calling,
        ending[0],
        *(TINY / name for name in [*DECODERS, *EMBEDDERS, "bert_reranker", "modernbert", "mpnet"]),
    ]
    with hosted(create_app([finish(open_pack(source, "f16")) for source in sources])) as url:
        yield Python(browser.new_page(), url)


@pytest.mark.parametrize("family", DECODERS)
def test_logits_by_prefill_and_then_by_decoding(python, family):
    tokens, expected = transformers_logits(family)
    code = """
import pyweb
from pyweb.loader import load_pack, open_pack
async with await load_pack(await open_pack(family), await pyweb.host.open_device("gpu", features=features)) as model:
    result = (await model.logits(tokens[:30])).tolist() + (await model.logits(tokens[:31], last=1)).tolist()
"""
    # SwiftShader is slow to compile a wide head for its narrow subgroups, so only tests/nn/test_attention.py does that.
    found = python.run(code, family=family, tokens=tokens, features=not family.startswith("gemma"))
    assert relative_error(np.array(found), expected[:31]) < LOGITS_TOLERANCE


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings(python, name):
    recorded = np.load(DATA / "embeddings.npz")
    code = """
import pyweb
async with await pyweb.load(name) as model:
    result = (await model.embed(texts, kind="query")).tolist()
"""
    found, expected = (
        python.run(code, name=name, texts=json.loads(str(recorded["texts"]))[:2]),
        recorded[f"{name} query"][:2],
    )
    cosines = (found * expected).sum(axis=1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() >= 0.9999


def test_reranking_and_that_the_site_marks_a_reranker_as_no_chat_model(python):
    code = """
import json, pyweb
async with await pyweb.load("bert_reranker") as model:
    scores = await model.rerank(query, documents)
packs = json.loads((await pyweb.host.open_folder(".").fetch("site.json")).read())["packs"]
result = scores.tolist(), {pack["name"]: pack["embeds"] for pack in packs}
"""
    scores, cannot_chat = python.run(code, query=QUERIES[0], documents=DOCUMENTS[:2])
    np.testing.assert_allclose(scores, BERT[:2], **CLOSE)
    assert (cannot_chat["bert_reranker"], cannot_chat["gemma3"]) == (True, False)


def test_a_text_of_several_steps_with_windows_that_reach_both_ways(python):
    code = """
import pyweb
async with await pyweb.load("modernbert") as model:
    result = (await model.embed([text])).tolist()
"""
    found = np.array(python.run(code, text=ENCODED_TEXTS[3]), np.float32)
    np.testing.assert_allclose(found, ENCODED["modernbert"][3:4], atol=VECTOR_TOLERANCE)


def test_a_relative_position_bias(python):
    code = """
import pyweb
async with await pyweb.load("mpnet") as model:
    result = (await model.embed(texts)).tolist()
"""
    found = np.array(python.run(code, texts=ENCODED_TEXTS[:3]), np.float32)
    np.testing.assert_allclose(found, ENCODED["mpnet"][:3], atol=VECTOR_TOLERANCE)


def test_an_adapter_is_not_left_out_silently(python):
    code = """
import pyweb
try:
    await pyweb.load("gemma3", adapter="./lora")
except pyweb.LoadError as error:
    result = str(error)
"""
    assert "this site has no pack of gemma3+./lora" in python.run(code)


def test_a_schema_and_a_required_call_give_the_native_replies(python, calling):
    code = """
import pyweb
from typing import Literal

def lamp(state: Literal["on", "off"], bright: bool): ...

async def replies(source, **options):
    async with await pyweb.load(source, **options) as model:
        answer = await model.generate("Who?", schema=schema, temperature=0)
        called = await model.generate("Light.", tools=[lamp], tool_choice="required", temperature=0)
    return [answer.parsed, answer.token_ids, called.tool_calls[0].arguments, called.token_ids]
"""
    # Masks take a path of their own for a pattern, for a long enum and for the name of an unlisted property.
    fields = {"é": {"type": "string", "maxLength": 3}, "a": {"pattern": r"^[a-f]\d$"}, "b": {"enum": [*range(40)]}}
    schema = {"properties": fields, "required": [*fields], "additionalProperties": {"const": 1}, "maxProperties": 4}
    exec(code, native := {"schema": schema})
    expected = finish(native["replies"](calling, quant="f16", device="cpu"))
    jsonschema.validate(expected[0], schema)
    assert python.run(code + "result = await replies('calling')", schema=schema) == expected


def test_concurrent_and_speculated_requests_give_the_native_replies(python, routed):
    code = """
import asyncio, math, pyweb
async with await pyweb.load("llama") as model:
    replies = await asyncio.gather(*(model.generate(prompt, **settings) for prompt, settings in eval(mixed)))
    # Drafts pay only where a few more rows cost little, as on a real GPU.
    model._engine.scheduler.step_cost = lambda rows: 1 + rows / 100 if rows <= 32 else math.inf
    model._engine.pace.observe, model._engine.pace.steps_per_batch = lambda *_: None, 2
    replies += await model.generate_many(iter(prompts), **eval(repeating))
result = [
    [(reply.usage.prompt_tokens, reply.token_ids, reply.text) for reply in replies],
    [each.logprob for reply in replies for token in reply.logprobs or () for each in (token, *token.top)],
    [reply.usage.accepted_tokens for reply in replies[-len(prompts) :]],
]
"""
    mixed = [
        ("Hello", {"max_tokens": 6, "temperature": 0, "logprobs": 2}),
        ("Hello", {"max_tokens": 4, "top_k": 20} | PENALIZED),
        (
            "Who?",
            {"max_tokens": 8, "seed": 4, "schema": {"type": "array", "items": {"type": "integer"}, "minItems": 5}},
        ),
    ]
    prompts, repeating = ["Hello", "<|im_end|>"], REPEATING | PENALIZED | {"max_tokens": 24}
    expected = finish(alone(routed, [*mixed, *((prompt, repeating) for prompt in prompts)]))
    # JSON would turn the token ids in a `logit_bias` into strings.
    answers, logprobs, accepted = python.run(code, mixed=repr(mixed), prompts=prompts, repeating=repr(repeating))
    assert answers == [[reply.usage.prompt_tokens, reply.token_ids, reply.text] for reply in expected]
    wanted = [each.logprob for reply in expected for token in reply.logprobs or () for each in (token, *token.top)]
    assert logprobs == pytest.approx(wanted, abs=0.02)
    assert min(accepted) > 0


def test_spare_rows_end_tokens_and_split_characters(python, ending):
    code = """
import pyweb
from pyweb.text.detokenizer import Detokenizer
async with await pyweb.load("ending") as model:
    reply = await model.generate("Hello", raw=True, temperature=0, max_tokens=30)
    pieces = list(map(Detokenizer(model.tokenizer).push, model.tokenizer.encode(text, add_special_tokens=False)))
result = reply.token_ids, reply.finish_reason, pieces
"""
    text = "你好 🌍 👩‍👩‍👧 𠮷"
    tokens, finish_reason, pieces = python.run(code, text=text)
    assert (tokens, finish_reason) == (ending[1], "stop")
    assert "" in pieces and "".join(pieces) == text


def test_dash(python, routed):
    code = """
import pyweb
async with await pyweb.load("llama", attention="dash") as model:
    result = [(await model.logits(tokens[:end], last=1))[0].tolist() for end in (129, 130)]
"""
    with pyweb.sync.load(routed, device="cpu", attention="dash") as model:
        assert (
            relative_error(np.array(python.run(code, tokens=TOKENS)), model.logits(TOKENS, last=2)) < LOGITS_TOLERANCE
        )
