"""Checks the `tools` and `tool_choice` of a request.

Looks through a schema's references and unions. It takes any, since only one that is enforced is checked.

Describes a typed Python function as a tool, from its signature and its Google-style docstring.
"""

import functools
import inspect
import json
import re
import textwrap
import types
import typing
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar.keywords import Keywords
from pyweb.text.limits import MOST_TOOLS, check_count, check_nested_size
from pyweb.text.tools.hints import hint_schema


def alternatives(schema: Any, root: Keywords) -> list[Keywords]:
    """The plain schemas, one of which a value must fit."""
    found, waiting, followed = [], [schema], set()
    for each in waiting:  # it grows meanwhile
        match each:
            case False:
                pass
            case {"$ref": str(reference)} if "type" not in each:
                if reference not in followed:
                    followed.add(reference)
                    waiting.append(_target(reference, root))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)} if "type" not in each:
                waiting += options
            case _:
                found.append(each if isinstance(each, dict) else {})
    return found


def _target(reference: str, root: Any) -> Any:
    try:
        for step in unquote(reference).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return True
    return root


_HEADING = re.compile(r"^(Args|Arguments|Returns|Yields|Raises|Examples?):[ \t]*$", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+) *(?:\(.*?\))?:(.*(?:\n(?!\w+ *(?:\(.*?\))?:).*)*)", re.MULTILINE)
_CHOICES = re.compile(r"\s*\(choices:\s*(.*)\)$", re.IGNORECASE)


def describe(function: Callable[..., Any]) -> dict[str, Any]:
    """What an OpenAI-style definition has under `function`."""
    name = getattr(function, "__name__", "")
    if not inspect.isroutine(inspect.unwrap(function)) or isinstance(function, functools.partial) or "<" in name:
        raise BadArgument(f"a tool needs a name and a signature, which {function!r:.60} lacks; write it with `def`")
    try:
        declared = inspect.signature(function).parameters.values()
    except ValueError:
        raise BadArgument(f"{name} has no signature; wrap it in a function that has type hints") from None
    summary, notes = _read_docstring(inspect.getdoc(function) or "")
    scope = getattr(inspect.unwrap(function), "__globals__", {})
    properties = {each.name: _property(each, scope, notes.get(each.name, ""), name) for each in declared}
    required = [each.name for each in declared if each.default is each.empty]
    parameters = {"type": "object", "properties": properties} | ({"required": required} if required else {})
    return {"name": name, "description": summary, "parameters": parameters}


def _read_docstring(docstring: str) -> tuple[str, dict[str, str]]:
    """The text before any heading, and what `Args:` says of each parameter."""
    summary, *rest = _HEADING.split(docstring)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    entries = _ENTRY.findall(textwrap.dedent(_indented(sections.get("Args") or sections.get("Arguments") or "")))
    return summary.strip(), {name: " ".join(text.split()) for name, text in entries}


def _indented(section: str) -> str:
    """A section whose lines are indented ends at the first that is not."""
    return re.split(r"\n(?=\S)", section)[0].strip("\n") or section


def _property(declared: inspect.Parameter, scope: dict[str, Any], note: str, function: str) -> dict[str, Any]:
    where = f"the parameter {declared.name} of {function}"
    if declared.kind not in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY):
        raise BadArgument(f"{where} is {declared.kind.description}, but a model names each argument; make it plain")
    if declared.annotation is declared.empty:
        raise BadArgument(f"{where} has no type hint; add one, such as `{declared.name}: str`")
    # One at a time, since the return annotation may name what only a type checker imports.
    holder = types.SimpleNamespace(__annotations__={declared.name: declared.annotation})
    try:
        hint = typing.get_type_hints(holder, scope, include_extras=True)[declared.name]
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise BadArgument(f"the type hint of {where} cannot be read ({error}); use names its module defines") from None
    schema = hint_schema(hint, where)
    if choices := _CHOICES.search(note):
        schema["enum"], note = _listed(choices[1], where), note[: choices.start()]
    return schema | ({"description": note} if note else {})


def _listed(choices: str, where: str) -> list[Any]:
    try:
        if isinstance(values := json.loads(choices), list):
            return values
    except ValueError:
        pass
    raise BadArgument(f'the choices of {where} must be a JSON list, as in (choices: ["tea", "coffee"])')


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
