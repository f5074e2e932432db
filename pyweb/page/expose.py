"""`expose`: how a script offers its functions to a page."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pyweb.errors import BadArgument

Function = TypeVar("Function", bound=Callable[..., object])

# An attribute, so that it passes through other decorators that use `functools.wraps`.
_MARK = "_pyweb_exposed"


def expose(function: Function) -> Function:
    """Lets the page of `serve --script` or `export --script` call a function. Python calls it as before."""
    if not inspect.isfunction(inspect.unwrap(function)) or inspect.ismethod(function):
        raise BadArgument(f"expose takes a function, not {function!r:.60}; write @pyweb.expose above a def")
    setattr(function, _MARK, True)
    return function


def exposed_in(namespace: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    return {name: value for name, value in namespace.items() if getattr(value, _MARK, None) is True}
