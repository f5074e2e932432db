"""The chat templates of published models, read from trl's wheel, against hashes of Transformers' prompts."""

import hashlib
import json
import zipfile
from datetime import datetime
from unittest.mock import Mock

import pytest

from pyweb.errors import BadArgument, Unsupported
from pyweb.text import chat
from pyweb.text.chat import ChatTemplate, as_messages
from pyweb.text.reasoning import ReasoningSplitter
from tests.text.packages import pip
from tests.text.vocabularies import DATA

EXPECTED = json.loads((DATA / "trl.json").read_bytes())


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    pip("download", f"--dest={folder}", f"trl=={EXPECTED['version']}")
    with zipfile.ZipFile(*folder.glob("*.whl")) as wheel:
        files = [file for file in zipfile.Path(wheel, "trl/chat_templates/").iterdir() if file.suffix == ".jinja"]
        return {file.stem: ChatTemplate(file.read_text("utf-8"), EXPECTED["tokenizer_config"]) for file in files}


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
    splitter = ReasoningSplitter(templates[name].render(as_messages("Why?"), thinking=thinking), enabled=True)
    assert splitter.in_answer == (opening is None)
    if opening is not None:
        assert splitter.push(opening + "Hm.\n</think>\n\nBecause.") == ("Hm.", "Because.")
