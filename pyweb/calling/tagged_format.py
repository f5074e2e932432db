"""Qwen3.5's calls, which have a tag for the function and one for each parameter."""

import re
from collections.abc import Mapping

from pyweb.calling.alternatives import alternatives
from pyweb.calling.bare_values import bare_rule, read_free, read_held
from pyweb.calling.format import Call, CallFormat
from pyweb.calling.json_formats import CLOSE, OPEN
from pyweb.calling.tools import Tool
from pyweb.errors import Unsupported
from pyweb.grammar import Rule, literal, optional, sequence
from pyweb.grammar.keywords import Keywords
from pyweb.grammar.schema import compiled, read_schema
from pyweb.grammar.shapes import JsonValue, Object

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
