"""A model's reasoning comes apart from its answer. A tiny model cannot be made to think, so its tokens are scripted."""

import pytest

import pyweb.sync
from tests.engine.test_structured import script
from tests.support import altered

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
