"""The formats in which a call is a JSON object, or has its arguments in one: Qwen's, Llama 3's and Mistral's."""

import re
from collections.abc import Mapping

from pyweb.text.grammar.derivatives import accepts
from pyweb.text.grammar.json_rules import to_json
from pyweb.text.grammar.rules import Rule, literal, optional, sequence
from pyweb.text.grammar.schema import json_value
from pyweb.text.tools.definitions import NAME, Tool
from pyweb.text.tools.formats.base import (
    JSON_STRING,
    Call,
    CallFormat,
    as_call,
    call_rule,
    end_of_closing_tag,
    read_json,
)

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_TOOL_CALLS, _ARGS = "[TOOL_CALLS]", "[ARGS]"
# Finds braces and closing tags. JSON strings match too, closed or not, so that their contents are skipped.
_MARKS = re.compile(rf"{JSON_STRING}|[{{}}]|{_CLOSE}", re.DOTALL)


class Qwen(CallFormat):
    """Qwen2.5's and Qwen3's calls (the Hermes format): a JSON object between tags."""

    tags = (_OPEN, _CLOSE)
    example = _OPEN + '{"name":"probe","arguments":{"key":"value"}}' + _CLOSE

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        return [_OPEN + "{"]

    def length(self, text: str, constrained: bool) -> int | None:
        return end_of_closing_tag(text, _CLOSE)

    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> list[Call]:
        call = _read_call(text.removeprefix(_OPEN).removesuffix(_CLOSE), "arguments")
        return [call] if call else []

    def rule(self, tool: Tool) -> Rule:
        return sequence(literal(f"{_OPEN}\n"), call_rule(tool, "arguments"), literal(f"\n{_CLOSE}"))

    @staticmethod
    def written(calls: list[Call]) -> str:
        return "\n".join(f"{_OPEN}\n{to_json({'name': name, 'arguments': given})}\n{_CLOSE}" for name, given in calls)


class Llama3(CallFormat):
    """Llama 3's calls: a JSON object, often untagged. Only a tool's name then tells a call from an answer in JSON."""

    tags = (_PYTHON_TAG,)
    parallel = False
    bare_start = b"{"
    last_character = "}"
    example = '{"name":"probe","parameters":{"key":"value"}}'

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        bare = [*(f'{{"name":"{name}"' for name in tools), '{"type":"function"', '{"parameters":']
        return [_PYTHON_TAG + "{", *bare, *(";" + opening for opening in bare)]

    def length(self, text: str, constrained: bool) -> int | None:
        return _end_of_object(text)

    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> list[Call]:
        call = _read_call(text[text.index("{") :], "parameters")
        if call and call[0] in tools:
            # An answer under `schema=` may look like a call, though the tool's grammar never checked its arguments.
            return [] if constrained and not accepts(self.rule(tools[call[0]]), text) else [call]
        return [call] if call and text.startswith(_PYTHON_TAG) else []

    def rule(self, tool: Tool) -> Rule:
        return sequence(optional(literal(_PYTHON_TAG)), call_rule(tool, "parameters"))


class Mistral(CallFormat):
    """Ministral 3's and other recent Mistrals' calls: a tag, the name, a second tag, and the arguments as JSON."""

    tags = (_TOOL_CALLS, _ARGS)
    separator = ""
    last_character = "}"
    example = _TOOL_CALLS + "probe" + _ARGS + '{"key":"value"}'

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        return [_TOOL_CALLS]

    def length(self, text: str, constrained: bool) -> int | None:
        return _end_of_object(text)

    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> list[Call]:
        name, _, written = text.removeprefix(_TOOL_CALLS).partition(_ARGS)
        try:
            arguments = read_json(written)
        except ValueError:
            return []
        return [(name.strip(), arguments)] if NAME.fullmatch(name.strip()) and isinstance(arguments, dict) else []

    def rule(self, tool: Tool) -> Rule:
        return sequence(literal(_TOOL_CALLS + tool.name + _ARGS), json_value(tool.parameters, tool.enforce))


def _end_of_object(text: str) -> int | None:
    """The index just past the first JSON object in `text`, or None if it has not closed."""
    depth = 0
    for mark in _MARKS.finditer(text) if "}" in text else ():
        depth += (mark[0] == "{") - (mark[0] == "}")
        if not depth:
            return mark.end()
    return None


def _read_call(text: str, key: str) -> Call | None:
    try:
        return as_call(read_json(text), key)
    except ValueError:
        return None
