"""Gemma 4's and LFM's calls, as their published templates write them and as their grammars allow them."""

import json
import random

import jsonschema
import pytest

from pyweb.errors import Unsupported
from pyweb.text.grammar.derivatives import accepts
from pyweb.text.messages import as_messages
from pyweb.text.tools.definitions import as_tool_set
from pyweb.text.tools.formats.dialects import Gemma4, Lfm
from pyweb.text.tools.formats.xml import Qwen35
from pyweb.text.tools.prompting import detect_calling
from tests.text.grammar.support import walk
from tests.text.real_templates import real_templates
from tests.text.tools.support import split, tool
from tests.text.tools.test_published_formats import NOTE, QUESTION, TOOLS
from tools.benchmarks.real_schemas import random_text

AWKWARD = "a'b\"c\\ \n) f(x=None, {k:1}] <tool_call|><|tool_call_end|> é你"
ARGUMENTS = {"text": AWKWARD, "count": -3, "urgent": True, "weight": None, "code": "7", "tags": ["", AWKWARD]}
ARGUMENTS["extra"] = {"None": [1.5, False], "k": {}}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def rule(format, definition):
    return format.rule(as_tool_set([definition], "required").required[0])


@pytest.mark.parametrize(("name", "format"), [("gemma4", Gemma4), ("gemma4_v10", Gemma4), ("lfm2_2_5_v4", Lfm)])
@pytest.mark.parametrize("step", [1, 7, 1000])
def test_a_templates_calls_come_back(name, format, step):
    template, calls = real_templates()[name], [("note", ARGUMENTS), ("ping", {})]
    assert type(detect_calling(template).format) is format
    listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    messages = as_messages([*QUESTION, {"role": "assistant", "tool_calls": listed}])
    whole = template.render(messages, tools=TOOLS, add_generation_prompt=False)
    text = "So. " + whole[whole.index(format.tags[0]) : whole.rindex(format.tags[1]) + len(format.tags[1])]
    found = split(format(), TOOLS, [text[i : i + step] for i in range(0, len(text), step)])
    assert json.dumps(found, sort_keys=True) == json.dumps(("So.", calls), sort_keys=True)  # as text, since True == 1
    if name == "gemma4_v10":
        assert accepts(rule(format(), NOTE), text[4 : text.rindex(format.tags[0])])


@pytest.mark.parametrize("name", ["lfm2", "lfm2_v3", "lfm2_2_5_vl_v2"])
def test_lfm_keeps_its_own_format_where_its_template_does_not_show_it(name):
    template, calls = real_templates()[name], [("note", ARGUMENTS), ("ping", {})]
    listed = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    history = [*QUESTION, {"role": "assistant", "tool_calls": listed}, {"role": "tool", "content": "Noted."}]
    calling = detect_calling(template)
    messages, definitions = calling.prepare(as_messages(history), as_tool_set(TOOLS, None))
    prompt = template.render(messages, tools=definitions)
    answer = prompt.split("<|im_start|>assistant\n")[1].partition("<|im_end|>")[0]
    assert "List of tools: " in prompt and "Noted." in prompt
    assert "count=-3, urgent=True, weight=None" in answer
    assert json.dumps(split(calling.format, TOOLS, answer)) == json.dumps(("", calls))


def test_lfms_grammar_takes_double_quotes_and_pythons_words():
    call = '<|tool_call_start|>[note(text="a", urgent=True, weight=None, tags=["b"])]<|tool_call_end|>'
    assert accepts(rule(Lfm(), NOTE), call)
    assert not accepts(rule(Lfm(), NOTE), call.replace('text="a", ', ""))
    with pytest.raises(Unsupported, match="'a b'"):
        rule(Lfm(), tool("f", **{"a b": {}}))


@pytest.mark.parametrize("format", [Gemma4(), Lfm()])
def test_whatever_the_grammar_allows_is_read_as_a_valid_call(format):
    inner = {"type": "object", "properties": {"a b": {"type": "boolean"}}, "required": ["a b"]}
    definition = tool(
        "my.f",
        ["z", "inner"],
        z={"type": "string", "maxLength": 3},
        inner=inner,
        fixed={"enum": ["x", None, [1, "y"], {"k": "v"}]},
        days={"type": "array", "items": {"type": "string", "format": "date"}, "maxItems": 2},
    )
    for seed in range(25):
        text = walk(rule(format, definition), random.Random(seed))
        said, ((name, arguments),) = split(format, [definition], [text], constrained=True)
        assert (said, name) == ("", "my.f")
        jsonschema.validate(arguments, definition["function"]["parameters"])


@pytest.mark.parametrize(
    ("format", "call"),
    [
        (Gemma4(), "<|tool_call>call:f{a1:null,%s:7}<tool_call|>"),
        (Lfm(), "<|tool_call_start|>[f(a1=None, %s=7)]<|tool_call_end|>"),
    ],
)
@pytest.mark.parametrize(
    ("keywords", "good", "bad"),
    [
        ({"additionalProperties": DIGIT}, ["a", "a12", "b"], ["a1", ""]),
        ({"patternProperties": {"^a": {"enum": [7, None]}}}, ["a", "a12"], ["a1", "b"]),
        ({"additionalProperties": DIGIT, "propertyNames": {"minLength": 2}}, ["ab"], ["a1", "b"]),
    ],
)
def test_unlisted_parameters_are_written_where_the_schema_allows_them(format, call, keywords, good, bad):
    definition = tool("f", a1={"type": "null"})
    (parameters := definition["function"]["parameters"]).update(keywords, maxProperties=2)
    assert [name for name in good + bad if accepts(rule(format, definition), call % name)] == good
    for text in filter(None, (random_text(rule(format, definition), random.Random(seed)) for seed in range(5))):
        ((_, arguments),) = split(format, [definition], [text], constrained=True)[1]
        jsonschema.validate(arguments, parameters)


@pytest.mark.parametrize("format", [Qwen35(), Lfm()])
def test_a_call_that_could_never_be_finished_is_refused(format):
    definition = tool("f")
    definition["function"]["parameters"].update(patternProperties={"^/": DIGIT}, minProperties=1)
    with pytest.raises(Unsupported, match="minProperties"):
        rule(format, definition)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (Gemma4(), "<|tool_call>call:note{text:bare}<tool_call|>"),
        (Gemma4(), "<|tool_call>call:note<tool_call|>"),
        (Gemma4(), '<|tool_call>call:note{text:<|"|>open}<tool_call|>'),
        (Lfm(), "<|tool_call_start|>[note('positional')]<|tool_call_end|>"),
        (Lfm(), "<|tool_call_start|>[ping(), 3]<|tool_call_end|>"),
        (Lfm(), "<|tool_call_start|>[note(text=ping())]<|tool_call_end|>"),
        (Lfm(), "<|tool_call_start|>[]<|tool_call_end|>"),
    ],
)
def test_a_malformed_call_is_text(format, text):
    assert split(format, TOOLS, text) == (text, [])
