"""Runs a chat template, which came with a model and so cannot be trusted.

Jinja's own sandbox keeps Python out of reach, but lets a template run or grow for ever. Pyodide has no thread or
signal to interrupt one with, so the template is made to check its own limits at every loop iteration and every call.
An operation that pads, repeats or formats is estimated before it runs, and any other is measured afterwards.
A list's length includes everything in it, so no list is ever too large to print or compare.
"""

import functools
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence, Set, Sized, ValuesView
from types import BuiltinMethodType, GeneratorType
from typing import Any

from jinja2 import Template, Undefined, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, is_internal_attribute
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

_MAX_LENGTH = 1 << 24  # of any string, or of a list with its contents: millions of tokens
_MAX_INTEGER_BITS = 1 << 12
_CHECK = "check limits"  # the name of our filter; the space keeps a template from naming it
_JINJA_KEYWORDS = ("_loop_vars", "_block_vars")  # Jinja adds these to a template's calls

# The methods, filters and operators whose result can be far larger than their arguments.
_PADS = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch"}
_FORMATS = {"format", "format_map", "%"}
_GROWING = _PADS | _FORMATS | {"expandtabs", "indent", "join", "replace", "round", "translate", "wordwrap"}

# Captures the format spec of a `%` or `str.format` field, which gives a width or takes one from an argument.
_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #.*\d]*)|\{[^{}:]*(:[^{}]*\{?)?")


class Sandbox(ImmutableSandboxedEnvironment):
    """A Jinja environment in which a template from `load` raises `SecurityError` if `run` finds it over a limit."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        super().__init__(optimized=False, **options)  # the optimizer would evaluate expressions unchecked
        self._deadline = 0.0
        self._lengths = _Lengths()
        # `pass_context` keeps Jinja from folding the check into a constant at compile time.
        self.filters[_CHECK] = pass_context(lambda context, value: self._checked(value))
        for name in _GROWING & self.filters.keys():
            self.filters[name] = _with_growth_check(name, self.filters[name])
        self.globals.update(dict=_DictMaker(), namespace=_namespace)
        del self.globals["lipsum"]  # it makes filler text in a loop that we cannot check

    def load(self, source: str) -> Template:
        return self.from_string(_AddChecks().visit(self.parse(source)).set_environment(self))

    def run(self, template: Template, variables: Mapping[str, Any], *, seconds: float) -> str:
        self._deadline = time.monotonic() + seconds
        try:
            return template.render(variables)
        finally:
            self._lengths = _Lengths()

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        if is_internal_attribute(obj, attribute):  # Jinja would render it as empty and carry on
            raise SecurityError(f"it reaches for Python's {attribute}")
        return super().unsafe_undefined(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = [value for name, value in kwargs.items() if name not in _JINJA_KEYWORDS]
        self._checked([*args, *given])  # together, since a macro can see them as one list, `varargs`
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`
        if isinstance(method, BuiltinMethodType) and method.__name__ in _GROWING:
            args = _materialized(args)
            _check_length(_growth(method.__name__, method.__self__, [*args, *given]))
        return self._checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_length(_growth(operator, left, [right]))
        if operator == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
            _check_bits(left.bit_length() * right)
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sequence) and isinstance(times, int):
                    _check_length(self._lengths.of(items) * times)
        return self._checked(super().call_binop(context, operator, left, right))

    def concat(self, pieces: Any) -> str:
        """Joins the output of the template, and of each of its macros and blocks."""
        return bounded_join(pieces)

    def _checked(self, value: Any) -> Any:
        if time.monotonic() > self._deadline:
            raise SecurityError("it runs for too long")
        if isinstance(value, str | bytes | list | tuple | dict):
            _check_length(self._lengths.of(value))
        elif isinstance(value, int):
            _check_bits(value.bit_length())
        elif isinstance(value, GeneratorType):  # some filters do their work lazily
            return (self._checked(item) for item in value)
        return value


def bounded_join(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        length += len(piece)
        _check_length(length)
        kept.append(piece)
    return "".join(kept)


class _AddChecks(NodeTransformer):
    """Adds limit checks to the syntax that Jinja's sandbox has no hook for: loops, filters, literals and `~`."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_check_node(nodes.Const(None)), lineno=node.lineno))
                if isinstance(node.test, nodes.Expr):
                    node.test = _check_node(node.test)
            case nodes.Filter() | nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _check_node(node)
            case nodes.Concat():
                operands = _check_node(nodes.List(node.nodes, lineno=node.lineno))
                return nodes.Filter(operands, "join", [], [], None, None, lineno=node.lineno)
            case nodes.NSRef():
                _check_name(node.attr)
        return node


