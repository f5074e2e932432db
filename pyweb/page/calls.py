"""Runs a developer's script in the browser's worker, and answers the calls of static/pyweb.js."""

import ast
import asyncio
import dataclasses
import enum
import functools
import inspect
import json
import os
import sys
import traceback
import types
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterator, Mapping
from contextlib import aclosing
from pathlib import Path
from typing import Any

import pyweb
from pyweb.page.expose import exposed_in
from pyweb.page.signature import Signature


class Calls:
    """Serves a page's calls. Messages are JSON objects; a request has an `id`, and ends in one `result` or `error`."""

    def __init__(self, script: str, post: Callable[[str], object]) -> None:
        self._script = Path(script)
        self._post = post
        self._functions: dict[str, Callable[..., Any]] = {}
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def obey(self, message: str) -> None:
        match json.loads(message):
            case {"type": "start", "id": id}:
                self._begin(id, self._start)
            case {"type": "call", "id": id, "name": name, "values": values}:
                self._begin(id, functools.partial(self._call, id, name, values))
            case {"type": "cancel", "id": id}:
                if task := self._tasks.get(id):
                    task.cancel()
            case _:
                raise ValueError(f"unknown request {message}")

    def _begin(self, id: int, work: Callable[[], Coroutine[Any, Any, dict[str, object]]]) -> None:
        async def answer() -> None:
            try:
                self._send("result", id=id, **await work())
            except asyncio.CancelledError:
                self._send("error", id=id, name="AbortError", text="the call was cancelled")
            except (Exception, SystemExit) as error:
                traceback.print_exc()
                self._send("error", id=id, name=type(error).__name__, text=self._explain(error))

        self._tasks[id] = asyncio.ensure_future(answer())
        self._tasks[id].add_done_callback(lambda _: self._tasks.pop(id))

    async def _start(self) -> dict[str, object]:
        self._report_loading()
        module = await _import(self._script)
        self._functions = exposed_in(vars(module))
        if not self._functions:
            raise pyweb.BadArgument(f"{self._script.name} exposes nothing; put @pyweb.expose on a top-level function")
        functions = [
            {
                "name": name,
                "doc": inspect.getdoc(function) or "",
                "parameters": [each.describe() for each in Signature(name, function).parameters.values()],
            }
            for name, function in self._functions.items()
        ]
        return {"value": {"name": self._script.stem, "doc": inspect.getdoc(module) or "", "functions": functions}}

    def _report_loading(self) -> None:
        """Wraps `pyweb.load`, so that the page shows every load's progress with no help from the script."""
        load = pyweb.load

        @functools.wraps(load)
        async def reporting(source: Any, *, progress: Any = None, **options: Any) -> pyweb.Model:
            def report(stage: str, done: int, total: int, /) -> None:
                self._send("progress", model=str(source), stage=stage, done=done, total=total)
                if progress is not None:
                    progress(stage, done, total)

            try:
                return await load(source, progress=report, **options)
            finally:
                self._send("progress", model=str(source), stage="done", done=1, total=1)

        pyweb.load = reporting

    async def _call(self, id: int, name: str, values: Mapping[str, object]) -> dict[str, object]:
        if name not in self._functions:
            raise pyweb.BadArgument(f"{self._script.name} exposes no {name!r:.60}; call {', '.join(self._functions)}")
        function = self._functions[name]
        positional, keywords = Signature(name, function).bind(values)
        result = function(*positional, **keywords)
        if inspect.isawaitable(result):
            result = await result
        if not isinstance(result, AsyncIterable | Iterator):
            return {"value": result}
        async with aclosing(_pieces(result)) as pieces:
            async for piece in pieces:
                self._send("piece", id=id, value=piece)
                await asyncio.sleep(0)  # lets a `cancel` in, even if the function never awaits
        return {"streamed": True}

    def _send(self, event: str, **fields: object) -> None:
        try:
            message = json.dumps({"type": event, **fields}, default=_as_json, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise pyweb.BadArgument(f"a page can be sent only what JSON holds ({error}); convert it first") from None
        self._post(message)

    def _explain(self, error: BaseException) -> str:
        """The error on one line, with the innermost line of the traceback that is in the developer's own files."""
        text = str(error) if isinstance(error, pyweb.Error) else f"{type(error).__name__}: {error}"
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if (file := Path(frame.filename)).is_relative_to(self._script.parent):
                return f"{text} ({file.relative_to(self._script.parent)}, line {frame.lineno})"
        return text


async def _import(script: Path) -> types.ModuleType:
    """Imports the script from its own folder, and allows `await` at its top level."""
    os.chdir(script.parent)
    sys.path.insert(0, str(script.parent))
    module = types.ModuleType(script.stem)
    module.__file__ = str(script)
    sys.modules.setdefault(script.stem, module)
    code = compile(script.read_bytes(), str(script), "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if (waiting := eval(code, vars(module))) is not None:
        await waiting
    return module


async def _pieces(source: AsyncIterable[object] | Iterator[object]) -> AsyncGenerator[object, None]:
    """Iterates over `source`, and closes it when closed, so that a cancelled function's `finally` runs at once."""
    try:
        if isinstance(source, AsyncIterable):
            async for piece in source:
                yield piece
        else:
            for piece in source:
                yield piece
    finally:
        if inspect.isasyncgen(source):
            await source.aclose()
        elif inspect.isgenerator(source):
            source.close()
        elif isinstance(source, pyweb.Stream):
            source.cancel()


def _as_json(value: Any) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, enum.Enum):
        return value.value
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return value.tolist()
    raise TypeError(f"it was given a {type(value).__name__}")
