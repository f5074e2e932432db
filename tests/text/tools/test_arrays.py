"""The formats that are a tag and then a JSON array of calls, and how their templates are given a conversation."""

import json
import random
import re

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyweb.text.chat import ChatTemplate
from pyweb.text.grammar.derivatives import accepts, derivative
from pyweb.text.grammar.rules import NOTHING
from pyweb.text.messages import as_messages
from pyweb.text.reasoning import ReasoningParser
from pyweb.text.tools.definitions import as_tool_set
from pyweb.text.tools.formats.arrays import Granite3, Mistral7B, Phi4Mini
from pyweb.text.tools.grammar import reply_rule
from pyweb.text.tools.prompting import detect_calling
from tests.text.grammar.support import walk
from tests.text.properties import cut_anywhere, examples
from tests.text.real_templates import real_templates
from tests.text.tools.support import ARRAY_TEMPLATES, split
from tests.text.tools.test_parser import however_cut
from tests.text.tools.test_published_formats import CALLED, LOOP, QUESTION, TOOLS
from tests.text.tools.test_strict import STRICT, rule_for

GRANITE, MISTRAL, PHI = Granite3(), Mistral7B(), Phi4Mini()
spellings = pytest.mark.parametrize(
    ("format", "shape"),
    [
        (GRANITE, "<|tool_call|>[%s]"),
        (GRANITE, "<tool_call>[%s]"),
        (MISTRAL, "[TOOL_CALLS][%s]"),
        (MISTRAL, "[TOOL_CALLS] [%s]"),
        (PHI, "<|tool_call|>[%s]<|/tool_call|>"),
    ],
)
ONE, CALL = '{"name": "f", "arguments": {"a": "]\\""}}', ("f", {"a": ']"'})
SYSTEM = {"role": "system", "content": "Be brief."}
LISTED = json.dumps([call["function"] for call in CALLED], ensure_ascii=False)


@spellings
def test_calls_come_apart_from_text_wherever_they_are_cut_off(format, shape):
    awkward = {"a": shape % ONE, "n": [[], [1]]}
    calls = shape % f'{ONE},\n {{"arguments": {json.dumps(awkward)}, "name": "g", "id": "abcDEF123"}}'
    assert however_cut(format, f"A [b] < c\n{calls}\nDone.") == ("A [b] < c\nDone.", [CALL, ("g", awkward)])
    for end in range(1, len(call := shape % ONE)):
        assert however_cut(format, f"So.\n{call[:end]}", cut_off=True) == ("So.", [])


@spellings
@pytest.mark.parametrize("inside", ["", "{oops}", f"{ONE}, 3", f'{ONE}, {{"name": "f", "a": 1}}', '{"name": "open}'])
def test_a_malformed_array_is_text(format, shape, inside):
    assert however_cut(format, shape % inside) == (shape % inside, [])


@spellings
def test_a_required_call_is_one_and_strict_calls_may_be_several(format, shape):
    required = reply_rule(ReasoningParser("", None), None, (format, as_tool_set([STRICT], "required")))
    strict, two = rule_for(format), shape % f"{ONE}, {ONE}"
    assert [accepts(required, text) for text in (shape % ONE, two, shape % "", "No.")] == [True, False, False, False]
    assert accepts(strict, f"A [b] <tool c {two} Done.") and accepts(strict, "No.")
    assert derivative(strict, ("So: " + shape % ONE.replace('"f"', '"g"')).encode()) is NOTHING
    assert accepts(required, shape % f'{ONE[:-1]}, "id": "abcDEF123"}}') == (format is MISTRAL)
    for seed in range(3):
        said, ((name, arguments),) = split(format, [STRICT], walk(required, random.Random(seed)), constrained=True)
        assert (said, name) == ("", "f")
        jsonschema.validate(arguments, STRICT["function"]["parameters"])


FRAGMENTS = [*'[]{}",\\< \n', "<|tool_call|>", "<tool_call>", "<|/tool_call|>", "[TOOL_CALLS]", "[{", ONE, f"[{ONE}]"]


