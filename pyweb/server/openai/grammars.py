"""Prepares a client's schemas, regex and tools so that they hold up no other client."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from pyweb.engine.settings import Settings, tool_set
from pyweb.errors import Unsupported, about
from pyweb.model import Model
from pyweb.text.grammar.keywords import read_subschemas
from pyweb.text.grammar.validation import check_patterns, surely_matches
from pyweb.text.reasoning import ReasoningParser


@asynccontextmanager
async def compiled(model: Model, settings: Any) -> AsyncIterator[None]:
    """Compiles a request's grammar on another thread, as that may take seconds, and keeps it during the block."""
    constrained = any(settings.get(name) for name in ("schema", "regex", "tools"))
    _kept = await asyncio.to_thread(_compile, model, settings) if constrained else None
    yield


def _compile(model: Model, settings: Settings) -> object:
    structure, rule = model._requests.compile(settings, ReasoningParser("", marks=None))
    if rule is not None and settings.get("enforce") == "supported":
        with about("schema"):
            _refuse_backtracking(settings.get("schema") or {})
        with about("tools"):
            for tool in (tools.required or tools.tools.values()) if (tools := tool_set(settings)) else ():
                _refuse_backtracking(tool.parameters)
    return structure, rule


def _refuse_backtracking(schema: Any) -> None:
    """The library validates with `re` a pattern that has no automaton, and `re` can hold every thread for hours."""
    subschemas = read_subschemas(schema)
    try:
        check_patterns(subschemas, surely_matches)
    except Unsupported as error:
        raise Unsupported(f"{str(error).rsplit('; ', 1)[0]}; rewrite or remove it") from None
