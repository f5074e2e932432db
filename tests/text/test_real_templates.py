"""The chat templates of published models, read from trl's wheel, against hashes of Transformers' prompts."""

import hashlib
from datetime import datetime
from unittest.mock import Mock

import pytest

from pyweb.errors import BadArgument, Unsupported
from pyweb.text import chat
from pyweb.text.messages import as_messages
from pyweb.text.reasoning import THINK, ReasoningParser
from tests.text.real_templates import EXPECTED, real_templates


@pytest.fixture(scope="module")
def templates():
    return real_templates()


def prompt_hash(template, messages, **variables):
    try:
        return hashlib.sha256(template.render(as_messages(messages), **variables).encode()).hexdigest()[:8]
    except (BadArgument, Unsupported):
        return "error"


def test_every_template_renders_as_in_transformers(templates, monkeypatch):
    monkeypatch.setattr(chat, "datetime", Mock(now=lambda: datetime.fromisoformat(EXPECTED["now"])))
    assert templates.keys() == EXPECTED["hashes"].keys()
    differences = [
        (name, title)
        for name, hashes in EXPECTED["hashes"].items()
        for (title, conversation), expected in zip(EXPECTED["conversations"].items(), hashes.split(), strict=True)
        if prompt_hash(templates[name], **conversation) != expected
    ]
    assert differences == []


@pytest.mark.parametrize(
    ("name", "thinking", "opening"),
    [
        ("qwen3", None, "<think>\n"),
        ("qwen3", True, "<think>\n"),
        ("qwen3", False, None),
        ("qwen3_5_think", None, ""),
        ("qwen3_5_think", False, None),
        ("qwen3_5_nothink", None, None),
        ("qwen3_5_nothink", True, ""),
        ("deepseekv3_v5", True, ""),
        ("deepseekv3_v5", False, None),
    ],
)
def test_the_prompt_tells_whether_the_reply_begins_with_reasoning(templates, name, thinking, opening):
    parser = ReasoningParser(templates[name].render(as_messages("Why?"), thinking=thinking), THINK)
    assert (parser.part == "answer") == (opening is None)
    if opening is not None:
        assert parser.push(opening + "Hm.\n</think>\n\nBecause.") == ("Hm.", "Because.")


@pytest.mark.parametrize(
    ("name", "roles", "expected"),
    [
        (
            "qwen3_5_think",
            "system developer user",
            "<|im_start|>system\nA\n\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>",
        ),
        (
            "qwen3_5_think",
            "system user developer",
            "<|im_start|>system\nA\n\nC<|im_end|>\n<|im_start|>user\nB<|im_end|>",
        ),
        ("gemma3", "user user", "<start_of_turn>user\nA\n\nB<end_of_turn>\n<start_of_turn>model\n"),
    ],
)
def test_roles_that_a_template_refuses_are_joined(templates, name, roles, expected):
    messages = [{"role": role, "content": text} for role, text in zip(roles.split(), "ABC", strict=False)]
    assert prompt_hash(templates[name], messages) == "error"
    assert expected in templates[name].render_fitted(as_messages(messages))
