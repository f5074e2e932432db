"""Runs a developer's script in the browser's worker, and answers the requests of static/app/client.js."""

import ast
import asyncio
import inspect
import os
import sys
import time
import traceback
import types
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import Any

import pyweb
from pyweb import loader
from pyweb.page import wire
from pyweb.page.api import call_progress, marked_in
from pyweb.page.display import plain, views
from pyweb.page.signature import Signature, declared_parameters

Fields = dict[str, object]

_PROGRESS_EVERY_SECONDS = 0.05  # A tight loop would otherwise flood the page with messages.


class _Message(dict[str, Any]):
    """A message of a chat. Its attachments are an attribute and not a key, so that a model takes it as it is."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self.files: list[pyweb.File] = fields.pop("attachments", [])
        super().__init__(fields)


class Calls:
    """Serves a page's requests. Each has an `id`, may give `piece`s, and ends in one `result` or `error`."""

    def __init__(self, script: str, post: Callable[[str, list[bytes]], object]) -> None:
        self._script = Path(script)
        self._post = post
        self._functions: dict[str, Callable[..., Any]] = {}
        self._chat: Callable[..., Any] | None = None
        self._tasks: dict[int, asyncio.Task[Fields]] = {}

    def obey(self, text: str, blobs: Sequence[bytes]) -> None:
        match wire.decode(text, blobs):
            case {"type": "start", "id": id}:
                self._begin(id, self._start())
            case {"type": "call" | "show" as kind, "id": id, "name": name, "values": values}:
                self._begin(id, self._call(id, name, values, plain if kind == "call" else views))
            case {"type": "answer", "id": id, "messages": messages}:
                self._begin(id, self._answer(id, messages))
            case {"type": "cancel", "id": id}:
                if task := self._tasks.get(id):
                    task.cancel()
            case _:
                raise ValueError(f"unknown request {text:.200}")

    def _begin(self, id: int, work: Coroutine[Any, Any, Fields]) -> None:
        async def outcome() -> Fields:
            call_progress.set(self._reporter(id))
            try:
                return {"type": "result", **await work}
            except asyncio.CancelledError:
                raise
            except BaseException as error:  # Even a KeyboardInterrupt must end its call, and not Python.
                traceback.print_exc()
                if isinstance(error, pyweb.DeviceError):  # If the GPU was lost, its models would never work again.
                    loader.shared_models.clear()
                return {"type": "error", "name": type(error).__name__, "text": self._explain(error)}

        def finish(task: asyncio.Task[Fields]) -> None:
            del self._tasks[id]
            work.close()  # A call that is cancelled at once has never started.
            cancelled = {"type": "error", "name": "AbortError", "text": "the call was cancelled"}
            self._send(id=id, **cancelled if task.cancelled() else task.result())

        self._tasks[id] = asyncio.ensure_future(outcome())
        self._tasks[id].add_done_callback(finish)

    def _reporter(self, id: int) -> Callable[[str, float, float], None]:
        last_stage, last_time = None, 0.0

        def report(stage: str, done: float, total: float) -> None:
            nonlocal last_stage, last_time
            if stage != last_stage or 0 < total <= done or time.monotonic() - last_time > _PROGRESS_EVERY_SECONDS:
                last_stage, last_time = stage, time.monotonic()
                self._send(type="status", id=id, stage=str(stage), done=float(done), total=float(total))

        return report

    async def _start(self) -> Fields:
        def report_loading(model: str, stage: str, done: int, total: int) -> None:
            self._send(type="progress", model=model, stage=stage, done=done, total=total)

        loader.listeners.append(report_loading)
        module = await _import(self._script)
        self._functions = marked_in(vars(module), "expose")
        self._chat = next(iter(marked_in(vars(module), "chat").values()), None)
        if not (self._functions or self._chat):
            raise pyweb.BadArgument(
                f"{self._script.name} exposes nothing; put @pyweb.expose or @pyweb.chat on a top-level function"
            )
        functions = [
            {
                "name": name,
                "doc": inspect.getdoc(function) or "",
                "parameters": [each.describe() for each in Signature(name, function).parameters.values()],
            }
            for name, function in self._functions.items()
        ]
        script: Fields = {"name": self._script.stem, "doc": inspect.getdoc(module) or "", "functions": functions}
        return {"value": plain(script | ({"attachments": _takes_files(self._chat)} if self._chat else {}))}

    async def _call(self, id: int, name: str, values: Mapping[str, object], convert: Callable[[Any], object]) -> Fields:
        if name not in self._functions:
            raise pyweb.BadArgument(f"{self._script.name} exposes no {name!r:.60}; call {', '.join(self._functions)}")
        function = self._functions[name]
        positional, keywords = Signature(name, function).bind(values)
        return await self._deliver(id, function(*positional, **keywords), convert)

    async def _answer(self, id: int, messages: list[dict[str, Any]]) -> Fields:
        if self._chat is None:
            raise pyweb.BadArgument(f"{self._script.name} has no chat; put @pyweb.chat on a top-level function")
        history = [_Message(fields) for fields in messages]
        files = [history[-1].files] if _takes_files(self._chat) else []
        return await self._deliver(id, self._chat(history, *files), _chat_piece)

    async def _deliver(self, id: int, result: object, convert: Callable[[Any], object]) -> Fields:
        """Waits for what a function has returned, or sends its pieces as they come."""
        if inspect.isawaitable(result):
            result = await result
        if not isinstance(result, AsyncIterable | Iterator):
            return {"value": convert(result)}
        async with aclosing(_pieces(result)) as pieces:
            async for piece in pieces:
                self._send(type="piece", id=id, value=convert(piece))
                await asyncio.sleep(0)  # lets a `cancel` in, even if the function never awaits
        return {"streamed": True}

    def _send(self, **fields: object) -> None:
        self._post(*wire.encode(fields))

    def _explain(self, error: BaseException) -> str:
        """The error, with the innermost line of the traceback that is in the developer's own files."""
        name = type(error).__name__
        text = str(error) if isinstance(error, pyweb.Error) else f"{name}: {error}" if str(error) else name
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if (file := Path(frame.filename)).is_relative_to(self._script.parent):
                return f"{text} ({file.relative_to(self._script.parent)}, line {frame.lineno})"
        return text


def _takes_files(respond: Callable[..., Any]) -> bool:
    kinds = [each.kind for each in declared_parameters(respond)]
    return len(kinds) > 1 and kinds[1] not in (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD)


def _chat_piece(piece: object) -> Fields:
    match piece:
        case str() | None:
            return {"kind": "text", "text": piece or ""}
        case pyweb.Event(kind="text" | "reasoning" as kind, text=text):
            return {"kind": kind, "text": text}
        case pyweb.Reply(text=text):
            return {"kind": "text", "text": text}
    raise pyweb.BadArgument(f"a chat function gave {piece!r:.60}; return or yield strings, which are shown as Markdown")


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
