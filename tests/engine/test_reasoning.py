"""A model's reasoning comes apart from its answer. A tiny model cannot be made to think, so its tokens are scripted."""

import pytest

import pyweb.sync
from tests.engine.test_structured import TOOLS, script
from tests.support import altered
from tests.text.real_templates import real_sources
from tests.text.tools.support import calling_model, tool

TEMPLATE = "{{ messages[-1].content }}{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


@pytest.fixture
def model(tmp_path):
    folder = altered("qwen3", tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    with pyweb.sync.load(folder, device="cpu") as model:

        async def generate(*_):
            for token in [*model.tokenizer.encode("<think>\nSo. STOP\n</think>\n\nBlue. STOP now"), 2]:
                yield token

        model._inner._engine.generate = generate
        yield model


def test_reasoning_is_in_the_events_and_the_reply_but_not_in_the_text(model):
    assert "".join(model.stream("Why?")) == "Blue. STOP now"
    stream = model.stream("Why?", stop="STOP")
    events = list(stream.events())
    assert "".join(event.text for event in events if event.kind == "reasoning") == stream.reply.reasoning == "So. STOP"
    assert "".join(event.text for event in events if event.kind == "text") == stream.reply.text == "Blue. "
    assert stream.reply.message == {"role": "assistant", "content": "Blue. ", "reasoning_content": "So. STOP"}


def test_thinking_can_be_turned_off(model):
    assert model.count_tokens("Why?", thinking=False) == model.count_tokens("Why?<think>\n\n</think>\n\n", raw=True)
    assert model.generate("Why?", thinking=False).reasoning == model.generate("Why?", raw=True).reasoning == ""


@pytest.mark.parametrize(
    ("written", "reasoning", "answer"),
    [
        ("<think>\nSo.\n</think>\n<answer>\nBlue.\n</answer>", "So.", "Blue."),
        ("<answer>\nUse <answer> and </answer>, as a < b.\n</answer>\n", "", "Use <answer> and </answer>, as a < b."),
        ("<answer>\n</answer>", "", ""),
        ("<answer>\nCut off </ans", "", "Cut off </ans"),
        ("<a>No tags.</a>\n", "", "<a>No tags.</a>\n"),
        ("It is <answer>4</answer>", "", "It is <answer>4</answer>"),
    ],
)
def test_hunyuans_answer_tags_are_dropped(tmp_path, written, reasoning, answer):
    folder = altered("hunyuan", tmp_path / "model")
    # Like HunYuan's own template, this one takes the tags off earlier answers.
    (folder / "chat_template.jinja").write_text(TEMPLATE.replace("content", "content.split('<answer>')[-1]"))
    with pyweb.sync.load(folder, device="cpu") as model:
        script(model, written)
        stream = model.stream("Why?")
        assert ("".join(stream), stream.reply.reasoning) == (answer, reasoning)
        assert model.generate("Why?", raw=True).text == written


def test_answer_tags_are_text_for_other_models_even_if_their_template_asks_for_them(tmp_path):
    folder = altered("qwen3", tmp_path / "model")
    (folder / "chat_template.jinja").write_text("Reply as in <answer>this</answer>. " + TEMPLATE)
    with pyweb.sync.load(folder, device="cpu") as model:
        script(model, "<answer>Blue.</answer>")
        assert model.generate("Why?").text == "<answer>Blue.</answer>"


def test_the_templates_own_variables_can_be_set(model):
    off = model.count_tokens("Why?", thinking=False)
    assert model.count_tokens("Why?", chat_template_kwargs={"enable_thinking": False, "self": 1}) == off
    assert model.count_tokens("Why?", chat_template_kwargs={"thinking": False}) == off > model.count_tokens("Why?")
    for wrong, cause in [({"enable_thinking": True}, "both"), ({"messages": []}, "replace"), ([], "a dict")]:
        with pytest.raises(pyweb.BadArgument, match=cause):
            model.stream("Why?", thinking=False, chat_template_kwargs=wrong)


@pytest.fixture(scope="module")
def qwen3_5(tmp_path_factory):
    folder = calling_model("qwen3", "qwen3_5", tmp_path_factory.mktemp("calls") / "model", "<think>\n")
    with pyweb.sync.load(folder, device="cpu") as model:
        yield model


def roll(sides):
    return f"<tool_call>\n<function=roll>\n<parameter=sides>\n{sides}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("written", "strict", "reasoning", "text", "sides"),
    [
        (f"Hm.\n\n{roll(6)}", False, "Hm.", "", [6]),
        (f"Hm.\n{roll(6)}\n{roll(8)}\n</think>\n\n", False, "Hm.", "", [6, 8]),
        (f"{roll(4)} No:\n{roll(6)}", False, f"{roll(4)} No:", "", [6]),
        (f"{roll(6)}\nNow I wait.", False, f"{roll(6)}\nNow I wait.", "", [6]),
        (f"Hm.\n{roll(4)}\n</think>\n\n{roll(6)}", False, f"Hm.\n{roll(4)}", "", [6]),
        (f"Hm.\n{roll(4)}\n</think>\n\nNo need.", False, f"Hm.\n{roll(4)}", "No need.", []),
        ("Not <tool_call><function=roll>\n</think>So.", False, "Not <tool_call><function=roll>", "So.", []),
        (f"Hm.\n{roll(6)}\n</think>", True, "Hm.", "", [6]),
        (f"Hm.\n{roll('six')}\n</think>", True, f"Hm.\n{roll('six')}", "", []),
    ],
)
def test_a_call_within_the_reasoning_counts_unless_an_answer_follows(qwen3_5, written, strict, reasoning, text, sides):
    die = tool("roll", ["sides"], sides={"type": "integer"})
    die["function"]["strict"] = strict
    script(qwen3_5, written)
    reply = qwen3_5.generate("Roll.", tools=[die])
    assert (reply.reasoning, reply.text) == (reasoning, text)
    assert [call.arguments["sides"] for call in reply.tool_calls] == sides
    assert reply.finish_reason == ("tool_calls" if sides else "stop")


