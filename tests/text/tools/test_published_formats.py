"""A call that a published template renders must be parsed back, and accepted by the grammar."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pyweb.text.chat import ChatTemplate
from pyweb.text.grammar.derivatives import derivative
from pyweb.text.messages import as_messages
from pyweb.text.reasoning import THINK, ReasoningParser
from pyweb.text.tools.definitions import as_tool_set
from pyweb.text.tools.prompting import detect_calling
from tests.text.real_templates import real_templates
from tests.text.tools.support import split, tool

FORMATS = {
    **dict.fromkeys(["qwen2_5", "qwen3", "qwen3_instruct_2507", "qwen3_thinking_2507"], "Qwen"),
    **dict.fromkeys(["qwen3_5_think", "qwen3_5_nothink", "qwen3_6", "qwen3_coder"], "Qwen35"),
    **dict.fromkeys(["llama3_1", "llama3_2"], "Llama3"),
    "mistral_medium_3_5": "Mistral",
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
CALLED = [{"function": {"name": "ping", "arguments": {}}}, {"function": {"name": "note", "arguments": {"text": "é"}}}]
HERMES = [f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>" for call in CALLED]
RESULTS = ["Pong.", "Noted."]
LOOP = [
    *QUESTION,
    {"role": "assistant", "content": "I will.", "tool_calls": CALLED},
    *({"role": "tool", "content": result} for result in RESULTS),
    {"role": "user", "content": "And?"},
]
TRAPS = [
    "[TOOL_CALLS]",
    "[ARGS]",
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
    turn = re.split(r"assistant(?:<\|end_header_id\|>)?|\[/INST\]", whole)[-1].strip()
    return ReasoningParser("", THINK).push(re.sub(r"(<\|im_end\|>|<\|eot_id\|>|</s>)$", "", turn))[1]


@pytest.mark.parametrize("name", FORMATS)
@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.fixed_dictionaries({"text": TEXTS}, optional=OPTIONAL), st.integers(1, 30))
def test_a_call_comes_back_and_fits_the_grammar(name, arguments, step):
    template = real_templates()[name]
    format = detect_calling(template).format
    assert type(format).__name__ == FORMATS[name]
    arguments = {key: arguments[key] for key in ["text", *OPTIONAL] if key in arguments}
    text = written(template, ("note", arguments))
    assert derivative(format.rule(as_tool_set(TOOLS, None).tools["note"]), text.encode()).nullable
    for constrained in (False, True):
        found = split(format, TOOLS, [text[i : i + step] for i in range(0, len(text), step)], constrained)
        assert json.dumps(found) == json.dumps(("", [("note", arguments)]))  # as text, since True == 1


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_coder", "mistral_medium_3_5"])
def test_text_and_then_several_calls(name):
    template, calls = real_templates()[name], [("ping", {}), ("note", {"text": "a"})]
    assert split(detect_calling(template).format, TOOLS, written(template, *calls, content="I will.")) == (
        "I will.",
        calls,
    )


@pytest.mark.parametrize(
    "name", ["smollm2", "gemma3", "llama3", "qwen2", "mistral", "phi3", "phi4", "olmo3_think", "glm4moe"]
)
@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_any_other_template_gets_the_tools_the_calls_and_the_results_as_text(name, system):
    template = real_templates()[name]
    calling, messages = detect_calling(template), as_messages([*system, *LOOP])
    messages, definitions = calling.prepare(messages, as_tool_set(TOOLS, None))
    prompt = template.render(messages, tools=definitions)
    wanted = [*(each["content"] for each in system), json.dumps(NOTE["function"]), "Why?", "I will.", *HERMES, *RESULTS]
    places = [prompt.index(text) for text in [*wanted, "And?"]]
    assert places == sorted(places) and prompt.count('"urgent"') == 1
    assert split(calling.format, TOOLS, "\n".join(HERMES)) == ("", [("ping", {}), ("note", {"text": "é"})])


@pytest.mark.parametrize("on_system", ["", "{{ raise_exception('No system role.') }}"])
def test_without_a_system_role_the_tools_go_before_the_first_question(on_system):
    body = "{% if message.role == 'system' %}" + on_system + "{% else %}<{{ message.role }}>{{ message.content }}"
    template = ChatTemplate("{% for message in messages %}" + body + "{% endif %}{% endfor %}", {})
    prompt = template.render(detect_calling(template).prepare(as_messages(LOOP), as_tool_set(TOOLS, None))[0])
    first, last = prompt.split("<user>")[1:]
    assert json.dumps(NOTE["function"]) in first.partition("\n\nWhy?<assistant>")[0] and last.endswith("\nAnd?")


def test_results_that_end_the_conversation_ask_once_for_an_answer():
    messages, _ = detect_calling(real_templates()["smollm2"]).prepare(as_messages(LOOP[:-1]), None)
    results = "\n".join(f"<tool_response>\n{result}\n</tool_response>" for result in RESULTS)
    assert messages[2:] == [{"role": "user", "content": f"{results}\nUse this result to answer me in plain words."}]


def test_a_template_that_asks_for_calls_and_forgets_them_is_given_them_as_text():
    """SmolLM3's is like this."""
    source = """{{ tools }} Call as <tool_call>\n{"name": <function-name>, "arguments": <args>}\n</tool_call>
        {% for message in messages %}<{{ message.role }}>{{ message.content }}{% endfor %}"""
    template = ChatTemplate(source, {})
    messages, definitions = detect_calling(template).prepare(as_messages(LOOP), as_tool_set(TOOLS, None))
    history = f"<user>Why?<assistant>I will.\n{HERMES[0]}\n{HERMES[1]}<tool>Pong.<tool>Noted.<user>And?"
    assert definitions == TOOLS and template.render(messages, tools=definitions).endswith(history)
