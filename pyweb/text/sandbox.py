"""Runs a template that came with a model, and so cannot be trusted.

Jinja's own sandbox keeps Python out of reach, but lets a template run or grow for ever. Pyodide has no thread or
signal to interrupt one with, so the template is made to check its own limits, at every turn of a loop and every call.
A step that pads, repeats or formats is judged beforehand, and any other once it is done. A list counts for all that it
holds, so none that a template has is too large to print or compare.

How long a step of a template would make a text, worked out before the step is taken.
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

_PADS = {"center", "ljust", "rjust", "zfill", "to_bytes", "batch"}
_OTHERS = {"expandtabs", "indent", "join", "replace", "round", "translate", "wordwrap"}
_FORMATS = {"format", "format_map", "%"}
GROWING = _PADS | _OTHERS | _FORMATS
"""The methods, filters and operators whose arguments can make a result far larger than they are."""

# The options of a field of `%` or of `str.format`, where a width may stand or be taken from an argument.
_FIELD = re.compile(r"%(?:\([^()]*\))?([-+ #.*\d]*)|\{[^{}:]*(:[^{}]*\{?)?")


class Lengths:
    """About how long values are when printed. A short list that holds another many times can be vast."""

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


def growth(name: str, subject: object, arguments: Sequence[object]) -> int:
    """About the most that `subject.name(*arguments)`, or the filter of that name, adds to its subject."""
    if name in _FORMATS:
        return _fields_length(subject, _unpacked(arguments))
    if name in _PADS:
        return _largest(arguments, int)
    if name == "round":
        return _largest(arguments, int) ** 2  # what working out ten to that power costs
    if name == "join":  # the method and the filter take the separator and the items in opposite orders
        both = [each for each in (subject, *arguments[:1]) if isinstance(each, Sized)]
        return math.prod(map(len, both)) + sum(len(each) for each in _unpacked(both) if isinstance(each, str))
    if not isinstance(subject, str) or not arguments:
        return 0
    if name == "replace":
        return subject.count(str(arguments[0])) * _largest(arguments[1:], str)
    if name in ("expandtabs", "indent"):
        times = subject.count("\t") if name == "expandtabs" else len(subject.splitlines()) + 1
        return times * max(_largest(arguments, int), _largest(arguments, str))
    return len(subject) * _largest(_unpacked(arguments), str)


def _fields_length(pattern: object, values: Sequence[object]) -> int:
    if not isinstance(pattern, str):
        return 0
    fields = ["".join(field) for field in _FIELD.findall(pattern)]
    written = sum(int(width[:20]) for field in fields for width in re.findall(r"[1-9]\d*", field))
    given = sum("*" in field or "{" in field for field in fields) * _largest(values, int)
    return written + given + len(fields) * _largest(values, str)


def _unpacked(arguments: Iterable[object]) -> list[object]:
    groups = (
        each.values() if isinstance(each, Mapping) else each if isinstance(each, list | tuple) else [each]
        for each in arguments
    )
    return [value for group in groups for value in group]


def _largest(values: Iterable[object], kind: type[int] | type[str]) -> int:
    sizes = (abs(each) if isinstance(each, int) else len(str(each)) for each in values if isinstance(each, kind))
    return max(sizes, default=0)


MOST_LENGTH = 1 << 24  # of any string, or list with all that it holds: millions of tokens
MOST_INTEGER_BITS = 1 << 12

_CHECK = "check limits"  # a filter that no template can spell


class Sandbox(ImmutableSandboxedEnvironment):
    """A template made by `load` and run by `run` raises `SecurityError` when it oversteps."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})

    def __init__(self, **options: Any) -> None:
        super().__init__(optimized=False, **options)  # the optimizer would evaluate expressions unchecked
        self._deadline = 0.0
        self._lengths = Lengths()
        # Asking for the context keeps Jinja from taking the check for a constant.
        self.filters[_CHECK] = pass_context(lambda context, value: self._checked(value))
        self.filters.update({name: _judged(name, self.filters[name]) for name in GROWING & self.filters.keys()})
        self.globals.update(dict=_DictMaker(), namespace=_namespace)
        del self.globals["lipsum"]  # random filler, from a loop that is not the template's

    def load(self, source: str) -> Template:
        return self.from_string(_AddChecks().visit(self.parse(source)).set_environment(self))

    def run(self, template: Template, variables: Mapping[str, Any], *, seconds: float) -> str:
        self._deadline = time.monotonic() + seconds
        try:
            return template.render(variables)
        finally:
            self._lengths = Lengths()

    def unsafe_undefined(self, obj: Any, attribute: str) -> Undefined:
        if is_internal_attribute(obj, attribute):  # Jinja would render it as nothing, and carry on
            raise SecurityError(f"it reaches for Python's {attribute}")
        return super().unsafe_undefined(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        given = [value for name, value in kwargs.items() if name not in ("_loop_vars", "_block_vars")]  # Jinja's
        self._checked([*args, *given])  # a macro gets them as a list
        method = getattr(function, "__wrapped__", function)  # Jinja wraps `str.format`
        if isinstance(method, BuiltinMethodType) and method.__name__ in GROWING:
            args = _listed(args)
            _check_length(growth(method.__name__, method.__self__, [*args, *given]))
        return self._checked(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_length(growth(operator, left, [right]))
        if operator == "**" and isinstance(left, int) and isinstance(right, int) and abs(left) > 1:
            _check_bits(left.bit_length() * right)
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sequence) and isinstance(times, int):
                    _check_length(self._lengths.of(items) * times)
        return self._checked(super().call_binop(context, operator, left, right))

    def concat(self, pieces: Any) -> str:
        """Joins the output of the template, and of each of its macros and blocks."""
        return joined(pieces)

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


def joined(pieces: Iterable[str]) -> str:
    kept, length = [], 0
    for piece in pieces:
        length += len(piece)
        _check_length(length)
        kept.append(piece)
    return "".join(kept)


class _AddChecks(NodeTransformer):
    """Covers what Jinja has no hook for: loops, filters, literals and `~`."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        super().generic_visit(node)
        match node:
            case nodes.For():
                node.body.insert(0, nodes.ExprStmt(_check_of(nodes.Const(None)), lineno=node.lineno))
                if isinstance(node.test, nodes.Expr):
                    node.test = _check_of(node.test)
            case nodes.Filter() | nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _check_of(node)
            case nodes.Concat():
                operands = _check_of(nodes.List(node.nodes, lineno=node.lineno))
                return nodes.Filter(operands, "join", [], [], None, None, lineno=node.lineno)
            case nodes.NSRef():
                _check_name(node.attr)
        return node


class _DictMaker:
    """Stands in for `dict`, since a class leads to other classes."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, keys: Any, value: Any = None) -> dict[Any, Any]:
        return dict.fromkeys(keys, value)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # what it holds can change after it has been measured


def _judged(name: str, filter: Callable[..., Any]) -> Callable[..., Any]:
    subject_at = int(hasattr(filter, "jinja_pass_arg"))  # some are first given Jinja's own context

    @functools.wraps(filter)
    def judged(*args: Any, **kwargs: Any) -> Any:
        args = _listed(args)
        subject, *arguments = args[subject_at:]
        _check_length(growth(name, subject, [*arguments, *kwargs.values()]))
        return filter(*args, **kwargs)

    return judged


def _listed(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """What is lazy cannot be measured."""
    return tuple(list(each) if isinstance(each, GeneratorType) else each for each in arguments)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    attributes = dict(*args, **kwargs)
    for name in attributes:
        _check_name(str(name))
    return _Namespace(attributes)


def _check_of(value: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(value, _CHECK, [], [], None, None, lineno=value.lineno)


def _check_name(name: str) -> None:
    if name.startswith("_"):  # it could pose as one of Python's special methods
        raise SecurityError(f"it sets the private attribute {name}")


def _check_length(length: int) -> None:
    if length > MOST_LENGTH:
        raise SecurityError(f"it makes a text or list longer than {MOST_LENGTH:,}")


def _check_bits(bits: int) -> None:
    if bits > MOST_INTEGER_BITS:
        raise SecurityError(f"it makes a number of more than {MOST_INTEGER_BITS:,} bits")
