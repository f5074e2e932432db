"""The formats in which model families write tool calls: how to parse and constrain each."""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pyweb.errors import Unsupported
from pyweb.text.grammar.derivatives import accepts, not_starting_with
from pyweb.text.grammar.json_rules import JsonValue, Layout, Object, to_json
from pyweb.text.grammar.keywords import Keywords
from pyweb.text.grammar.rules import EMPTY, NOTHING, Rule, choice, literal, optional, sequence
from pyweb.text.grammar.schema import compiled, json_value, read_schema
from pyweb.text.grammar.strings import String
from pyweb.text.tools.definitions import NAME, Tool, alternatives
from pyweb.text.tools.hints import TYPE_NAMES

Call = tuple[str, dict[str, Any]]  # a tool's name and its arguments

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_PYTHON_TAG = "<|python_tag|>"
_TOOL_CALLS, _ARGS = "[TOOL_CALLS]", "[ARGS]"

JSON_STRING = r'"(?:[^"\\]++|\\.)*+"?'
# Finds braces and closing tags. JSON strings match too, closed or not, so that their contents are skipped.
_MARKS = re.compile(rf"{JSON_STRING}|[{{}}]|{_CLOSE}", re.DOTALL)

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}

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


class Qwen(CallFormat):
    """Qwen2.5's and Qwen3's calls (the Hermes format): a JSON object between tags."""

    tags = (_OPEN, _CLOSE)
    example = _OPEN + '{"name":"probe","arguments":{"key":"value"}}' + _CLOSE

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        return [_OPEN + "{"]

    def length(self, text: str, constrained: bool) -> int | None:
        marks = _MARKS.finditer(text) if _CLOSE in text else ()
        return next((mark.end() for mark in marks if mark[0] == _CLOSE), None)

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
        values = _only_object(read_schema(root, tools[name].enforce)).by_name
        if not written.keys() <= values.keys():
            return []
        return [(name, {key: _read_constrained(text, values[key]) for key, text in written.items()})]

    def rule(self, tool: Tool) -> Rule:
        return sequence(
            literal(f"{_OPEN}\n<function={tool.name}>\n"), compiled(tool.parameters, _TaggedLayout.whole, tool.enforce)
        )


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


def without_space(text: str) -> str:
    return "".join(text.split())


def _end_of_object(text: str) -> int | None:
    """The index just past the first JSON object in `text`, or None if it has not closed."""
    depth = 0
    for mark in _MARKS.finditer(text) if "}" in text else ():
        depth += (mark[0] == "{") - (mark[0] == "}")
        if not depth:
            return mark.end()
    return None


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


def _read_call(text: str, key: str) -> Call | None:
    try:
        return as_call(read_json(text), key)
    except ValueError:
        return None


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


def named_arguments(arguments: JsonValue, layout: Layout, name_pattern: str) -> Rule:
    """The rule for a format that writes each argument by itself, and can write only names of this pattern."""
    schema = _only_object(arguments)
    if odd := [name for name in schema.by_name if not re.fullmatch(name_pattern, name)]:
        raise Unsupported(f"this model cannot write the name of the parameter {odd[0]!r:.60}; rename it")
    if (rule := schema.rule(layout)) is NOTHING:
        raise Unsupported("this model cannot write the parameters that minProperties asks for; list them in properties")
    return rule


def _only_object(arguments: JsonValue) -> Object:
    if len(objects := arguments.objects()) != 1:
        raise Unsupported(
            "this model's calls can be constrained only to one object's properties; rewrite the parameters so"
        )
    return objects[0]


def _schemas_of(key: str, root: Keywords) -> list[Keywords]:
    schemas = []
    for schema in alternatives(root, root):
        properties = schema.get("properties")
        listed = isinstance(properties, dict) and key in properties
        schemas.append(schema["properties"][key] if listed else schema.get("additionalProperties", True))
    return alternatives({"anyOf": schemas}, root)
