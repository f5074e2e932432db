"""A call that a published template renders must be parsed back, and accepted by the grammar."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyweb.errors import Unsupported
from pyweb.text.chat import as_messages
from pyweb.text.grammar.derivatives import derivative
from pyweb.text.reasoning import ReasoningParser
from pyweb.text.tools.definitions import as_tool_set
from pyweb.text.tools.formats import detect_format
from tests.text.real_templates import real_templates
from tests.text.tools.support import split, tool

FORMATS = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"], "Qwen"),
    **dict.fromkeys(["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_coder"], "Qwen35"),
    **dict.fromkeys(["llama3_1", "llama3_2"], "Llama3"),
}
NOTE = tool(
    "note",
    ["text"],
    text={"type": "string"},
    count={"type": "integer"},
    urgent={"type": "boolean"},
    weight={"type": ["number", "null"]},
    code={"enum": ["7", 8]},
    tags={"type": "array", "items": {"type": "string"}},
    extra={"type": "object"},
)
TOOLS = [tool("ping"), NOTE]
QUESTION = [{"role": "user", "content": "Why?"}]
TRAPS = [
    "</tool_call>",
    "<tool_call>",
    "</function>",
    "x</parameter>",
    '"',
    "\\",
    "}",
    "{",
    "\n",
    " ",
    "7",
    "null",
    "é你",
]
TEXTS = st.lists(st.sampled_from(TRAPS), max_size=6).map("".join)
OPTIONAL = {
    "count": st.integers(-99, 99),
    "urgent": st.booleans(),
    "weight": st.sampled_from([None, 2, -0.5]),
    "code": st.sampled_from(["7", 8]),
    "tags": st.lists(TEXTS, max_size=2),
    "extra": st.dictionaries(TEXTS, st.none() | TEXTS, max_size=2),
}


def written(template, *calls, content=""):
    """The answer of an assistant's turn, as the template has it."""
    calls = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    messages = as_messages([*QUESTION, {"role": "assistant", "content": content, "tool_calls": calls}])
    whole = template.render(messages, tools=TOOLS, add_generation_prompt=False)
    turn = whole.rpartition("assistant")[2].removeprefix("<|end_header_id|>").strip()
    return ReasoningParser("", enabled=True).push(turn.removesuffix("<|im_end|>").removesuffix("<|eot_id|>"))[1]


@pytest.mark.parametrize("name", FORMATS)
@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.fixed_dictionaries({"text": TEXTS}, optional=OPTIONAL), st.integers(1, 30))
def test_a_call_comes_back_and_fits_the_grammar(name, arguments, step):
    template = real_templates()[name]
    format = detect_format(template)
    assert type(format).__name__ == FORMATS[name]
    arguments = {key: arguments[key] for key in ["text", *OPTIONAL] if key in arguments}
    text = written(template, ("note", arguments))
    assert derivative(format.rule(as_tool_set(TOOLS, None).tools["note"]), text.encode()).nullable
    for constrained in (False, True):
        found = split(format, TOOLS, [text[i : i + step] for i in range(0, len(text), step)], constrained)
        assert json.dumps(found) == json.dumps(("", [("note", arguments)]))  # as text, since True == 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_coder"])
def test_text_and_then_several_calls(name):
    template, calls = real_templates()[name], [("ping", {}), ("note", {"text": "a"})]
    assert split(detect_format(template), TOOLS, written(template, *calls, content="I will.")) == ("I will.", calls)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "no place for tools") for name in ("smollm2", "gemma3", "llama3", "qwen2")),
        *((name, "cannot read") for name in ("glm4moe", "gptoss", "gemma4", "mistral_medium_3_5")),
    ],
)
def test_other_templates_are_refused(name, cause):
    with pytest.raises(Unsupported, match=cause):
        detect_format(real_templates()[name])
