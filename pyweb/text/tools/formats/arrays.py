"""The call formats that are a tag and then a JSON array of calls: Granite 3's, Mistral 7B's and Phi-4-mini's."""

import re
import string
from collections.abc import Mapping

from pyweb.text.grammar.json_rules import to_json
from pyweb.text.grammar.rules import EMPTY, Rule, byte_class, literal, literals, optional, repeat, sequence
from pyweb.text.tools.definitions import Tool
from pyweb.text.tools.formats.base import (
    JSON_STRING,
    Call,
    CallFormat,
    as_call,
    call_rule,
    end_of_closing_tag,
    read_json,
)

_BRACKETS = re.compile(rf"{JSON_STRING}|[][]", re.DOTALL)


class _Array(CallFormat):
    separator = ""
    last_character = "]"
    closing = ""  # the tag after the array, if there is one
    after_arguments: Rule = EMPTY  # what else a call's object may hold

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        return [tag + "[{" for tag in self.opening_tags]

    def length(self, text: str, constrained: bool) -> int | None:
        depth = 0
        for mark in _BRACKETS.finditer(text, self._end_of_tag(text)):
            depth += (mark[0] == "[") - (mark[0] == "]")
            if not depth:
                return mark.end()
        return None

    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> list[Call]:
        """If any call in the array is malformed, all of it is. A model's own ids are dropped, as they may repeat."""
        try:
            listed = read_json(text[self._end_of_tag(text) :].removesuffix(self.closing))
        except ValueError:
            return []
        objects = [{key: each[key] for key in each if key != "id"} for each in listed if isinstance(each, dict)]
        calls = [call for each in objects if (call := as_call(each, "arguments"))]
        return calls if len(calls) == len(listed) else []

    def rule(self, tool: Tool) -> Rule:
        return self.enclose(self.entry(tool), several=False)

    def entry(self, tool: Tool) -> Rule:
        return call_rule(tool, "arguments", self.after_arguments)

    def enclose(self, entry: Rule, several: bool) -> Rule:
        tag = literals(tag.encode() for tag in self.opening_tags)
        more = repeat(sequence(literal(", "), entry)) if several else EMPTY
        return sequence(tag, optional(literal(" ")), literal("["), entry, more, literal("]" + self.closing))

    @classmethod
    def written(cls, calls: list[Call]) -> str:
        return cls.tags[0] + to_json([{"name": name, "arguments": given} for name, given in calls]) + cls.closing

    def _end_of_tag(self, text: str) -> int:
        return next(len(tag) for tag in self.opening_tags if text.startswith(tag))


class Granite3(_Array):
    """Granite 3's calls. Its template asks for a special token, but 3.1 spells the tag another way, in plain text."""

    tags = ("<|tool_call|>",)
    other_spellings = ("<tool_call>",)


class Mistral7B(_Array):
    """The calls of Mistral 7B v0.3 and Mistral Nemo. Each may end with an id."""

    tags = ("[TOOL_CALLS]",)
    example = '[TOOL_CALLS][{"name":"probe","arguments":{"key":"value"}'
    after_arguments = optional(
        sequence(
            literal(', "id": "'),
            repeat(byte_class((string.ascii_letters + string.digits).encode()), 9, 9),
            literal('"'),
        )
    )


class Phi4Mini(_Array):
    """Phi-4-mini's calls, which a second tag closes."""

    closing = "<|/tool_call|>"
    tags = ("<|tool_call|>", closing)
    last_character = ">"

    def length(self, text: str, constrained: bool) -> int | None:
        return end_of_closing_tag(text, self.closing)
