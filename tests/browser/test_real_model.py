"""SmolLM2-135M-Instruct at f16, through the page."""

import json

import pytest

from tests.browser.harness import ChatPage, serving
from tests.support import DATA, SMOLLM

TOKENS = 8
NEAR_TIE = 0.1


@pytest.fixture(scope="module")
def chat(browser):
    with serving("--model", SMOLLM, "--quant", "f16") as url, browser.new_context() as context:
        yield ChatPage(context.new_page(), f"{url}?temperature=0&max_tokens={TOKENS}").wait_until_ready()


def test_the_weights_stay_out_of_the_wasm_heap(chat):
    # The heap never shrinks, so this is its peak. One shard on top of Python itself would pass the bound.
    heap = chat.in_worker("pyodide._module.HEAPU8.length")
    assert chat.events("ready")[0]["info"]["gpu_bytes"] > 250e6
    assert heap < 80 << 20


def test_greedy_tokens_equal_those_of_transformers(chat):
    expected = json.loads((DATA / "smollm2_135m.json").read_text("utf-8"))[0]
    assert min(expected["margins"][:TOKENS]) > NEAR_TIE
    reply = chat.ask(expected["prompt"])
    assert reply["usage"]["prompt_tokens"] == len(expected["prompt_ids"])
    assert reply["token_ids"] == expected["token_ids"][:TOKENS]
    assert reply["finish_reason"] == "stop"
    assert chat.turns() == [expected["prompt"], expected["text"]]