@pytest.mark.parametrize("format", [GRANITE, MISTRAL, PHI])
@examples(60)
@given(cut_anywhere([*FRAGMENTS, f"<|tool_call|>[{ONE}", f"[TOOL_CALLS][{ONE}"]), st.booleans())
def test_any_text_gives_the_same_parts_however_it_is_cut(format, pieces, cut_off):
    whole = "".join(pieces)
    text, calls = split(format, TOOLS, pieces, cut_off=cut_off)
    assert (text, calls) == split(format, TOOLS, [whole], cut_off=cut_off)
    assert calls or (whole.startswith(text) if cut_off else text == whole)


def prompt_of(template, messages, format):
    calling = detect_calling(template)
    assert type(calling.format) is format
    messages, definitions = calling.prepare(as_messages(messages), as_tool_set(TOOLS, None))
    return template.render_fitted(messages, tools=definitions)


@pytest.mark.parametrize("system", [[], [SYSTEM]])
def test_phi_4_mini_has_its_tools_in_the_system_message(system):
    own = "Be brief." if system else "You are a helpful assistant with some tools."
    assert prompt_of(real_templates()["phi4_mini"], [*system, *LOOP], Phi4Mini) == (
        f"<|system|>{own}<|tool|>{json.dumps([each['function'] for each in TOOLS])}<|/tool|><|end|><|user|>Why?<|end|>"
        f"<|assistant|>I will.\n<|tool_call|>{LISTED}<|/tool_call|><|end|><|tool|>Pong.<|end|><|tool|>Noted.<|end|>"
        "<|user|>And?<|end|><|assistant|>"
    )


@pytest.mark.parametrize(("name", "role"), [("granite3", "tool"), ("granite3_0", "tool_response")])
def test_granite_is_given_its_calls_as_text(name, role):
    prompt = prompt_of(ChatTemplate(ARRAY_TEMPLATES[name], {}), LOOP, Granite3)
    assert prompt.startswith("ping note ")
    assert prompt.endswith(f"<assistant>I will.\n<|tool_call|>{LISTED}<{role}>Pong.<{role}>Noted.<user>And?")


@pytest.mark.parametrize(
    ("ids", "answered", "order"),
    [
        (["call_0123456789abcdef", "abcDEF123"], ["abcDEF123", "call_0123456789abcdef"], [1, 0]),
        (["a", "b"], [None, None], [0, 1]),
        ([None, None], [None, None], [0, 1]),
    ],
)
def test_mistral_is_given_ids_of_nine_characters_that_still_pair_results_with_calls(ids, answered, order):
    called = {"role": "assistant", "tool_calls": [call | {"id": id} for call, id in zip(CALLED, ids, strict=True)]}
    messages = [*QUESTION, called, *({"role": "tool", "tool_call_id": id} for id in answered)]
    prompt = prompt_of(template := ChatTemplate(ARRAY_TEMPLATES["mistral7b"], {}), messages, Mistral7B)
    of_calls, of_results = re.findall(r'"id": "(\w{9})"', prompt), re.findall(r"<tool (\w{9})>", prompt)
    assert len(set(of_calls)) == 2 and of_results == [of_calls[index] for index in order]
    assert ("abcDEF123" in prompt) == ("abcDEF123" in ids)
    assert prompt == prompt_of(template, messages, Mistral7B)  # so that the next turn finds it in the cache


def test_mistral_keeps_the_system_message_after_a_result_and_takes_a_question_there():
    template = ChatTemplate(ARRAY_TEMPLATES["mistral7b"], {})
    assert "<user>Be brief.\n\nWhy?<assistant>" in prompt_of(template, [SYSTEM, *LOOP[:-1]], Mistral7B)
    assert prompt_of(template, [SYSTEM, *LOOP], Mistral7B).endswith("Noted.<assistant><user>Be brief.\n\nAnd?")
    assert "<user>Why?\n\nWhy?<assistant>" in prompt_of(template, [*QUESTION, *LOOP], Mistral7B)
