"""Qwen3.5's format, which has a tag for each argument, and so needs the tool's schema to tell a value's type."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyweb.text.grammar.derivatives import accepts, not_starting_with
from pyweb.text.grammar.json_rules import JsonValue, Layout
from pyweb.text.grammar.keywords import Keywords
from pyweb.text.grammar.rules import EMPTY, NOTHING, Rule, choice, literal, optional, sequence
from pyweb.text.grammar.schema import compiled, read_schema
from pyweb.text.grammar.strings import String
from pyweb.text.tools.definitions import Tool, alternatives
from pyweb.text.tools.formats.base import (
    PYTHON_WORDS,
    Call,
    CallFormat,
    named_arguments,
    only_object,
    python_words,
    read_json,
)
from pyweb.text.tools.formats.objects import Qwen
from pyweb.text.tools.hints import TYPE_NAMES

_OPEN, _CLOSE = Qwen.tags

_NAME = r"[^>\n]+"
_LAST = rf"</function>\s*(?:{_CLOSE}|\Z)"
# A value is on its own lines. An unconstrained model may also omit an empty one, or put it on the tag's line.
_VALUES = {True: r"\n(.*?)\n", False: r"(?:\n|\n(.*?)\n|([^\n]*?))"}
# A closing tag ends the value only if another parameter or the end of the call follows it.
_PARAMETER = {
    constrained: re.compile(rf"\s*<parameter=({_NAME})>{value}</parameter>(?=\s*(?:<parameter=|{_LAST}))", re.DOTALL)
    for constrained, value in _VALUES.items()
}
_FUNCTION = re.compile(rf"{_OPEN}\s*<function=({_NAME})>")
_ENDING = re.compile(rf"\s*{_LAST}")
_NEXT_MARK = re.compile(rf"<parameter=|{_CLOSE}")


class Qwen35(CallFormat):
    """Qwen3.5's and Qwen3-Coder's calls: XML-like, with a tag for the function and one for each parameter."""

    tags = (_OPEN, _CLOSE)
    example = f"{_OPEN}<function=probe><parameter=key>value</parameter></function>{_CLOSE}"

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        return [f"{_OPEN}<function="]

    def length(self, text: str, constrained: bool) -> int | None:
        position = 0
        while _CLOSE in text and (mark := _NEXT_MARK.search(text, position)):
            if mark[0] == _CLOSE:
                return mark.end()
            if not (parameter := _PARAMETER[constrained].match(text, mark.start())):
                break
            position = parameter.end()
        return None

    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> list[Call]:
        if not (function := _FUNCTION.match(text)):
            return []
        name, position, written = function[1], function.end(), {}
        while (parameter := _PARAMETER[constrained].match(text, position)) and parameter[1] not in written:
            written[parameter[1]] = "".join(parameter.groups("")[1:])
            position = parameter.end()
        if not _ENDING.fullmatch(text, position):
            return []
        root = tools[name].parameters if name in tools else {}
        if not constrained:
            return [(name, {key: _read_unconstrained(text, _schemas_of(key, root)) for key, text in written.items()})]
        values = only_object(read_schema(root, tools[name].enforce)).by_name
        if not written.keys() <= values.keys():
            return []
        return [(name, {key: _read_constrained(text, values[key]) for key, text in written.items()})]

    def rule(self, tool: Tool) -> Rule:
        return sequence(
            literal(f"{_OPEN}\n<function={tool.name}>\n"), compiled(tool.parameters, _TaggedLayout.whole, tool.enforce)
        )


def _unquoted_rule(value: JsonValue, end: str) -> Rule:
    """A value in Qwen3.5's form, then `end`: a string unquoted, anything else as JSON or as True, False or None."""
    unquoted = not_starting_with(value.as_json(), b'"')
    rules = [sequence(choice(unquoted, python_words(unquoted)), literal(end))]
    for leaf in value.leaves():
        rules += [literal(text + end) for text in leaf.constants if isinstance(text, str)]
        rules += [leaf.string.until(end)] if leaf.string else []
    return choice(*rules)


def _read_constrained(text: str, value: JsonValue) -> Any:
    """Parses text that `_unquoted_rule` allowed: as JSON if the schema allows that, and otherwise as a string."""
    written = PYTHON_WORDS.get(text, text)
    is_string = text.startswith('"') or any(text in leaf.constants for leaf in value.leaves())
    return text if is_string or not accepts(value.as_json(), written) else read_json(written)


def _read_unconstrained(text: str, options: list[Keywords]) -> Any:
    """Parses an unconstrained value: it stays a string unless it is other JSON that suits one of these schemas."""
    try:
        value = read_json(PYTHON_WORDS.get(text.strip(), text))
    except ValueError:
        return text
    if isinstance(value, str) or any(text in _constants(option) for option in options):
        return text
    types = {name for option in options for name in _types(option)}
    suits = TYPE_NAMES[type(value)] in types or (type(value) is int and "number" in types)
    return value if suits or "string" not in types else text


def _constants(option: Keywords) -> list[Any]:
    listed = option.get("enum")
    if "const" in option:
        return [option["const"]] if not isinstance(listed, list) or option["const"] in listed else []
    return listed if isinstance(listed, list) else []


def _types(option: Keywords) -> list[str]:
    given = option.get("type", list(TYPE_NAMES.values()))
    names = [name for name in TYPE_NAMES.values() if name in (given if isinstance(given, list) else [given])]
    if "enum" not in option and "const" not in option:
        return names
    listed = {TYPE_NAMES[type(value)] for value in _constants(option)}
    listed |= {"integer", "number"} if listed & {"integer", "number"} else set()
    return [name for name in names if name in listed]


@dataclass(frozen=True)
class _TaggedLayout(Layout):
    """Qwen3.5's parameters, each between its own tags, and then the end of the call."""

    @classmethod
    def whole(cls, arguments: JsonValue) -> Rule:
        return named_arguments(arguments, cls(1, 0), _NAME)

    def enclose(self, brackets: str, members: Rule, allow_empty: bool) -> Rule:
        return sequence(optional(members) if allow_empty else members, literal(f"</function>\n{_CLOSE}"))

    def separator(self) -> Rule:
        return EMPTY

    def key(self, name: str) -> str:
        return f"<parameter={name}>\n"

    def other_key(self, names: String, listed: list[str]) -> Rule:
        return NOTHING

    def member(self, value: JsonValue) -> Rule:
        return sequence(_unquoted_rule(value, end="\n</parameter>"), literal("\n"))


def _schemas_of(key: str, root: Keywords) -> list[Keywords]:
    schemas = []
    for schema in alternatives(root, root):
        properties = schema.get("properties")
        listed = isinstance(properties, dict) and key in properties
        schemas.append(schema["properties"][key] if listed else schema.get("additionalProperties", True))
    return alternatives({"anyOf": schemas}, root)
