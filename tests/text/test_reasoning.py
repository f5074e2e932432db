import itertools
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyweb.errors import BadArgument
from pyweb.text.chat import ChatTemplate
from pyweb.text.detokenizer import Detokenizer
from pyweb.text.reasoning import CHANNEL, THINK, ReasoningParser, marks_of
from pyweb.text.tokenizer import Tokenizer
from tests.text.properties import cut_anywhere, examples
from tests.text.vocabularies import binding_for, definition_of, tokenizer_of

PLAIN = "<|im_start|>user\nWhat does <think> mean?<|im_end|>\n<|im_start|>assistant\n"
OPENED = PLAIN + "<think>\n"
CLOSED = PLAIN + "<think>\n\n</think>\n\n"
HELLO = [{"role": "user", "content": "Hello"}]


def split(prompt, pieces, marks=THINK):
    parser = ReasoningParser(prompt, marks)
    reasoning, answer = zip(*map(parser.push, pieces), parser.flush(), strict=True)
    return "".join(reasoning), "".join(answer)


def cuts(text):
    yield list(text)
    for first, second in itertools.combinations_with_replacement(range(len(text) + 1), 2):
        yield text[:first], text[first:second], text[second:]


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning", "answer"),
    [
        (PLAIN, "<think>\nHm.\n\n So.\n</think>\n\nYes.\n", "Hm.\n\n So.", "Yes.\n"),
        (PLAIN, " \n<think>Hm.</think>Yes.", "Hm.", "Yes."),
        (PLAIN, "<think>\n\n</think>\n\nYes.", "", "Yes."),
        (PLAIN, "<think>1 < 2 </th <</think> a", "1 < 2 </th <", "a"),
        (PLAIN, "<think>a<think></think>b<think>c</think> d", "a<think>", "b<think>c</think> d"),
        (PLAIN, "Use <think>a</think>.", "", "Use <think>a</think>."),
        (PLAIN, "\n  <thing> ", "", "\n  <thing> "),
        (PLAIN, "\n<thin", "", "\n<thin"),
        (PLAIN, "", "", ""),
        (PLAIN, "<think>\n", "", ""),
        (PLAIN, "<think>\nCut of", "Cut of", ""),
        (PLAIN, "<think>\nCut\n</thi", "Cut\n</thi", ""),
        (OPENED, "Hm.\n</think>\n\nYes.", "Hm.", "Yes."),
        (OPENED.rstrip(), "\nHm.</think>\n", "Hm.", ""),
        (OPENED, "Cut of", "Cut of", ""),
        (CLOSED, "<think>a</think>", "", "<think>a</think>"),
        (CLOSED.rstrip(), "\n\nYes.", "", "Yes."),
    ],
)
def test_the_parts_are_the_same_however_the_reply_is_cut(prompt, reply, reasoning, answer):
    for pieces in cuts(reply):
        assert split(prompt, pieces) == (reasoning, answer), pieces


@examples(150)
@given(st.sampled_from([PLAIN, OPENED]), cut_anywhere([*THINK.tags, "<", "</th", "think>", "a", " ", "\n", "\u3000"]))
def test_any_reply_is_split_as_a_regular_expression_splits_the_whole(prompt, pieces):
    reply = "".join(pieces)
    opening = r"\s*<think>" if prompt == PLAIN else ""
    parts = re.fullmatch(rf"{opening}\s*(.*?)(?:\s*</think>\s*(.*))?", reply, re.DOTALL)
    assert split(prompt, pieces) == (parts.groups("") if parts else ("", reply))


@pytest.mark.parametrize("prompt", [PLAIN, OPENED, CLOSED])
def test_when_disabled_everything_is_answer_at_once(prompt):
    parser = ReasoningParser(prompt, None)
    assert parser.part == "answer"
    for piece in ["\n", "<think>", "a", "</think>", " b"]:
        assert parser.push(piece) == ("", piece)


@pytest.mark.parametrize(
    ("prompt", "reply", "reasoning", "answer"),
    [
        ("", "<|channel>thought\n1 <c\n<channel|>Yes.", "1 <c", "Yes."),
        ("", "<think>a</think>", "", "<think>a</think>"),
        ("<|channel>thought\n", "Hm.<channel|>Yes.", "Hm.", "Yes."),
        ("<|channel>thought\n<channel|>", "Yes.", "", "Yes."),
    ],
)
def test_gemma_4s_channel(prompt, reply, reasoning, answer):
    for pieces in cuts(reply):
        assert split(prompt, pieces, CHANNEL) == (reasoning, answer), pieces


def test_only_what_may_lead_to_a_tag_is_held():
    parser = ReasoningParser(PLAIN, THINK)
    steps = [
        ("<th", "", "", False),
        ("ink>\nA ", "A", "", False),
        ("<", "", "", False),
        (" b\n</", " < b", "", False),
        ("think>\n", "", "", True),
        ("\nYes ", "", "Yes ", True),
    ]
    assert [(piece, *parser.push(piece), parser.part == "answer") for piece, *_ in steps] == steps
    assert ReasoningParser(CLOSED, THINK).part == "answer"


def with_special_tags(kind):
    definition = definition_of(kind)
    for tag in THINK.tags:
        token_id = definition["model"]["vocab"][tag] = len(definition["model"]["vocab"])
        definition["added_tokens"].append(definition["added_tokens"][0] | {"id": token_id, "content": tag})
    return Tokenizer(binding_for(definition))


@pytest.mark.parametrize("kind", ["byte level", "byte fallback, stripped"])
def test_tags_that_are_marked_special_reach_the_parser(kind):
    tokenizer = with_special_tags(kind)
    ids = tokenizer.encode("<think>雨</think>a<|im_end|><think> a")
    assert tokenizer.decode(ids, skip_special_tokens=True) == "雨a a"
    detokenizer = Detokenizer(tokenizer, shown=THINK.tags)
    assert split(PLAIN, [*map(detokenizer.push, ids), detokenizer.flush()]) == ("雨", "a<think> a")


def test_a_model_reasons_if_its_template_or_vocabulary_knows_a_tag():
    plain, tagless = ChatTemplate("{{ messages }}", {}), tokenizer_of("byte level")
    assert not marks_of(plain, tagless)
    assert not marks_of(ChatTemplate(None, {}), tagless)
    assert marks_of(ChatTemplate("{{ messages }}</think>", {}), tagless) == THINK
    assert marks_of(ChatTemplate("{{ messages }}<|channel>", {}), tagless) == CHANNEL
    assert marks_of(plain, with_special_tags("byte level"))


def test_thinking_sets_the_templates_switches_or_leaves_them_undefined():
    template = ChatTemplate("{{ enable_thinking | default('-') }} {{ thinking | default('-') }}", {})
    rendered = [template.render(HELLO, thinking=thinking) for thinking in (None, True, False)]
    assert rendered == ["- -", "True True", "False False"]
    with pytest.raises(BadArgument, match="'no'"):
        template.render(HELLO, thinking="no")
