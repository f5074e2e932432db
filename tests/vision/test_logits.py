"""Models that see, against Transformers."""

import json

import pytest

import pyweb
from tests.models.test_logits import NEAR_TIE, load_as_hardware
from tests.vision.support import FAMILIES, VISION, asking, chat_of, check_observed, observe


@pytest.mark.parametrize("family", FAMILIES)
async def test_images_in_several_turns_and_one_of_more_patches_than_a_step_has_rows(family):
    async with await pyweb.load(VISION / family, quant="f16", device="cpu") as model:
        model._engine.scheduler.chunk_rows = 50  # so that images lie across steps
        for name in "turns", "large":
            check_observed(family, name, *await observe(model, chat_of(family, name)))


@pytest.mark.parametrize("family", FAMILIES)
async def test_a_real_gpus_kernels_at_default_limits(family):
    async with await load_as_hardware(VISION / family, "f16", features=False) as model:
        check_observed(family, "turns", *await observe(model, chat_of(family, "turns")))


async def test_smolvlm_reads_a_sign_with_transformers_tokens():
    case, *others = json.loads((VISION / "real" / "smolvlm.json").read_text())
    async with await pyweb.load("HuggingFaceTB/SmolVLM-256M-Instruct", quant="f16", device="cpu") as model:

        def chat(case):
            return asking(*(VISION / "real" / file for file in case["files"]), case["question"])

        for each in case, *others:
            assert model.stream(chat(each))._sequence.tokens == each["prompt_ids"]
        reply = await model.generate(chat(case), temperature=0, max_tokens=32)
    assert min(case["margins"]) > NEAR_TIE
    assert (reply.token_ids, reply.text) == (case["token_ids"][:-1], case["text"])
