"""Whole models against Transformers."""

import asyncio
import dataclasses
import json
from unittest.mock import patch

import numpy as np
import pytest

import pyweb.sync
from pyweb import host
from pyweb.loader import load_pack, open_pack
from tests.support import DATA, LOGITS_TOLERANCE, SMOLLM, TINY, altered, relative_error, transformers_logits

# Every tiny checkpoint that has logits, so that a new family is tested as soon as its fixture is written.
FAMILIES = sorted(path.parent.name for path in TINY.glob("*/expected.npz") if "logits" in np.load(path))
SAME_KERNELS = {"granite", "granite4", "ministral3", "mistral", "phi3"} | {each for each in FAMILIES if "moe" in each}
SAME_KERNELS |= {"gemma4", "gemma4_12b", "lfm2"}
"""These add no kernel that other tests lack, and a real GPU's kernels take a software adapter long to build."""
NEAR_TIE = 0.02


async def load_as_hardware(source, quant, features, **limits):
    """A model that runs the kernels of a real GPU, whatever the adapter."""
    device = await host.open_device("gpu", features=features)
    device.capabilities = dataclasses.replace(device.capabilities, kind="hardware", **limits)
    with patch("pyweb.loader.probes_for", return_value=[]):  # tests/engine/test_device_check.py runs those.
        return await load_pack(await open_pack(source, quant), device)


@pytest.mark.parametrize("device", ["cpu", "gpu"])
@pytest.mark.parametrize("family", FAMILIES)
def test_tiny_checkpoints_by_prefill_and_token_by_token(family, device):
    tokens, expected = transformers_logits(family)
    with pyweb.sync.load(TINY / family, quant="f16", device=device) as model:
        stepped = np.concatenate([model.logits(tokens[: i + 1], last=1) for i in range(len(tokens))])
        assert relative_error(stepped, expected) < LOGITS_TOLERANCE
        prefilled = model.logits(tokens)
        assert prefilled.dtype == np.float32
        assert relative_error(prefilled, expected) < LOGITS_TOLERANCE
        assert relative_error(model.logits(tokens, last=40), expected[-40:]) < LOGITS_TOLERANCE


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_a_prompt_of_one_chunk_and_one_token(device):
    tokens, expected = transformers_logits("qwen3")
    with pyweb.sync.load(TINY / "qwen3", quant="f16", device=device) as model:
        model._inner._engine.scheduler.chunk_rows = 32
        assert relative_error(model.logits(tokens[:33]), expected[:33]) < LOGITS_TOLERANCE


@pytest.mark.parametrize("features", [False, True])
@pytest.mark.parametrize("family", sorted({*FAMILIES} - SAME_KERNELS))
def test_a_real_gpus_kernels_with_and_without_features(family, features):
    tokens, expected = transformers_logits(family)

    async def logits():
        async with await load_as_hardware(TINY / family, "f16", features) as model:
            return np.concatenate([await model.logits(tokens[:30]), await model.logits(tokens[:31], last=1)])

    assert relative_error(asyncio.run(logits()), expected[:31]) < LOGITS_TOLERANCE


@pytest.mark.parametrize("quant", ["q8", "q4tp"])
def test_quantized_models_agree_on_both_devices_across_chunks_and_a_growing_cache(quant):
    tokens = np.random.default_rng(0).integers(0, 300, 514).tolist()

    def logits(device):
        with pyweb.sync.load(TINY / "qwen3", quant=quant, device=device, exact=True) as model:
            return np.concatenate([model.logits(tokens[:513], last=3), model.logits(tokens, last=1)])

    assert relative_error(logits("gpu"), logits("cpu")) < LOGITS_TOLERANCE


def test_both_spellings_of_the_rope_settings(tmp_path):
    tokens, expected = transformers_logits("llama")
    theta = json.loads((TINY / "llama" / "config.json").read_text("utf-8"))["rope_parameters"]["rope_theta"]
    spellings = {
        "old": {"rope_parameters": None, "rope_theta": theta},
        "type": {"rope_parameters": None, "rope_theta": theta, "rope_scaling": {"type": "linear", "factor": 2}},
        "rope_type": {"rope_parameters": {"rope_theta": theta, "rope_type": "linear", "factor": 2.0}},
    }
    found = {}
    for name, changes in spellings.items():
        with pyweb.sync.load(altered("llama", tmp_path / name, **changes), quant="f16", device="cpu") as model:
            found[name] = model.logits(tokens)
    assert relative_error(found["old"], expected) < LOGITS_TOLERANCE < relative_error(found["type"], expected)
    np.testing.assert_array_equal(found["type"], found["rope_type"])


@pytest.mark.parametrize(("device", "prompts", "length"), [("cpu", 3, 24), ("gpu", 1, 8)])
def test_smollm2_greedy_tokens(device, prompts, length):
    with pyweb.sync.load(SMOLLM, quant="f16", device=device) as model:
        for case in json.loads((DATA / "smollm2_135m.json").read_text("utf-8"))[:prompts]:
            assert min(case["margins"]) > NEAR_TIE
            reply = model.generate(case["prompt"], temperature=0, max_tokens=length)
            assert reply.usage.prompt_tokens == len(case["prompt_ids"])
            assert reply.token_ids == case["token_ids"][:length]
            assert case["text"].startswith(reply.text)


def test_granite_calls_a_tool_and_answers_from_its_result_with_transformers_tokens():
    loop = json.loads((DATA / "granite_350m.json").read_text("utf-8"))
    messages, settings = [{"role": "user", "content": loop["question"]}], {"tools": loop["tools"], "temperature": 0}
    with pyweb.sync.load("ibm-granite/granite-4.0-350m", quant="f16", device="cpu") as model:
        called = model.generate(messages, **settings)
        (call,) = called.tool_calls
        messages += called.message, {"role": "tool", "tool_call_id": call.id, "content": loop["result"]}
        answered = model.generate(messages, **settings)
    assert {"name": call.name, "arguments": call.arguments} == loop["call"]
    assert (called.finish_reason, answered.finish_reason) == ("tool_calls", "stop")
    assert answered.text == loop["replies"][1]["text"]
    for reply, expected in zip((called, answered), loop["replies"], strict=True):
        assert min(expected["margins"]) > NEAR_TIE
        assert (reply.usage.prompt_tokens, reply.token_ids) == (len(expected["prompt_ids"]), expected["token_ids"])
