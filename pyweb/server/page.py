"""The Python behind the chat page. It runs in the browser's worker, and uses only pyweb's public API."""

import json
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from typing import Any
from urllib.parse import parse_qsl

import pyweb

SETTINGS: dict[str, type[int] | type[float]] = {
    "max_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "seed": int,
}


def parse_settings(query: str) -> dict[str, Any]:
    """The sampler settings in an address's query. Other names are left alone, since links collect them."""
    settings = {}
    for name, text in parse_qsl(query.removeprefix("?")):
        if kind := SETTINGS.get(name):
            try:
                settings[name] = kind(text)
            except ValueError:
                wanted = "a whole number" if kind is int else "a number"
                raise pyweb.BadArgument(f"The address sets {name} to {text!r}; make it {wanted}.") from None
    return settings


class Chat:
    """Obeys the commands of static/chat.js, and tells it what happens. Both ways, a message is a JSON object."""

    def __init__(self, post: Callable[[str], object]) -> None:
        self._post = post
        self._model: pyweb.Model
        self._settings: dict[str, Any] = {}
        self._stream: pyweb.Stream | None = None

    async def obey(self, message: str) -> None:
        """Calls overlap: a `stop` arrives while its `answer` is still running."""
        with self._reporting_errors():
            match json.loads(message):
                case {"type": "load", "url": url, "context": context, "query": query}:
                    await self._load(url, context, query)
                case {"type": "answer", "messages": messages}:
                    await self._answer(messages)
                case {"type": "stop"}:
                    if self._stream is not None:
                        self._stream.cancel()
                case _:
                    raise ValueError(f"unknown command {message}")

    async def _load(self, url: str, context: int | None, query: str) -> None:
        def progress(stage: str, done: int, total: int) -> None:
            self._tell("progress", stage=stage, done=done, total=total)

        self._settings = parse_settings(query)
        self._model = await pyweb.load(url, context=context, progress=progress)
        self._tell("ready", info=asdict(self._model.info))

    async def _answer(self, messages: list[dict[str, Any]]) -> None:
        self._stream = stream = self._model.stream(messages, **self._settings)
        async for piece in stream:
            self._tell("piece", text=piece)
        assert stream.reply is not None
        self._tell("reply", reply=asdict(stream.reply), message=stream.reply.message)

    def _tell(self, event: str, **fields: object) -> None:
        self._post(json.dumps({"type": event, **fields}))

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except pyweb.Error as error:
            self._tell("error", name=type(error).__name__, text=str(error))
        except Exception as error:
            traceback.print_exc()
            self._tell("error", name=type(error).__name__, text=f"{error!r}; the browser's console has the details.")
