"""Finds a model's format by having its template write a call.

What pyweb must know of the way that a family of models writes its calls.

Calls that are a JSON object: Qwen's, between tags, and Llama 3's, which is bare.

Values as Qwen3.5 writes them: a string bare, and anything else as JSON, or as Python's True, False and None.

Qwen3.5's calls, which have a tag for the function and one for each parameter.
"""

import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from pyweb.errors import BadArgument, Unsupported
from pyweb.text import reasoning
from pyweb.text.chat import ChatTemplate
from pyweb.text.grammar import (
    Rule,
    accepts,
    choice,
    json_value,
    literal,
    not_starting_with,
    optional,
    sequence,
    text_until,
)
from pyweb.text.grammar.json_rules import JsonValue, Object
from pyweb.text.grammar.keywords import Keywords
from pyweb.text.grammar.schema import as_json, compiled, read_schema
from pyweb.text.tools.definitions import Tool, alternatives
from pyweb.text.tools.hints import TYPE_NAMES

Call = tuple[str, dict[str, Any]]
"""A tool's name and its arguments."""


class CallFormat(ABC):
    """`guided` says that a text was held to `rule`, so that its spelling needs no allowances."""

    tags: tuple[str, ...]
    """Its marks, which a vocabulary may have as special tokens. The first opens a call."""
    bare_start: bytes = b""
    """The first byte of a call without that tag, if a whole answer may be one."""
    parallel: bool = True
    """Whether the template takes a message with several calls."""
    last_character: str = ">"
    """Of every call."""
    example: str
    """A call of `probe` with `{"key": "value"}`, without white space."""

    @abstractmethod
    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        """How a call may begin, without white space. Only those that begin with a tag may follow text."""

    @abstractmethod
    def length(self, text: str, constrained: bool) -> int | None:
        """Of the call that `text` opens with, well formed or not. None if it has not closed."""

    @abstractmethod
    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> Call | None:
        """None if it is malformed."""

    @abstractmethod
    def rule(self, tool: Tool) -> Rule:
        """One call, whose arguments fit the tool's schema."""


def squeezed(text: str) -> str:
    return "".join(text.split())


def read_json(text: str) -> Any:
    """Raises ValueError. A line break in a string is let through, as it can mean only itself."""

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


_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def bare_rule(value: JsonValue, end: str) -> Rule:
    """The value, and then `end`."""
    unquoted = not_starting_with(as_json(value), b'"')
    words = [literal(word) for word, meaning in _PYTHON_WORDS.items() if accepts(unquoted, meaning)]
    rules = [sequence(choice(unquoted, *words), literal(end))]
    for leaf in value.leaves():
        rules += [literal(text + end) for text in leaf.constants if isinstance(text, str)]
        if string := leaf.string:
            least, most, format = string
            rules.append(sequence(format, literal(end)) if format else text_until(end, least, most))
    return choice(*rules)


def read_held(text: str, value: JsonValue) -> Any:
    """What `bare_rule` allowed: it was written as JSON if that fits, and otherwise as a string."""
    written = _PYTHON_WORDS.get(text, text)
    is_string = text.startswith('"') or any(text in leaf.constants for leaf in value.leaves())
    return text if is_string or not accepts(as_json(value), written) else read_json(written)


def read_free(text: str, options: list[Keywords]) -> Any:
    """The text itself, unless it is JSON of another kind that suits one of these schemas."""
    try:
        value = read_json(_PYTHON_WORDS.get(text.strip(), text))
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


_NAME = r"[^>\n]+"
_LAST = rf"</function>\s*(?:{CLOSE}|\Z)"
# A value has lines of its own. A free model may also leave an empty one's line out, or put it all on the tag's line.
_VALUES = {True: r"\n(.*?)\n", False: r"(?:\n|\n(.*?)\n|([^\n]*?))"}
# A closing tag that is not followed as it should be is part of the value.
_PARAMETER = {
    constrained: re.compile(rf"\s*<parameter=({_NAME})>{value}</parameter>(?=\s*(?:<parameter=|{_LAST}))", re.DOTALL)
    for constrained, value in _VALUES.items()
}
_FUNCTION = re.compile(rf"{OPEN}\s*<function=({_NAME})>")
_ENDING = re.compile(rf"\s*{_LAST}")
_NEXT_MARK = re.compile(rf"<parameter=|{CLOSE}")


