"""Parsing the calls that an unconstrained model may write, whole or cut off, well formed or not."""

from unittest.mock import Mock

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyweb.errors import Unsupported
from pyweb.text.grammar.derivatives import derivative
from pyweb.text.tools.definitions import as_tool_set
from pyweb.text.tools.formats.objects import Llama3, Qwen
from pyweb.text.tools.formats.xml import Qwen35
from tests.text.properties import cut_anywhere, examples
from tests.text.tools.support import split, tool

QWEN, QWEN35, LLAMA = Qwen(), Qwen35(), Llama3()
TOOLS = [tool("f", a={"type": "string"}, n={"type": "integer"})]
BARE = '{"name": "f", "parameters": {"a": "}"}}'
CALLS = {
    QWEN: '<tool_call>\n{"name": "f", "arguments": {"a": "}"}}\n</tool_call>',
    QWEN35: "<tool_call>\n<function=f>\n<parameter=a>\n}\n</parameter>\n</function>\n</tool_call>",
    LLAMA: "<|python_tag|>" + BARE,
}
CALL = ("f", {"a": "}"})


def tagged(body):
    return f"<tool_call><function=f>{body}</function></tool_call>"


def however_cut(format, text, **options):
    whole = split(format, TOOLS, [text], **options)
    assert split(format, TOOLS, list(text), **options) == whole
    return whole


@pytest.mark.parametrize("format", CALLS)
def test_no_part_of_a_call_is_text_wherever_it_is_cut_off(format):
    call = CALLS[format]
    for end in range(1, len(call)):
        assert however_cut(format, f"So.\n{call[:end]}", cut_off=True) == ("So.", [])
        assert however_cut(format, f"{call}\n{call[:end]}", cut_off=True) == ("", [CALL])
    assert however_cut(format, f"A < b\n{call}\n{call}\nDone.\n") == ("A < b\nDone.\n", [CALL, CALL])


@pytest.mark.parametrize(
    ("format", "text", "calls"),
    [
        (QWEN, '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "f"}', [("f", {"a": 1})]),
        (QWEN, '<tool_call>{"name": "other"}</tool_call>\n', [("other", {})]),
        (QWEN35, tagged("<parameter=a>7</parameter><parameter=n>7</parameter>"), [("f", {"a": "7", "n": 7})]),
        (QWEN35, tagged("<parameter=a>\n</parameter><parameter=n>\nsix\n</parameter>"), [("f", {"a": "", "n": "six"})]),
        (QWEN35, tagged("<parameter=a>\n1\n</parameter>\n2\n</parameter>"), [("f", {"a": "1\n</parameter>\n2"})]),
        (LLAMA, f" {BARE}; {BARE}", [CALL, CALL]),
        (LLAMA, '{"type": "function", "name": "f", "parameters": {}}', [("f", {})]),
    ],
)
def test_spellings_that_can_mean_only_one_thing(format, text, calls):
    assert however_cut(format, text) == ("", calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (QWEN, "Write <tool_call> and </tool_call>, or <tool_"),
        (QWEN, ' <tool_call>{"name": "f", "arguments": {a: 1}}</tool_call> Oops. '),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"a": "never closed}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "f", "a": "misplaced"}</tool_call>'),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>'),
        (QWEN, '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        (QWEN35, tagged("a = 1")),
        (QWEN35, tagged("<parameter=a>1</parameter><parameter=a>2</parameter>")),
        (LLAMA, '{"name": "Ada", "parameters": {}}'),
        (LLAMA, '{"name": "f", "age": 3}'),
        (LLAMA, f"For example: {BARE}"),
    ],
)
def test_anything_else_is_text_as_it_was_written(format, text):
    assert however_cut(format, text) == (text, [])


FRAGMENTS = [*'{}"\\;<> \na', "<tool_call>", "</tool_call>", "<|python_tag|>", '{"name": "f"', ', "arguments": {}']
FRAGMENTS += ["<function=f>", "</function>", "<parameter=a>", "</parameter>", "<parameter", "=", BARE, *CALLS.values()]


