"""Validates a request's `tools` and `tool_choice`, and describes typed Python functions as tools."""

import functools
import inspect
import json
import re
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar.keywords import Keywords
from pyweb.text.grammar.schema import Enforce
from pyweb.text.limits import MAX_TOOLS, check_count, check_nested_size, mapping_as_dict
from pyweb.text.tools.hints import as_schema, hint_schema, parameter_hint

# The parts of a Google-style docstring.
_HEADING = re.compile(r"^(Args|Arguments|Returns|Yields|Raises|Examples?):[ \t]*$", re.MULTILINE)
_ENTRY = re.compile(r"^(\w+) *(?:\(.*?\))?:(.*(?:\n(?!\w+ *(?:\(.*?\))?:).*)*)", re.MULTILINE)
_CHOICES = re.compile(r"\s*\(choices:\s*(.*)\)$", re.IGNORECASE)
NAME = re.compile(r"[\w.:/-]+")  # characters that no call format has to escape
_EXAMPLE = '{"type": "function", "function": {"name": ...}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]  # the JSON Schema of its arguments
    definition: dict[str, Any]  # in OpenAI's form, for the chat template
    enforce: Enforce = "all"

    @property
    def strict(self) -> bool:
        return bool(self.definition["function"].get("strict"))


@dataclass(frozen=True)
class ToolSet:
    """The tools that the model is shown. Unless `required` is empty, the reply must be one call to one of those."""

    tools: dict[str, Tool]
    required: list[Tool]
    strict: bool = False
    """Whether every call is held to its schema, even if no tool asks for that."""


def as_tool_set(tools: object, choice: object, enforce: Enforce = "all") -> ToolSet | None:
    """Validates `tools` and `tool_choice`. Returns None if the model may call nothing."""
    named = _by_name(() if tools is None else tools, enforce)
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
    raise BadArgument(f'tool_choice must be "auto", "none", "required", a name or {_EXAMPLE}, not {choice!r:.60}')


def _by_name(tools: object, enforce: Enforce) -> dict[str, Tool]:
    if not isinstance(tools, Sequence) or isinstance(tools, str | bytes):
        raise BadArgument(f"tools must be a list of definitions or functions, not {type(tools).__name__}")
    check_count(len(tools), MAX_TOOLS, "tools")
    check_nested_size(list(tools), "tools")
    named: dict[str, Tool] = {}
    for index, given in enumerate(tools):
        tool = _tool(_copy(_as_definition(given), f"tools[{index}]"), f"tools[{index}]", enforce)
        if named.setdefault(tool.name, tool) is not tool:
            raise BadArgument(f"two tools are named {tool.name:.60}; rename one")
    return named


def _as_definition(given: Any) -> object:
    match given:
        case {"function": {"parameters": type() as parameters} as function}:
            return {**given, "function": {**function, "parameters": as_schema(parameters)}}
    return {"type": "function", "function": describe(given)} if callable(given) else given


def _copy(definition: object, where: str) -> Any:
    """A deep copy, since a stream reads its tools later, when the caller may have changed them."""
    try:
        return json.loads(json.dumps(definition, default=mapping_as_dict, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise BadArgument(f"{where} may hold only what JSON can ({error}); convert it first") from None


def _tool(definition: Any, where: str, enforce: Enforce) -> Tool:
    match definition:
        case {"type": "function", "function": {"name": str(name)} as function}:
            if not NAME.fullmatch(name):
                raise BadArgument(f"{where} is named {name!r:.60}; use only letters, digits and _ . : / -")
            return Tool(name, _parameters(function.get("parameters"), where), definition, enforce)
        case {"type": str(kind)} if kind != "function":
            raise Unsupported(f"{where} has the type {kind!r:.40}, but pyweb's tools are functions; use {_EXAMPLE}")
    raise BadArgument(f"{where} must be a function, or look like {_EXAMPLE}")


def _parameters(schema: object, where: str) -> dict[str, Any]:
    if schema is None or schema == {}:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    if isinstance(schema, dict) and not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf"}:
        schema = {"type": "object", **schema}
    if not isinstance(schema, dict) or any(each.get("type") != "object" for each in alternatives(schema, schema)):
        raise BadArgument(f'the parameters of {where} must be a JSON Schema whose type is "object"')
    return schema


def alternatives(schema: Any, root: Keywords) -> list[Keywords]:
    """The branches of a schema, once its references and unions have been followed.

    This accepts malformed schemas, since a tool's schema is validated only when a grammar enforces it.
    """
    found, queue, followed = [], [schema], set()
    for each in queue:  # breadth first: the list grows during the loop
        match each:
            case False:
                pass
            case {"$ref": str(reference)} if "type" not in each:
                if reference not in followed:
                    followed.add(reference)
                    queue.append(_target(reference, root))
            case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)} if "type" not in each:
                queue += options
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


def describe(function: Callable[..., Any]) -> dict[str, Any]:
    """The `function` object of an OpenAI-style definition, from a signature and a Google-style docstring."""
    name = getattr(function, "__name__", "")
    if not inspect.isroutine(inspect.unwrap(function)) or isinstance(function, functools.partial) or "<" in name:
        raise BadArgument(f"a tool needs a name and a signature, which {function!r:.60} lacks; write it with `def`")
    try:
        declared = inspect.signature(function).parameters.values()
    except ValueError:
        raise BadArgument(f"{name} has no signature; wrap it in a function that has type hints") from None
    summary, notes = _read_docstring(inspect.getdoc(function) or "")
    properties = {each.name: _property(function, each, notes.get(each.name, "")) for each in declared}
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
    """The section up to its first unindented line, or all of it if it is not indented."""
    return re.split(r"\n(?=\S)", section)[0].strip("\n") or section


def _property(function: Callable[..., Any], declared: inspect.Parameter, note: str) -> dict[str, Any]:
    where = f"the parameter {declared.name} of {function.__name__}"
    if declared.kind not in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY):
        raise BadArgument(f"{where} is {declared.kind.description}, but a model names each argument; make it plain")
    if declared.annotation is declared.empty:
        raise BadArgument(f"{where} has no type hint; add one, such as `{declared.name}: str`")
    try:
        hint = parameter_hint(function, declared, include_extras=True)
    except (NameError, AttributeError, SyntaxError, TypeError) as error:
        raise BadArgument(f"the type hint of {where} cannot be read ({error}); use names its module defines") from None
    schema = hint_schema(hint, where, f"#/properties/{declared.name}")
    if choices := _CHOICES.search(note):
        schema["enum"], note = _parse_choices(choices[1], where), note[: choices.start()]
    return schema | ({"description": note} if note else {})


def _parse_choices(choices: str, where: str) -> list[Any]:
    try:
        if isinstance(values := json.loads(choices), list):
            return values
    except ValueError:
        pass
    raise BadArgument(f'the choices of {where} must be a JSON list, as in (choices: ["tea", "coffee"])')