class Qwen35(CallFormat):
    tags = (OPEN, CLOSE)
    example = f"{OPEN}<function=probe><parameter=key>value</parameter></function>{CLOSE}"

    def openings(self, tools: Mapping[str, Tool]) -> list[str]:
        return [f"{OPEN}<function="]

    def length(self, text: str, constrained: bool) -> int | None:
        position = 0
        while CLOSE in text and (mark := _NEXT_MARK.search(text, position)):
            if mark[0] == CLOSE:
                return mark.end()
            if not (parameter := _PARAMETER[constrained].match(text, mark.start())):
                break
            position = parameter.end()
        return None

    def read(self, text: str, tools: Mapping[str, Tool], constrained: bool) -> Call | None:
        if not (function := _FUNCTION.match(text)):
            return None
        name, position, written = function[1], function.end(), {}
        while (parameter := _PARAMETER[constrained].match(text, position)) and parameter[1] not in written:
            written[parameter[1]] = "".join(parameter.groups("")[1:])
            position = parameter.end()
        if not _ENDING.fullmatch(text, position):
            return None
        root = tools[name].parameters if name in tools else {}
        if not constrained:
            return name, {key: read_free(text, _schemas_of(key, root)) for key, text in written.items()}
        values = _only_object(read_schema(root)).by_name
        if not written.keys() <= values.keys():
            return None
        return name, {key: read_held(text, values[key]) for key, text in written.items()}

    def rule(self, tool: Tool) -> Rule:
        return sequence(literal(f"{OPEN}\n<function={tool.name}>\n"), compiled(tool.parameters, _rest_of_call))


def _rest_of_call(arguments: JsonValue) -> Rule:
    shape, parts = _only_object(arguments), []
    for key, value in shape.properties:
        if not re.fullmatch(_NAME, key):
            raise Unsupported(f"this model cannot write the name of the parameter {key!r:.60}; rename it")
        part = sequence(literal(f"<parameter={key}>\n"), bare_rule(value, end="\n</parameter>"), literal("\n"))
        parts.append(part if key in shape.required else optional(part))
    return sequence(*parts, literal(f"</function>\n{CLOSE}"))


def _only_object(arguments: JsonValue) -> Object:
    if len(objects := arguments.objects()) != 1:
        raise Unsupported("this model's calls can be held only to one object's properties; rewrite the parameters so")
    return objects[0]


def _schemas_of(key: str, root: Keywords) -> list[Keywords]:
    schemas = []
    for shape in alternatives(root, root):
        properties = shape.get("properties")
        listed = isinstance(properties, dict) and key in properties
        schemas.append(shape["properties"][key] if listed else shape.get("additionalProperties", True))
    return alternatives({"anyOf": schemas}, root)


FORMATS = (Qwen(), Qwen35(), Llama3())

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "Probes.", "parameters": _PARAMETERS}}
_CALL = {"id": "abcdef123", "type": "function", "function": {"name": "probe", "arguments": {"key": "value"}}}
_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_OPTIONAL_MARKS = re.compile("|".join(map(re.escape, (*reasoning.TAGS, PYTHON_TAG))))
_WAY_OUT = "use a Qwen or Llama 3 model, or ask for JSON with schema="


def detect_format(template: ChatTemplate) -> CallFormat:
    def render(messages: Sequence[dict[str, Any]], **variables: Any) -> str:
        try:
            return _OPTIONAL_MARKS.sub("", squeezed(template.render(messages, tools=[_TOOL], **variables)))
        except BadArgument:  # it is the tool or the call that it refuses
            return ""

    prompt = render([_QUESTION])
    if "probe" not in prompt:
        raise Unsupported(f"this model's chat template has no place for tools; {_WAY_OUT}")
    _, _, opening_of_turn = prompt.rpartition(_QUESTION["content"])
    conversation = render([_QUESTION, _ANSWER], add_generation_prompt=False)
    for format in FORMATS:
        if opening_of_turn + format.example in conversation:
            return format
    raise Unsupported(f"this model's chat template writes tool calls in a format that pyweb cannot read; {_WAY_OUT}")