class _DictMaker:
    """Stands in for `dict`, since a template that holds a real class can reach other classes through it."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # hides the contents, which can grow after they have been measured


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    attributes = dict(*args, **kwargs)
    for name in attributes:
        _check_name(str(name))
    return _Namespace(attributes)


def _with_growth_check(name: str, filter: Callable[..., Any]) -> Callable[..., Any]:
    subject_at = int(hasattr(filter, "jinja_pass_arg"))  # some filters take Jinja's context before their subject

    @functools.wraps(filter)
    def checked(*args: Any, **kwargs: Any) -> Any:
        args = _materialized(args)
        subject, *arguments = args[subject_at:]
        _check_length(_growth(name, subject, [*arguments, *kwargs.values()]))
        return filter(*args, **kwargs)

    return checked


def _materialized(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """The arguments with each generator read into a list, so that it can be measured."""
    return tuple(list(each) if isinstance(each, GeneratorType) else each for each in arguments)


def _check_node(value: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, _CHECK, [], [], None, None, lineno=value.lineno)


def _check_name(name: str) -> None:
    if name.startswith("_"):  # it could pose as one of Python's special methods
        raise SecurityError(f"it sets the private attribute {name}")


def _check_length(length: int) -> None:
    if length > _MAX_LENGTH:
        raise SecurityError(f"it makes a text or list longer than {_MAX_LENGTH:,}")


def _check_bits(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise SecurityError(f"it makes a number of more than {_MAX_INTEGER_BITS:,} bits")


class _Lengths:
    """Estimates the printed length of values. Parts are memoized, since a list can hold another many times over."""

    def __init__(self) -> None:
        # By id, since a template cannot change a value. Holding the value keeps its id from being used again.
        self._of_parts: dict[int, tuple[int, object]] = {}

    def of(self, value: object) -> int:
        if isinstance(value, str | bytes):
            return len(value)
        if not isinstance(value, list | tuple | Mapping | Set | ValuesView):
            return len(repr(value))
        parts = [*value, *value.values()] if isinstance(value, Mapping) else value
        return len(parts) + sum(map(self._of_part, parts))

    def _of_part(self, part: object) -> int:
        if isinstance(part, str):
            return len(part)
        if id(part) not in self._of_parts:
            self._of_parts[id(part)] = self.of(part), part
        return self._of_parts[id(part)][0]


def _growth(name: str, subject: object, arguments: Sequence[object]) -> int:
    """Estimates the most that `subject.name(*arguments)`, or the filter of that name, can add to its subject."""
    if name in _FORMATS:
        return _fields_length(subject, _flattened(arguments))
    if name in _PADS:
        return _largest(arguments, int)
    if name == "round":
        return _largest(arguments, int) ** 2  # the cost of computing ten to that power
    if name == "join":  # the method and the filter take the separator and the items in opposite orders
        both = [each for each in (subject, *arguments[:1]) if isinstance(each, Sized)]
        return math.prod(map(len, both)) + sum(len(each) for each in _flattened(both) if isinstance(each, str))
    if not isinstance(subject, str) or not arguments:
        return 0
    if name == "replace":
        return subject.count(str(arguments[0])) * _largest(arguments[1:], str)
    if name in ("expandtabs", "indent"):
        times = subject.count("\t") if name == "expandtabs" else len(subject.splitlines()) + 1
        return times * max(_largest(arguments, int), _largest(arguments, str))
    return len(subject) * _largest(_flattened(arguments), str)


def _fields_length(pattern: object, values: Sequence[object]) -> int:
    if not isinstance(pattern, str):
        return 0
    fields = ["".join(field) for field in _FIELD.findall(pattern)]
    written = sum(int(width[:20]) for field in fields for width in re.findall(r"[1-9]\d*", field))
    given = sum("*" in field or "{" in field for field in fields) * _largest(values, int)
    return written + given + len(fields) * _largest(values, str)


def _flattened(arguments: Iterable[object]) -> list[object]:
    groups = (
        each.values() if isinstance(each, Mapping) else each if isinstance(each, list | tuple) else [each]
        for each in arguments
    )
    return [value for group in groups for value in group]


def _largest(values: Iterable[object], kind: type[int] | type[str]) -> int:
    sizes = (abs(each) if isinstance(each, int) else len(str(each)) for each in values if isinstance(each, kind))
    return max(sizes, default=0)
