"""Models that see, against Transformers."""

import json

import pytest

import pyweb
from pyweb.engine.block_manager import common_length
from tests.models.test_logits import NEAR_TIE, load_as_hardware
from tests.text.properties import EFFORT
from tests.vision.support import FAMILIES, TOWERS, VISION, asking, chat_of, check_observed, observe


@pytest.mark.parametrize("family", FAMILIES)
async def test_images_in_several_turns_and_one_of_more_patches_than_a_step_has_rows(family):
    async with await pyweb.load(VISION / family, quant="f16", device="cpu") as model:
        model._engine.scheduler.chunk_rows = 50  # so that images lie across steps
        for name in "turns", "large":
            check_observed(family, name, *await observe(model, chat_of(family, name)))


@pytest.mark.parametrize("family", TOWERS)
async def test_a_real_gpus_kernels_at_default_limits(family):
    async with await load_as_hardware(VISION / family, "f16", features=False) as model:
        check_observed(family, "turns", *await observe(model, chat_of(family, "turns")))


async def test_smolvlm_gives_transformers_tokens():
    """The replies after the first take minutes on a CPU, so they are compared only with more `EFFORT`."""
    cases = json.loads((VISION / "real" / "smolvlm.json").read_text("utf-8"))
    async with await pyweb.load("HuggingFaceTB/SmolVLM-256M-Instruct", quant="f16", device="cpu") as model:
        for index, case in enumerate(cases):
            chat = asking(*(VISION / "real" / file for file in case["files"]), case["question"])
            assert model.stream(chat)._sequence.tokens == case["prompt_ids"]
            if index < EFFORT:
                reply = await model.generate(chat, temperature=0, max_tokens=len(case["token_ids"]))
                ended = [model.tokenizer.token_id("<end_of_utterance>")] * (reply.finish_reason == "stop")
                found = reply.token_ids + ended
                shared = common_length(found, case["token_ids"])
                assert found == case["token_ids"] or case["margins"][shared] < NEAR_TIE
