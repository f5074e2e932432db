"""What the formats share: their interface, and reading and constraining the JSON of a call."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from pyweb.errors import Unsupported
from pyweb.text.grammar.derivatives import accepts
from pyweb.text.grammar.json_rules import JsonValue, Layout, Object
from pyweb.text.grammar.rules import EMPTY, NOTHING, Rule, choice, literal, sequence
from pyweb.text.grammar.schema import json_value
from pyweb.text.tools.definitions import Tool

Call = tuple[str, dict[str, Any]]  # a tool's name and its arguments

JSON_STRING = r'"(?:[^"\\]++|\\.)*+"?'

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


class CallFormat(ABC):
    """One family's syntax for calls. `constrained` means that `rule` enforced the text, so it is parsed strictly."""

    tags: tuple[str, ...]  # markers that a vocabulary may have as special tokens; the first opens a call
    other_spellings: tuple[str, ...] = ()  # what a model may write in place of that first tag
    bare_start: bytes = b""  # the first byte of a call without that tag, if a whole answer may be one
    parallel: bool = True  # whether the chat template takes a message with several calls
    separator: str = "\n"  # what comes between two calls
    last_character: str = ">"  # every call ends with this
    example: str  # the call `probe(key="value")` without white space, by which the format is detected

    @property
    def opening_tags(self) -> tuple[str, ...]:
        return self.tags[0], *self.other_spellings

    @abstractmethod
    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        """The prefixes that begin a call, without white space. Only those that start with a tag may follow text."""

    @abstractmethod
    def length(self, text: str, constrained: bool) -> int | None:
        """The length of the call at the start of `text`, well formed or not, or None if it has not closed."""

    @abstractmethod
    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> list[Call]:
        """Parses one call, or in some formats a list of them. Returns none if it is malformed."""

    @abstractmethod
    def rule(self, tool: Tool) -> Rule:
        """The grammar of one call whose arguments fit the tool's schema."""

    def entry(self, tool: Tool) -> Rule:
        """The part of `rule` that each call repeats. That is all of it, unless the format lists calls under one tag."""
        return self.rule(tool)

    def enclose(self, entry: Rule, several: bool) -> Rule:
        """Adds the rest of `rule` to an entry. If the format lists calls, the list may have `several` entries."""
        return entry


def without_space(text: str) -> str:
    return "".join(text.split())


def end_of_closing_tag(text: str, tag: str, string: str = JSON_STRING) -> int | None:
    """The index just past the first `tag` that is outside any match of the pattern `string`, or None."""
    marks = re.finditer(f"{string}|{re.escape(tag)}", text, re.DOTALL) if tag in text else ()
    return next((mark.end() for mark in marks if mark[0] == tag), None)


def read_json(text: str) -> Any:
    """Parses a model's JSON, or raises ValueError. A raw line break in a string is allowed, as it is unambiguous."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(f"JSON has no {value}")
        return value

    try:
        value = json.loads(text, strict=False, parse_float=finite, parse_constant=finite)
        json.dumps(value, ensure_ascii=False).encode()  # half of a surrogate pair could not go into the next prompt
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return value


def as_call(call: dict[str, Any], key: str) -> Call | None:
    """Takes a call out of its JSON object. One with extra keys counts as malformed, since they would be lost."""
    if call.get("type") == "function":
        del call["type"]
    name, arguments = call.pop("name", None), call.pop(key, {})
    try:
        if isinstance(arguments, str):  # as OpenAI's messages have them
            arguments = read_json(arguments)
    except ValueError:
        return None
    return (name, arguments) if isinstance(name, str) and isinstance(arguments, dict) and not call else None


def call_rule(tool: Tool, key: str, after_arguments: Rule = EMPTY) -> Rule:
    arguments = json_value(tool.parameters, tool.enforce)
    return sequence(literal(f'{{"name": "{tool.name}", "{key}": '), arguments, after_arguments, literal("}"))


def python_words(rule: Rule) -> Rule:
    """Those of True, False and None whose JSON the rule allows."""
    return choice(*(literal(word) for word, meaning in PYTHON_WORDS.items() if accepts(rule, meaning)))


def named_arguments(arguments: JsonValue, layout: Layout, name_pattern: str) -> Rule:
    """The rule for a format that writes each argument by itself, and can write only names of this pattern."""
    schema = only_object(arguments)
    if odd := [name for name in schema.by_name if not re.fullmatch(name_pattern, name)]:
        raise Unsupported(f"this model cannot write the name of the parameter {odd[0]!r:.60}; rename it")
    if (rule := schema.rule(layout)) is NOTHING:
        raise Unsupported("this model cannot write the parameters that minProperties asks for; list them in properties")
    return rule


def only_object(arguments: JsonValue) -> Object:
    if len(objects := arguments.objects()) != 1:
        raise Unsupported(
            "this model's calls can be constrained only to one object's properties; rewrite the parameters so"
        )
    return objects[0]
