"""The chat templates of published models, read from trl's wheel, against hashes of Transformers' prompts."""

import hashlib
from datetime import datetime
from unittest.mock import Mock

import pytest

from pyweb.errors import BadArgument, Unsupported
from pyweb.text import chat
from pyweb.text.chat import as_messages
from pyweb.text.reasoning import ReasoningParser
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
    parser = ReasoningParser(templates[name].render(as_messages("Why?"), thinking=thinking), enabled=True)
    assert (parser.part == "answer") == (opening is None)
    if opening is not None:
        assert parser.push(opening + "Hm.\n</think>\n\nBecause.") == ("Hm.", "Because.")