def test_a_call_in_reasoning_that_is_cut_off_stays_reasoning(qwen3_5):
    script(qwen3_5, f"{roll(6)} But")
    limit = len(qwen3_5.tokenizer.encode(roll(6), add_special_tokens=False))
    reply = qwen3_5.generate("Roll.", tools=[tool("roll")], max_tokens=limit)
    assert (reply.reasoning, reply.tool_calls, reply.finish_reason) == (roll(6), [], "length")


GEMMAS_TAGS = "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'
GEMMAS_CALL = '<|tool_call>call:enrol{age:7,name:<|"|>Al<|"|>}<tool_call|>'


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """A Gemma 4 with its published template, and with its tags as special tokens in the spare rows of a tiny Qwen."""
    extra = {"extra_special_tokens": GEMMAS_TAGS}
    folder = altered("qwen3", tmp_path_factory.mktemp("gemma") / "model", "tokenizer_config.json", **extra)
    (folder / "chat_template.jinja").write_text(real_sources()["gemma4_v10"], "utf-8")
    with pyweb.sync.load(folder, device="cpu") as model:
        assert all(model.count_tokens(tag, raw=True) == 1 for tag in GEMMAS_TAGS)
        yield model


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_gemma_4_reasons_calls_and_goes_on_from_the_result(gemma, tool_choice):
    messages, settings = [{"role": "user", "content": "Who?"}], {"tools": TOOLS, "thinking": True}
    script(gemma, f"<|channel>thought\nAl is 7.\n<channel|>{GEMMAS_CALL}")
    reply = gemma.generate(messages, tool_choice=tool_choice, **settings)
    (call,) = reply.tool_calls
    assert (reply.reasoning, reply.text, call.arguments) == ("Al is 7.", "", {"age": 7, "name": "Al"})

    # After a result, the template opens the channel itself.
    messages += reply.message, {"role": "tool", "tool_call_id": call.id, "content": "Done."}
    script(gemma, "It worked.\n<channel|>Enrolled.")
    reply = gemma.generate(messages, **settings)
    assert (reply.reasoning, reply.text) == ("It worked.", "Enrolled.")


def test_gemma_4_with_no_tools_and_with_thinking_off(gemma):
    script(gemma, "<|channel>thought\nHm.<channel|>Blue.")
    reply = gemma.generate("Why?", thinking=True)
    assert (reply.reasoning, reply.text) == ("Hm.", "Blue.")
    script(gemma, "Blue.")
    reply = gemma.generate("Why?", thinking=False)
    assert (reply.reasoning, reply.text) == ("", "Blue.")
