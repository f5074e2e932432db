"""Text that is split awkwardly, prompts at the context's edge, and models that are at fault."""

import pytest

import pyweb.sync
from pyweb.loader import open_pack
from tests.browser.harness import finish
from tests.server.openai.support import events, refusal, scripted
from tests.server.support import overflowing
from tests.support import TINY, altered
from tests.text.overstepping import OVERSTEPPING

TEXT = "你好 🌍 👩‍👩‍👧 𠮷"


def said(api, **parameters):
    """The answer's text, after checking that it is the same whole and streamed."""
    pieces = [event["choices"][0]["delta"].get("content", "") for event in events(api.chat(stream=True, **parameters))]
    assert "".join(pieces) == api.chat(**parameters).json()["choices"][0]["message"]["content"]
    return "".join(pieces)


@pytest.fixture
def also_serve(api):
    def also_serve(folder):
        api.runner.load(finish(open_pack(folder, "f16")), "cpu", None, "dense")
        return folder.name

    before = set(api.runner.catalog)
    yield also_serve
    for name in set(api.runner.catalog) - before:
        del api.runner.catalog[name]


def test_no_character_is_split_and_no_part_of_a_stop_is_sent_or_lost(api):
    with scripted(api, TEXT):
        assert said(api) == TEXT
        assert said(api, stop="🌍 👩") == "你好 "
        assert said(api, stop="𠮷 and more") == TEXT


def test_a_limit_that_ends_an_answer_inside_a_character(api, alone):
    tokens = alone.tokenizer.encode("a🌍", add_special_tokens=False)
    assert len(tokens) > 2
    with scripted(api, "a🌍"):
        assert said(api, max_tokens=len(tokens) - 1).removesuffix("\ufffd") == "a"


def test_a_prompt_one_under_at_and_one_over_the_context(api, also_serve, tmp_path):
    model = also_serve(altered("llama", tmp_path / "short", max_position_embeddings=40))
    spare = 41 - api.runner.catalog[model].model.count_tokens("1", raw=True)

    def complete(tokens):
        return api.http.post("completions", json={"model": model, "prompt": "1" * (spare - 40 + tokens), "seed": 1})

    for tokens in 40, 41:
        assert f"has {tokens} tokens and the context holds 40" in refusal(complete(tokens)).message
    answer = complete(39).json()
    assert (answer["choices"][0]["finish_reason"], answer["usage"]["total_tokens"]) == ("length", 40)


@pytest.mark.parametrize(("template", "cause"), OVERSTEPPING, ids=["prying", "endless"])
def test_a_template_that_oversteps_is_refused(api, also_serve, tmp_path, monkeypatch, template, cause):
    monkeypatch.setattr("pyweb.text.chat.RENDER_SECONDS", 0.1)
    folder = altered("llama", tmp_path / "overstepping")
    (folder / "chat_template.jinja").write_text(template)
    error = refusal(api.chat(model=also_serve(folder)))
    assert cause in error.message
    assert error.param is None and "/v1/completions" in error.message and "raw=" not in error.message


def test_a_template_without_tools_still_makes_calls(api, also_serve):
    request = {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required", "max_tokens": 99}
    (choice,) = api.chat(model=also_serve(TINY / "llama"), **request).json()["choices"]
    assert [call["function"] for call in choice["message"]["tool_calls"]] == [{"name": "f", "arguments": "{}"}]


def test_an_end_token_that_only_the_config_lists_ends_the_answer(api, also_serve, tmp_path):
    with pyweb.sync.load(TINY / "llama", quant="f16", device="cpu") as unchanged:
        whole = unchanged.generate("Why?", temperature=0, max_tokens=6).token_ids
    model = also_serve(altered("llama", tmp_path / "ending", eos_token_id=[2, whole[5]]))
    answer = api.chat(model=model, temperature=0, max_tokens=12).json()
    assert answer["choices"][0]["finish_reason"] == "stop"
    assert answer["usage"]["completion_tokens"] == whole.index(whole[5])


def test_logits_that_are_not_finite_are_the_servers_failure(api, also_serve, tmp_path):
    error = refusal(api.chat(model=also_serve(overflowing(tmp_path / "overflowing")), stream=True), 500)
    assert error.code == "device_error" and "not finite" in error.message
    assert api.chat(max_tokens=1).status_code == 200


def test_spare_rows_of_the_token_table_are_never_chosen(api, also_serve):
    with pyweb.sync.load(TINY / "qwen3", quant="f16", device="cpu") as model:
        reply = model.generate("Hello", raw=True, temperature=0, max_tokens=24)
        best = model.logits(model.tokenizer.encode("Hello") + reply.token_ids, last=25).argmax(axis=1)
        assert best[:-1].max() >= model.tokenizer.size
    request = {"model": also_serve(TINY / "qwen3"), "prompt": "Hello", "temperature": 0, "max_tokens": 24}
    assert api.http.post("completions", json=request).json()["choices"][0]["text"] == reply.text
