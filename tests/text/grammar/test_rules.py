import itertools
import json
import subprocess
import sys

import pytest

from pyweb.text.grammar import json_value
from pyweb.text.grammar.derivatives import derivative
from pyweb.text.grammar.rules import NOTHING, SPACE, literal, optional, repeat, sequence, text_until, text_without
from tests.text.grammar.support import accepts


@pytest.mark.parametrize("terminator", ["a", "ab", "aa", "aba", "éaé"])
@pytest.mark.parametrize(("least", "most"), [(0, 0), (0, 2), (1, 1), (2, 3)])
def test_text_ends_at_the_first_terminator_and_has_no_dead_end(terminator, least, most):
    def texts(lengths):
        return ["".join(each) for length in lengths for each in itertools.product("abé", repeat=length)]

    whole = {
        body + terminator for body in texts(range(least, most + 1)) if (body + terminator).find(terminator) == len(body)
    }
    rule = text_until(terminator, least, most)
    for text in texts(range(most + len(terminator) + 2)):
        assert accepts(rule, text) == (text in whole), text
        assert (derivative(rule, text.encode()) is not NOTHING) == any(each.startswith(text) for each in whole), text


@pytest.mark.parametrize("forbidden", ["a", "aa", "aba", "éaé"])
def test_text_without_a_word_may_end_anywhere(forbidden):
    for text in map("".join, (each for length in range(6) for each in itertools.product("abé", repeat=length))):
        assert accepts(text_without(forbidden), text) == (forbidden not in text), text


TWO_THREADS = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pyweb.text.grammar.derivatives import accepts
from pyweb.text.grammar import json_value

def work(most):
    return accepts(json_value({"items": {"properties": {"a": {"maximum": most}, "b": True}}}), '[{"a": 7, "b": [[]]}]')

sys.setswitchinterval(1e-5)
print(sum(ThreadPoolExecutor(2).map(work, range(40))))
"""


def test_two_threads_do_not_wait_for_each_other():
    assert subprocess.check_output([sys.executable, "-c", TWO_THREADS], timeout=120).strip() == b"33"


def test_text_is_valid_utf_8():
    edges = [0x41, 0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0]
    rules = text_until('"', 1, 1), derivative(json_value({"minLength": 1, "maxLength": 1}), b'"')
    for first, second, more in itertools.product(range(0x7F, 0x100), edges, range(3)):
        text = bytes([first, second, *[0x80] * more])
        is_one_character = len(decoded := text.decode(errors="ignore")) == 1 and decoded.encode() == text
        assert [accepts(rule, text + b'"') for rule in rules] == [is_one_character] * 2, text


def test_an_escape_is_one_character_and_no_surrogate_is_alone():
    rule = json_value({"minLength": 1, "maxLength": 1})
    for good in [r"\n", r"\/", r"\u0000", r"\uD7FF", r"\ue000", r"\ud83c\uDF0D"]:
        assert accepts(rule, f'"{good}"'), good
    for bad in [r"\x41", r"\u12", r"\ud83c", r"\udf0d", r"\ud83c\u0041", r"\n\n", "\n", "\\"]:
        assert not accepts(rule, f'"{bad}"'), bad


def test_repeats_are_counted():
    assert [accepts(repeat(literal("ab"), 2, 3), "ab" * n) for n in range(5)] == [False, False, True, True, False]
    assert [accepts(repeat(optional(literal("a")), 2, 2), "a" * n) for n in range(4)] == [True, True, True, False]
    assert accepts(SPACE, "") and accepts(SPACE, " \t\n\n" * 4) and not accepts(SPACE, " " * 17)


def test_rules_that_are_built_alike_are_equal():
    def build(schema):
        return sequence(optional(text_until("</think>")), SPACE, json_value(json.loads(schema)))

    assert len({build('{"type": "array"}'), build('{"type": "array"}'), build('{"type": "object"}')}) == 2
