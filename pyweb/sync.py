"""pyweb's API with blocking calls, for code that does not use asyncio. It does not run in a browser.

Every call runs on one event loop in a private thread, so any thread may make it. `progress` is called on that thread.
"""

import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Self, TypeVar, Unpack

from pyweb import host, loader
from pyweb.engine.request import Prompt
from pyweb.engine.settings import Settings
from pyweb.errors import Unsupported
from pyweb.model import Model as AsyncModel
from pyweb.results import Event, Info, Progress, Reply
from pyweb.stream import Stream as AsyncStream
from pyweb.weights.formats import Floats

if TYPE_CHECKING:
    from pyweb.host.native.loop import LoopThread

__all__ = ["Model", "Stream", "load"]

T = TypeVar("T")

_starting = threading.Lock()


def _documented_by(counterpart: type) -> Callable[[type[T]], type[T]]:
    """Gives each public method and property of a class the docstring that it has in the asynchronous `counterpart`."""

    def decorate(blocking: type[T]) -> type[T]:
        for name, member in vars(blocking).items():
            if not name.startswith("_"):
                member.__doc__ = getattr(counterpart, name).__doc__
        return blocking

    return decorate


def load(
    source: loader.Source,
    *,
    quant: str = "auto",
    device: str = "auto",
    context: int | None = None,
    attention: str = "dense",
    kv_cache_tokens: int | None = None,
    progress: Progress | None = None,
) -> "Model":
    def start() -> Awaitable[AsyncModel]:
        return loader.load(
            source,
            quant=quant,
            device=device,
            context=context,
            attention=attention,
            kv_cache_tokens=kv_cache_tokens,
            progress=progress,
        )

    return Model(_wait(start))


load.__doc__ = loader.load.__doc__


@_documented_by(AsyncModel)
class Model:
    """A loaded model whose methods block. `pyweb.sync.load` makes one, and `close` or a `with` block frees it.

    It has the members of `pyweb.Model`, `tokenizer` among them. Threads may share it: requests run one at a time.
    """

    def __init__(self, inner: AsyncModel) -> None:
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
        async def start() -> Stream:  # This runs on the loop because the model's grammar cache is not thread-safe.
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


@_documented_by(AsyncStream)
class Stream:
    """An answer as it is generated, from `Model.stream`. A `for` loop gives pieces of text, which join to `reply.text`.

    The work begins at the first read, and leaving a `with` block cancels it. A stream that nobody reads soon pauses,
    so it blocks no other request.
    """

    def __init__(self, inner: AsyncStream) -> None:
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
        if (piece := _wait(lambda: anext(self._inner, None))) is None:
            raise StopIteration
        return piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()


def _wait(start: Callable[[], Awaitable[T]]) -> T:
    """Calls `start` on the private loop, and blocks until its result is there."""
    if host.IN_BROWSER:
        raise Unsupported("a browser cannot block, so pyweb.sync does not run there; use `await pyweb.load(...)`")

    async def call() -> T:
        return await start()

    with _starting:
        loop = _loop()
    return loop.run(call())


@cache
def _loop() -> "LoopThread":
    from pyweb.host.native.loop import LoopThread  # A browser imports this module, but nothing native.

    return LoopThread("pyweb")


def _forget_loop() -> None:
    """A forked child inherits the loop but not the thread that runs it, so it must start its own."""
    global _starting
    _starting = threading.Lock()
    _loop.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_loop)
