"""The Python behind the page, run natively."""

import asyncio
import json
import re
import runpy
import sys

import pytest

import pyweb.sync
from pyweb.host.resources import STATIC
from pyweb.page.chat import Page, fit
from pyweb.page.console import MAX_CHARACTERS
from tests.server.support import overflowing
from tests.support import TINY, altered

CONTEXT = 400
EXAMPLES = sorted((STATIC / "chat" / "examples").glob("*.py"))


def visit(command, source=TINY / "llama"):
    """The events that loading a model and then obeying `command` give."""
    events = []
    page = Page(lambda message: events.append(json.loads(message)))

    async def obey():
        await page.obey(json.dumps({"type": "load", "url": str(source), "context": CONTEXT, "attention": "dense"}))
        await page.obey(json.dumps(command))

    asyncio.run(obey())
    return events


def run_in_page(source):
    """What the script printed, and the event that ended it."""
    events = visit({"type": "run", "source": source})
    return "".join(event["text"] for event in events if event["type"] == "output"), events[-1]


def turns(count):
    return [{"role": ("user", "assistant")[index % 2], "content": f"Number {index}."} for index in range(2 * count - 1)]


@pytest.mark.parametrize(("max_tokens", "room"), [(1, 1), (40, 40), (None, CONTEXT / 4), (10_000, CONTEXT / 4)])
def test_only_as_many_old_turns_are_dropped_as_leave_room_for_the_answer(max_tokens, room):
    system = {"role": "system", "content": "Be brief."}
    messages = turns(31)
    with pyweb.sync.load(TINY / "llama", device="cpu", context=CONTEXT) as model:
        prompt, dropped = fit(model, system["content"], messages, {"max_tokens": max_tokens})
        assert prompt == [system, *messages[2 * dropped :]]
        assert model.count_tokens(prompt) <= CONTEXT - room < model.count_tokens([system, *messages[2 * dropped - 2 :]])
        assert fit(model, " ", messages[:3], {"max_tokens": max_tokens}) == (messages[:3], 0)


def test_a_long_chats_old_turns_are_never_tokenized(monkeypatch):
    with pyweb.sync.load(TINY / "llama", device="cpu", context=2048) as model:
        count_tokens, counted = model.count_tokens, []
        monkeypatch.setattr(model, "count_tokens", lambda prompt: counted.append(len(prompt)) or count_tokens(prompt))
        messages = turns(20_000)
        prompt, dropped = fit(model, "", messages, {})
        assert prompt == messages[2 * dropped :] and max(counted) <= 2 * len(prompt) + 1
        assert count_tokens(prompt) <= 2048 * 3 / 4 < count_tokens(messages[2 * dropped - 2 :])


def test_vast_old_turns_are_dropped_and_a_vast_question_is_counted_once(monkeypatch):
    vast = [{"role": "user", "content": "a" * (5 << 20)}, {"role": "assistant", "content": "Yes."}]
    with pyweb.sync.load(TINY / "llama", device="cpu", context=CONTEXT) as model:
        assert fit(model, "", vast + turns(2), {}) == (turns(2), 1)
        assert fit(model, "", turns(1) + vast[1:] * 10_000 + turns(2), {}) == (turns(2), 1)
        count_tokens, counted = model.count_tokens, []
        monkeypatch.setattr(model, "count_tokens", lambda prompt: counted.append(prompt) or count_tokens(prompt))
        question = [{"role": "user", "content": "~" * CONTEXT}]
        with pytest.raises(pyweb.ContextOverflow, match=f"has {count_tokens(question)} tokens .* holds {CONTEXT}"):
            fit(model, "", turns(20)[:-1] + question, {})
        assert counted == [question]


def test_a_models_own_fault_reaches_the_page_by_name(tmp_path):
    asking = {"type": "answer", "system": "", "messages": turns(1), "settings": {}}
    event = visit(asking, overflowing(tmp_path / "overflowing"))[-1]
    assert (event["type"], event["name"]) == ("error", "DeviceError") and "not finite" in event["text"]
    event = visit({"type": "stop"}, altered("llama", tmp_path / "unknown", model_type="mamba"))[-1]
    assert (event["type"], event["name"]) == ("error", "Unsupported") and re.search("mamba.*qwen3", event["text"])


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "await main()",
        "if __name__ == '__main__': asyncio.run(main())",
        # Unlike CPython, Pyodide lets `asyncio.run` finish a coroutine inside the running loop, as this does.
        "def run(coroutine): [*coroutine.__await__()]\nrun(main())",
    ],
)
def test_main_runs_once(ending):
    output, event = run_in_page(f"async def main():\n    print(model.info.context)\n{ending}")
    assert (output, event["outcome"]) == (f"{CONTEXT}\n", "finished")


@pytest.mark.parametrize(("source", "cause"), [("def broken(:", "SyntaxError"), ("raise SystemExit(3)", "SystemExit")])
def test_a_failing_script_shows_only_its_own_lines(source, cause):
    trace = run_in_page(source)[1]["traceback"]
    assert source in trace
    assert cause in trace
    assert "console.py" not in trace


def test_endless_output_is_cut_and_a_closed_model_is_reported():
    output, event = run_in_page("for _ in range(1000): print('x' * 1000)\nawait model.close()")
    assert output[MAX_CHARACTERS:] == "\n[Only the first 200,000 characters are shown.]\n"
    assert event["model_is_gone"]


def test_a_stream_counts_its_tokens_as_they_come_and_a_model_knows_that_it_is_closed():
    with pyweb.sync.load(TINY / "llama", device="cpu") as model:
        stream = model.stream("Hello", temperature=0, max_tokens=8)
        counts = [stream.completion_tokens, *(stream.completion_tokens for _ in stream)]
        assert (counts[0], counts[-1]) == (0, 8) and counts == sorted(counts)
        assert not model.closed
    assert model.closed


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_run_natively(example, monkeypatch, capsys):
    model = TINY / ("bert" if example.name == "semantic_search.py" else "llama")
    monkeypatch.setattr(sys, "argv", [example.name, str(model)])
    assert asyncio.iscoroutinefunction(runpy.run_path(str(example), run_name="__main__")["main"])
    assert capsys.readouterr().out.strip()


def test_streams_that_overflow_the_chats_kv_cache_are_still_measured():
    trial = {"prompt_tokens": 8, "tokens": 2, "depth": 0, "runs": 1, "by_kernel": False, "streams": 5}
    ending = visit({"type": "measure", "trial": trial})[-1]
    assert (ending["type"], ending["result"]["streams"]) == ("measured", 5)
