"""Checks the `tools` and `tool_choice` of a request."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyweb.calling.alternatives import alternatives
from pyweb.calling.functions import describe
from pyweb.errors import BadArgument, Unsupported
from pyweb.text.limits import MOST_TOOLS, check_count, check_nested_size

_NAME = re.compile(r"[\w.:/-]+")  # no format has to escape these
_SHAPE = '{"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    """The JSON Schema of its arguments."""
    definition: dict[str, Any]
    """What the template renders."""

    @property
    def strict(self) -> bool:
        return bool(self.definition["function"].get("strict"))


@dataclass(frozen=True)
class ToolSet:
    """The tools that the model is shown."""

    tools: dict[str, Tool]
    required: list[Tool]
    """Unless this is empty, the reply is one call, to one of these."""


def as_tool_set(tools: object, choice: object) -> ToolSet | None:
    """None when there is nothing to call."""
    named = _by_name(() if tools is None else tools)
    match choice:
        case None | "auto":
            return ToolSet(named, []) if named else None
        case "none":
            return None
        case "required" if named:
            return ToolSet(named, list(named.values()))
        case "required":
            raise BadArgument('tool_choice is "required", but there are no tools; give some, or leave it out')
        case str(name) | {"type": "function", "function": {"name": str(name)}}:
            if name not in named:
                known = f"the tools are {', '.join(named):.200}" if named else "there are no tools"
                raise BadArgument(f"tool_choice names {name!r:.60}, but {known}; name one, or leave it out")
            return ToolSet(named, [named[name]])
    raise BadArgument(f'tool_choice must be "auto", "none", "required", a name or {_SHAPE}, not {choice!r:.60}')


def _by_name(tools: object) -> dict[str, Tool]:
    if not isinstance(tools, Sequence) or isinstance(tools, str | bytes):
        raise BadArgument(f"tools must be a list of definitions or functions, not {type(tools).__name__}")
    check_count(len(tools), MOST_TOOLS, "tools")
    check_nested_size(list(tools), "tools")
    named: dict[str, Tool] = {}
    for index, given in enumerate(tools):
        definition = {"type": "function", "function": describe(given)} if callable(given) else given
        tool = _tool(_copy(definition, f"tools[{index}]"), f"tools[{index}]")
        if named.setdefault(tool.name, tool) is not tool:
            raise BadArgument(f"two tools are named {tool.name:.60}; rename one")
    return named


def _copy(definition: object, where: str) -> Any:
    """A stream reads its tools later, by when the caller may have changed them."""

    def as_dict(value: object) -> dict[Any, Any]:
        if not isinstance(value, Mapping):
            raise TypeError(f"it has a {type(value).__name__}")
        return dict(value)

    try:
        return json.loads(json.dumps(definition, default=as_dict, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadArgument(f"{where} may hold only what JSON can ({error})") from None


def _tool(definition: Any, where: str) -> Tool:
    match definition:
        case {"type": "function", "function": {"name": str(name)} as function}:
            if not _NAME.fullmatch(name):
                raise BadArgument(f"{where} is named {name!r:.60}; use only letters, digits and _ . : / -")
            return Tool(name, _parameters(function.get("parameters"), where), definition)
        case {"type": str(kind)} if kind != "function":
            raise Unsupported(f"{where} has the type {kind!r:.40}, but pyweb's tools are functions; use {_SHAPE}")
    raise BadArgument(f"{where} must be a function, or look like {_SHAPE}")


def _parameters(schema: object, where: str) -> dict[str, Any]:
    if schema is None or schema == {}:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    if isinstance(schema, dict) and not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        schema = {"type": "object", **schema}
    if not isinstance(schema, dict) or any(each.get("type") != "object" for each in alternatives(schema, schema)):
        raise BadArgument(f'the parameters of {where} must be a JSON Schema whose type is "object"')
    return schema
