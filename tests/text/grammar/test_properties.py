"""Grammars against `jsonschema`, in both directions, and masks against parsing each token by itself."""

import json
import math
import random

from hypothesis import assume, given, reject
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from pyweb.errors import BadArgument
from pyweb.text.grammar import json_value
from pyweb.text.grammar.rules import (
    NOTHING,
    SPACE,
    choice,
    literal,
    optional,
    repeat,
    sequence,
    text_until,
    text_without,
)
from tests.text.grammar.schemas import SCHEMAS, candidate
from tests.text.grammar.support import accepts, check_mask, walk
from tests.text.properties import examples

RANDOM = st.integers(0, 2**32).map(random.Random)
RULES = st.recursive(
    st.sampled_from(["", "a", "ab", "</a>", "é", "\n"]).map(literal)
    | st.builds(text_until, st.sampled_from(["</a>", "aba", "é"]), st.integers(0, 2), st.none() | st.integers(2, 6))
    | st.just(SPACE),
    lambda inner: st.one_of(
        st.builds(sequence, inner, inner),
        st.builds(choice, inner, inner),
        st.builds(optional, inner),
        st.builds(repeat, inner, st.integers(0, 2), st.none() | st.integers(2, 3)),
    ),
    max_leaves=5,
)


def compiled(schema):
    try:
        return json_value(schema)
    except BadArgument:
        reject()


def finite(text):
    assert math.isfinite(float(text))
    return float(text)


def is_valid(value, schema):
    return Draft202012Validator(schema).is_valid(value)


@examples(150)
@given(SCHEMAS, RANDOM)
def test_every_walk_through_the_masks_ends_in_a_valid_document(schema, random):
    rule = compiled(schema)
    texts = [text for _ in range(3) if (text := walk(rule, random)) is not None]
    assume(texts)
    for text in texts:
        value = json.loads(text, parse_float=finite, parse_constant=finite)
        json.dumps(value, ensure_ascii=False).encode()  # fails on a lone surrogate
        assert is_valid(value, schema), text


@examples(300)
@given(SCHEMAS, st.data(), st.sampled_from([None, 2, 4]))
def test_a_value_in_the_usual_spelling_is_accepted_just_if_it_is_valid(schema, data, indent):
    try:
        value = candidate(data.draw, schema, schema)
        valid = is_valid(value, schema)
    except RecursionError:
        reject()
    try:
        rule = json_value(schema)
    except BadArgument as error:
        assume("to itself" not in str(error))
        rule = NOTHING
    constant = any(f'"{keyword}"' in json.dumps(schema) for keyword in ("enum", "const"))  # always on one line
    assert accepts(rule, json.dumps(value, ensure_ascii=False, indent=None if constant else indent)) == valid


@examples(60)
@given(SCHEMAS.map(compiled) | RULES | RULES.map(lambda rule: sequence(rule, text_without("</a>"))), RANDOM)
def test_masks_are_what_trying_each_token_gives(rule, random):
    walk(rule, random, most=12, check=check_mask)