@pytest.mark.parametrize("format", CALLS)
@examples(100)
@given(cut_anywhere(FRAGMENTS), st.booleans(), st.booleans())
def test_any_text_gives_the_same_parts_however_it_is_cut(format, pieces, constrained, cut_off):
    whole = "".join(pieces)
    text, calls = split(format, TOOLS, pieces, constrained, cut_off)
    assert (text, calls) == split(format, TOOLS, [whole], constrained, cut_off)
    assert calls or (whole.startswith(text) if cut_off else text == whole)


@pytest.mark.parametrize("format", CALLS)
def test_a_long_call_is_not_read_again_for_each_token(format):
    opening, closing = CALLS[format].split("}", 1)
    counting = Mock(wraps=format, opening_tags=format.opening_tags, last_character=format.last_character)
    assert split(counting, TOOLS, [opening, *["word "] * 1000, closing]) == ("", [("f", {"a": "word " * 1000})])
    assert counting.length.call_count == 2


def test_a_call_after_a_malformed_one_is_found():
    bad = "<tool_call>{oops}</tool_call>"
    assert however_cut(QWEN, f"{bad}\n{CALLS[QWEN]}") == (bad, [CALL])
    assert however_cut(QWEN, f"<tool_ call>{{\n{CALLS[QWEN]}") == ("<tool_ call>{", [CALL])


@pytest.mark.parametrize("answer", ['{"name": "f"}', '{"name": "f", "parameters": {"n": "six"}}'])
def test_an_answer_to_a_schema_is_not_taken_for_a_call_that_nothing_constrained(answer):
    assert however_cut(LLAMA, answer, constrained=True) == (answer, [])


def test_an_answer_to_a_schema_may_quote_a_call():
    answer = f'"{tagged("")}"'
    assert however_cut(QWEN35, answer, constrained=True) == (answer, [])


def rule_of(definition):
    return QWEN35.rule(as_tool_set([definition], None).tools["f"])


@pytest.mark.parametrize(
    ("schema", "allowed"),
    [
        ({"type": "string", "minLength": 2, "maxLength": 4}, ["null", "None", "True", "[1]", '"a"']),
        ({"type": ["integer", "null"], "minimum": 5}, ["7", "null", "None"]),
        ({"$ref": "#/$defs/flag"}, ["True"]),
        ({"type": "string", "enum": ["3", 7]}, ["3"]),
        ({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}, {"type": "array", "maxItems": 0}]}, None),
        ({}, None),
        ({"type": ["string", "null"], "format": "date"}, ["null", "None"]),
        ({"oneOf": [{"type": "object", "properties": {"k": {"const": k}}} for k in (1, 2)]}, ['{"k": 1}']),
    ],
)
def test_whatever_bare_value_the_grammar_allows_is_read_as_a_valid_one(schema, allowed):
    definition = tool("f", ["a"], a=schema)
    parameters = definition["function"]["parameters"]
    parameters["$defs"] = {"flag": {"type": "boolean"}}
    values = ["", "3", "7", "null", "None", "True", "[1]", '"a"', "</parameter>\n<parameter=b>\n1"]
    values += ["{}", '{"k": 1}'] if "oneOf" in schema else []
    accepted = []
    for value in values:
        text = f"<tool_call>\n<function=f>\n<parameter=a>\n{value}\n</parameter>\n</function>\n</tool_call>"
        if derivative(rule_of(definition), text.encode()).nullable:
            accepted.append(value)
            _, ((_, arguments),) = split(QWEN35, [definition], text, constrained=True)
            jsonschema.validate(arguments, parameters)
    assert accepted == (allowed or values)


def test_a_keyword_that_is_not_enforced_is_named():
    with pytest.raises(Unsupported, match="pattern"):
        rule_of(tool("f", a={"type": "string", "pattern": "(?<=a)"}))
