"""Calls that are a JSON object: Qwen's, between tags, and Llama 3's, which is bare."""

import re
from collections.abc import Mapping

from pyweb.calling.format import Call, CallFormat, read_json
from pyweb.calling.tools import Tool
from pyweb.grammar import Rule, accepts, json_value, literal, optional, sequence

OPEN, CLOSE = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"

# Strings are matched, closed or not, so that what is in them is passed over.
_MARKS = re.compile(rf'"(?:[^"\\]++|\\.)*+"?|[{{}}]|{CLOSE}', re.DOTALL)


class Qwen(CallFormat):
    tags = (OPEN, CLOSE)
    example = OPEN + '{"name":"probe","arguments":{"key":"value"}}' + CLOSE

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        return [OPEN + "{"]

    def length(self, text: str, constrained: bool) -> int | None:
        marks = _MARKS.finditer(text) if CLOSE in text else ()
        return next((mark.end() for mark in marks if mark[0] == CLOSE), None)

    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> Call | None:
        return _read_call(text.removeprefix(OPEN).removesuffix(CLOSE), "arguments")

    def rule(self, tool: Tool) -> Rule:
        return sequence(literal(f"{OPEN}\n"), _call_rule(tool, "arguments"), literal(f"\n{CLOSE}"))


class Llama3(CallFormat):
    """Without its tag, only the name of a tool tells a call from an answer in JSON."""

    tags = (PYTHON_TAG,)
    parallel = False
    bare_start = b"{"
    last_character = "}"
    example = '{"name":"probe","parameters":{"key":"value"}}'

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        bare = [*(f'{{"name":"{name}"' for name in tools), '{"type":"function"', '{"parameters":']
        return [PYTHON_TAG + "{", *bare, *(";" + opening for opening in bare)]

    def length(self, text: str, constrained: bool) -> int | None:
        depth = 0
        for mark in _MARKS.finditer(text) if "}" in text else ():
            depth += (mark[0] == "{") - (mark[0] == "}")
            if not depth:
                return mark.end()
        return None

    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> Call | None:
        call = _read_call(text[text.index("{") :], "parameters")
        if call and call[0] in tools:
            # An answer in a schema may look like a call, and nothing has then held its arguments.
            return None if constrained and not accepts(self.rule(tools[call[0]]), text) else call
        return call if text.startswith(PYTHON_TAG) else None

    def rule(self, tool: Tool) -> Rule:
        return sequence(optional(literal(PYTHON_TAG)), _call_rule(tool, "parameters"))


def _read_call(text: str, key: str) -> Call | None:
    """A call with anything else in it is malformed, since that would be lost."""
    try:
        call = read_json(text)
        if call.get("type") == "function":
            del call["type"]
        name, arguments = call.pop("name", None), call.pop(key, {})
        if isinstance(arguments, str):  # as OpenAI's messages have them
            arguments = read_json(arguments)
    except ValueError:
        return None
    return (name, arguments) if isinstance(name, str) and isinstance(arguments, dict) and not call else None


def _call_rule(tool: Tool, key: str) -> Rule:
    return sequence(literal(f'{{"name": "{tool.name}", "{key}": '), json_value(tool.parameters), literal("}"))
