"""What `schema=` or `regex=` asks of an answer: a grammar while it is written, and a check once it has ended."""

import json
import re
from collections.abc import Callable
from typing import NamedTuple

from pyweb.errors import BadArgument
from pyweb.text.grammar.automata import Pattern, automaton
from pyweb.text.grammar.patterns import matching
from pyweb.text.grammar.rules import NOTHING, Rule
from pyweb.text.grammar.schema import Enforce, fault_finder, json_value
from pyweb.text.reasoning import ANSWER_OPEN, CHANNEL, THINK
from pyweb.text.tools.hints import as_schema
from pyweb.text.tools.pydantic_types import class_fault, involves_pydantic

# The output parser or the tokenizer may take these off the start of an answer.
_DROPPED_START = Pattern(rf"^(\s|{THINK.open}|{re.escape(CHANNEL.open)}|{ANSWER_OPEN})", wanted=False)


class Structure(NamedTuple):
    rule: Rule
    is_json: bool
    fault: Callable[[str], str | None]  # says why a finished answer is invalid, if it is


def json_structure(given: object, enforce: Enforce) -> Structure:
    schema = as_schema(given)
    rule = json_value(schema, enforce)
    find = fault_finder(schema) if enforce == "supported" else None

    def fault(text: str) -> str | None:
        # A class may have validators, which its schema does not show.
        if involves_pydantic(given) and (found := class_fault(given, text)):
            return found
        return find(json.loads(text)) if find else None

    return Structure(rule, True, fault)


def regex_structure(regex: object, raw: bool) -> Structure:
    if not isinstance(regex, str):
        raise BadArgument(f"regex must be a regular expression as a string, not {regex!r:.60}")
    whole = frozenset({Pattern(regex, whole=True)})
    if (rule := matching(whole if raw else whole | {_DROPPED_START})) is NOTHING:
        raise BadArgument(f"no answer can match {regex!r:.80}; one begins with white space only if raw=True")
    return Structure(rule, False, lambda text: None if automaton(whole).matches(text) else "it does not match regex")
