"""The same API, blocking. Every call runs on one event loop in a private thread, so any thread may make it."""

import asyncio
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Self, TypeVar, Unpack

from pyweb import host, model, stream
from pyweb import loader as loading
from pyweb.engine.request import Prompt
from pyweb.engine.settings import Settings
from pyweb.errors import Unsupported
from pyweb.loader import Source
from pyweb.results import Event, Info, Progress, Reply
from pyweb.weights.formats import Floats

__all__ = ["Model", "Stream", "load"]

T = TypeVar("T")

_loop: asyncio.AbstractEventLoop | None = None
_starting = threading.Lock()


def _forget_loop() -> None:
    """A forked child has the loop, but not the thread that runs it."""
    global _loop, _starting
    _loop, _starting = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_loop)


def _event_loop() -> asyncio.AbstractEventLoop:
    global _loop
    if host.IN_BROWSER:
        raise Unsupported("a browser cannot block, so pyweb.sync does not run there; use `await pyweb.load(...)`")
    with _starting:
        if _loop is None:
            _loop = asyncio.new_event_loop()
            threading.Thread(target=_loop.run_forever, name="pyweb", daemon=True).start()
        return _loop


def _wait(start: Callable[[], Awaitable[T]]) -> T:
    async def call() -> T:
        return await start()

    loop = _event_loop()
    future = asyncio.run_coroutine_threadsafe(call(), loop)
    try:
        return future.result()
    finally:
        future.cancel()  # after Ctrl-C, the work must not go on unseen


def load(
    source: Source,
    *,
    quant: str = "auto",
    device: str = "auto",
    context: int | None = None,
    attention: str = "dense",
    progress: Progress | None = None,
) -> "Model":
    """As `pyweb.load`. `progress` is called on the private thread."""
    return Model(
        _wait(
            lambda: loading.load(
                source, quant=quant, device=device, context=context, attention=attention, progress=progress
            )
        )
    )


class Model:
    def __init__(self, inner: model.Model) -> None:
        self._inner = inner
        self.tokenizer = inner.tokenizer

    @property
    def info(self) -> Info:
        return self._inner.info

    @property
    def closed(self) -> bool:
        return self._inner.closed

    def generate(self, prompt: Prompt, **settings: Unpack[Settings]) -> Reply:
        return _wait(lambda: self._inner.generate(prompt, **settings))

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> "Stream":
        async def start() -> Stream:  # on the loop, since requests share the model's grammars
            return Stream(self._inner.stream(prompt, **settings))

        return _wait(start)

    def count_tokens(self, prompt: Prompt, **settings: Unpack[Settings]) -> int:
        return self._inner.count_tokens(prompt, **settings)

    def logits(self, token_ids: Iterable[int], last: int | None = None) -> Floats:
        return _wait(lambda: self._inner.logits(token_ids, last))

    def embed(
        self, texts: Iterable[str], *, kind: str = "document", prefix: str | None = None, truncate: bool = False
    ) -> Floats:
        return _wait(lambda: self._inner.embed(texts, kind=kind, prefix=prefix, truncate=truncate))

    def close(self) -> None:
        _wait(self._inner.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Stream:
    def __init__(self, inner: stream.Stream) -> None:
        self._inner = inner

    @property
    def reply(self) -> Reply | None:
        return self._inner.reply

    @property
    def completion_tokens(self) -> int:
        return self._inner.completion_tokens

    def cancel(self) -> None:
        _wait(self._inner.__aexit__)

    def events(self) -> Iterator[Event]:
        events = self._inner.events()
        return iter(lambda: _wait(lambda: anext(events, None)), None)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        piece = _wait(lambda: anext(self._inner, None))
        if piece is None:
            raise StopIteration
        return piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()
