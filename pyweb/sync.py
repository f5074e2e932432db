"""pyweb's API with blocking calls, for code that does not use asyncio. It does not run in a browser.

Every call runs on one event loop in a private thread, so any thread may make it. Iterables are read on the caller's
thread, and `progress` is called there too, except by `load`.
"""

import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from pyweb import host, loader
from pyweb.audio.source import Audio
from pyweb.engine.generate_many import count_prompts
from pyweb.engine.request import Prompt
from pyweb.engine.settings import Settings, checked_progress
from pyweb.errors import Unsupported
from pyweb.model import Model as AsyncModel
from pyweb.results import Event, Info, Progress, Reply, Transcript
from pyweb.stream import Stream as AsyncStream
from pyweb.weights.formats import Floats

if TYPE_CHECKING:
    from pyweb.host.native.loop import Caller, LoopThread

__all__ = ["Model", "Stream", "load", "shared"]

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
    source: loader.Source | None = None,
    *,
    adapter: loader.Source | None = None,
    revision: str | None = None,
    quant: str = "auto",
    device: str = "auto",
    context: int | None = None,
    attention: str = "dense",
    kv_cache: str = "f16",
    exact: bool = False,
    kv_cache_tokens: int | None = None,
    progress: Progress | None = None,
) -> "Model":
    def start() -> Awaitable[AsyncModel]:
        return loader.load(
            source,
            adapter=adapter,
            revision=revision,
            quant=quant,
            device=device,
            context=context,
            attention=attention,
            kv_cache=kv_cache,
            exact=exact,
            kv_cache_tokens=kv_cache_tokens,
            progress=progress,
        )

    return Model(_wait(start))


def shared(source: loader.Source | None = None, *, progress: Progress | None = None, **options: Any) -> "Model":
    return _blocking(_wait(lambda: loader.shared(source, progress=progress, **options)))


load.__doc__, shared.__doc__ = loader.load.__doc__, loader.shared.__doc__


@_documented_by(AsyncModel)
class Model:
    """A loaded model whose methods block. `pyweb.sync.load` makes one, and `close` or a `with` block frees it.

    It has the members of `pyweb.Model`, `tokenizer` among them. Threads may share it, and their requests run together.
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

    def generate_many(
        self, prompts: Iterable[Prompt], progress: Progress | None = None, **settings: Unpack[Settings]
    ) -> list[Reply]:
        caller = _caller()
        total, report = count_prompts(prompts), _reported_by(caller, progress)
        remaining = _read_by(caller, iter(prompts))
        return _wait(lambda: self._inner._generate_many(remaining, total, report, settings), caller)

    def stream(self, prompt: Prompt, **settings: Unpack[Settings]) -> "Stream":
        async def start() -> Stream:  # This runs on the loop because the model's grammar cache is not thread-safe.
            return Stream(self._inner.stream(prompt, **settings), self._inner)

        return _wait(start)

    def count_tokens(self, prompt: Prompt, **settings: Unpack[Settings]) -> int:
        return self._inner.count_tokens(prompt, **settings)

    def logits(self, token_ids: Iterable[int], last: int | None = None) -> Floats:
        tokens = self._inner._read_tokens(token_ids)
        return _wait(lambda: self._inner.logits(tokens, last))

    def embed(
        self,
        texts: Iterable[str],
        progress: Progress | None = None,
        *,
        kind: str = "document",
        prefix: str | None = None,
        truncate: bool = False,
    ) -> Floats:
        caller = _caller()
        report, read = _reported_by(caller, progress), _read_texts(texts)
        return _wait(lambda: self._inner.embed(read, report, kind=kind, prefix=prefix, truncate=truncate), caller)

    def rerank(
        self, query: str, documents: Iterable[str], progress: Progress | None = None, *, truncate: bool = True
    ) -> Floats:
        caller = _caller()
        report, read = _reported_by(caller, progress), _read_texts(documents)
        return _wait(lambda: self._inner.rerank(query, read, report, truncate=truncate), caller)

    def transcribe(
        self,
        audio: Audio,
        language: str | None = None,
        translate: bool = False,
        *,
        prompt: str | None = None,
        temperature: float = 0.0,
        progress: Progress | None = None,
    ) -> Transcript:
        caller = _caller()
        report = _reported_by(caller, progress)
        return _wait(
            lambda: self._inner.transcribe(
                audio, language, translate, prompt=prompt, temperature=temperature, progress=report
            ),
            caller,
        )

    def close(self) -> None:
        _wait(self._inner.close)

    def __repr__(self) -> str:
        return f"<sync.{repr(self._inner).removeprefix('<')}"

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

    def __init__(self, inner: AsyncStream, model: AsyncModel) -> None:
        self._inner, self._model = inner, model

    @property
    def reply(self) -> Reply | None:
        return self._inner.reply

    @property
    def completion_tokens(self) -> int:
        return self._inner.completion_tokens

    def cancel(self) -> None:
        if not self._model._inherited:
            _wait(self._inner.__aexit__)

    def events(self) -> Iterator[Event]:
        events = self._inner.events()
        return iter(lambda: self._next(events), None)

    def __repr__(self) -> str:
        return f"<sync.{repr(self._inner).removeprefix('<')}"

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        if (piece := self._next(self._inner)) is None:
            raise StopIteration
        return piece

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.cancel()

    def _next(self, items: AsyncIterator[T]) -> T | None:
        self._model._check_process()
        return _wait(lambda: anext(items, None))


@cache
def _blocking(model: AsyncModel) -> Model:
    """The one blocking form of a shared model."""
    return Model(model)


def _read_texts(texts: Iterable[str]) -> Iterable[str]:
    """Reads an iterable into a list. It stops at anything that is not a text, since it may be endless."""
    if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
        return texts
    read = []
    for text in texts:
        read.append(text)
        if not isinstance(text, str):
            break
    return read


async def _read_by(caller: "Caller", items: Iterator[T]) -> AsyncIterator[T]:
    while taken := await caller.ask(lambda: list(islice(items, 1))):
        yield taken[0]


def _reported_by(caller: "Caller", progress: Progress | None) -> Progress | None:
    if progress is None:
        return None
    report = checked_progress(progress)
    return lambda stage, done, total: caller.post(lambda: report(stage, done, total))


def _caller() -> "Caller":
    from pyweb.host.native.loop import Caller  # A browser imports this module, but nothing native.

    return Caller()


def _wait(start: Callable[[], Awaitable[T]], caller: "Caller | None" = None) -> T:
    """Calls `start` on the private loop, and blocks until its result is there."""
    if host.IN_BROWSER:
        raise Unsupported("a browser cannot block, so pyweb.sync does not run there; use `await pyweb.load(...)`")

    async def call() -> T:
        return await start()

    with _starting:
        loop = _loop()
    return loop.run(call(), caller)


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
