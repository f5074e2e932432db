"""With a strict tool, text is free, and a call that is begun is constrained to its schema."""

import random

import jsonschema
import pytest

from pyweb.errors import Unsupported
from pyweb.text.grammar.derivatives import accepts, derivative
from pyweb.text.grammar.rules import NOTHING
from pyweb.text.reasoning import THINK, ReasoningParser
from pyweb.text.tools.definitions import as_tool_set
from pyweb.text.tools.grammar import reply_rule
from tests.text.grammar.support import in_free_text, walk
from tests.text.tools.support import split, tool
from tests.text.tools.test_parser import BARE, CALL, CALLS, LLAMA, QWEN, QWEN35

STRICT = tool("f", ["a"], a={"type": "string", "maxLength": 2}, on={"type": "string", "format": "date"})
STRICT["function"]["strict"] = True


def rule_for(format, *others, marks=None):
    return reply_rule(ReasoningParser("", marks), None, (format, as_tool_set([STRICT, *others], "auto")))


@pytest.mark.parametrize("format", CALLS)
def test_text_is_free_until_it_opens_a_call(format):
    rule, call = rule_for(format), CALLS[format]
    for text in ["", "Hello", " é < b {", format.tags[0][:-1], call, f"So:\n{call}"]:
        assert accepts(rule, text), text
    assert accepts(rule, f"{call}\n{call}\nDone.") == format.parallel
    assert not accepts(rule, f"So: {call[:-1]}")
    for wrong in [call.replace('"f"', '"g"').replace("=f", "=g"), call.replace("}", "long", 1), f"{format.tags[0]}?"]:
        assert derivative(rule, f"So: {wrong}".encode()) is NOTHING, wrong
    assert in_free_text(derivative(rule, b"Hello"))
    assert split(format, [STRICT], f"So:\n{call}", constrained=True, among_text=True) == ("So:", [CALL])


def test_an_answer_that_opens_like_a_bare_call_is_one():
    assert accepts(rule_for(LLAMA), BARE)
    for space in ["", " ", "\n" * 17]:
        assert derivative(rule_for(LLAMA), f'{space}{{"name": "g"'.encode()) is NOTHING


def test_reasoning_may_speak_of_calls():
    rule, thought = rule_for(QWEN, marks=THINK), "<think>Use <tool_call>?</think>\n\n"
    assert accepts(rule, thought + CALLS[QWEN]) and derivative(rule, f"{thought}<tool_call>?".encode()) is NOTHING


@pytest.mark.parametrize("format", CALLS)
def test_whatever_call_the_masks_allow_is_valid(format):
    opening = f"So: {format.tags[0]}"
    for seed in range(5):
        text = opening + walk(derivative(rule_for(format), opening.encode()), random.Random(seed))
        said, ((name, arguments),) = split(format, [STRICT], text, constrained=True, among_text=True)
        jsonschema.validate(arguments, STRICT["function"]["parameters"])
        assert name == "f" and said.startswith("So:") and format.tags[0] not in said


def test_a_tool_that_cannot_be_enforced_is_named():
    with pytest.raises(Unsupported, match=r"tool g, .*pattern"):
        rule_for(QWEN35, tool("g", a={"pattern": "(?<=a)"}))
