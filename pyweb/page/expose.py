"""`pyweb.expose`, which marks the functions of a script that its page may call."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from pyweb.errors import BadArgument

Function = TypeVar("Function", bound=Callable[..., object])

# The mark is an attribute, so that it survives other decorators that use `functools.wraps`.
_MARK = "_pyweb_exposed"


def expose(function: Function) -> Function:
    """A decorator that lets the page of `pyweb serve --script` or `pyweb export --script` call a top-level function.

    The default page shows a form made from the function's type hints and docstring. The function may be async, and
    may yield pieces to stream its result. It is returned unchanged, so Python calls it as before.
    """
    if not inspect.isfunction(inspect.unwrap(function)) or inspect.ismethod(function):
        raise BadArgument(f"expose takes a function, not {function!r:.60}; write @pyweb.expose above a def")
    setattr(function, _MARK, True)
    return function


def exposed_in(namespace: Mapping[str, Any]) -> dict[str, Callable[..., Any]]:
    return {name: value for name, value in namespace.items() if getattr(value, _MARK, None) is True}
