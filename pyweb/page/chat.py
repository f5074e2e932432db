"""The chat page's back end, which runs in the browser's worker."""

import asyncio
import base64
import bisect
import json
import os
import traceback
from collections.abc import Callable, Coroutine
from contextlib import closing
from dataclasses import asdict
from typing import Any

import pyweb
from pyweb import host, loader
from pyweb.benchmark import Trial, has_room
from pyweb.engine import device_check
from pyweb.engine.settings import Settings
from pyweb.page.console import run_script, script_traceback
from pyweb.tab.address import CONVERTED
from pyweb.tab.planning import PlannedPack
from pyweb.text.limits import MAX_MESSAGES
from pyweb.vision.parts import MAX_IMAGES
from pyweb.weights.source import is_url

Messages = list[dict[str, Any]]

_ANSWER_SHARE = 1 / 4
"""Old turns are dropped until this share of the context is free for the answer, or `max_tokens` if that is less."""
_LOOKING = "Looking…"
_MAX_PIXELS = 1 << 20
"""Where a model's tokens grow with an image's pixels, a phone's photo would otherwise fill the whole context."""
_FIRST_TRY = 16  # turns that `fit` tries first; most chats have no more, and need no search


def with_images(message: dict[str, Any]) -> dict[str, Any]:
    """A message from the page as a model takes it, with its attachments before its text."""
    fields = dict(message)
    files = [pyweb.File(each["name"], base64.b64decode(each["data"])) for each in fields.pop("attachments", ())]
    parts = [{"type": "image", "image": file, "max_pixels": _MAX_PIXELS} for file in files]
    return fields | {"content": [*parts, {"type": "text", "text": fields["content"]}]} if files else fields


def fit(model: pyweb.Model, system: str, messages: Messages, settings: Settings) -> tuple[Messages, int]:
    """Truncates a chat to fit the context. Returns the prompt, and how many of the oldest turns it leaves out.

    The system prompt and the last turn always stay.
    """
    context = model.info.context
    room = max(1, min(settings.get("max_tokens") or context, int(context * _ANSWER_SHARE)))
    opening = [{"role": "system", "content": system}] if system.strip() else []
    starts = [0, *(index for index, message in enumerate(messages) if index and message["role"] == "user")]

    def latest(turns: int) -> Messages:
        return opening + messages[starts[-turns] :]

    def overflows(turns: int) -> bool:
        prompt = latest(turns)
        images = sum(len(each["content"]) - 1 for each in prompt if isinstance(each["content"], list))
        if len(prompt) > MAX_MESSAGES or images > MAX_IMAGES:
            return True
        try:
            return model.count_tokens(prompt, **settings) + room > context
        except pyweb.ContextOverflow:  # too long even to count
            return True

    # The last turn is checked first, since a vast question would be counted again at each step of the search.
    if (least := model.count_tokens(latest(1), **settings)) >= context:
        raise pyweb.ContextOverflow(
            f"the prompt has {least} tokens and the context holds {context}, the answer included; "
            f"shorten the question{' or the system prompt' if opening else ''}"
            + (", or attach fewer images" if isinstance(messages[-1]["content"], list) else "")
        )
    # An exponential search from the end, so that a long chat's old turns are never tokenized.
    kept, tried = 1, min(_FIRST_TRY, len(starts))
    while kept < tried and not overflows(tried):
        kept, tried = tried, min(2 * tried, len(starts))
    kept += bisect.bisect_left(range(kept + 1, tried), True, key=overflows)
    return latest(kept), len(starts) - kept


class Page:
    """Runs the commands that static/chat/ sends, and posts events back. Messages are JSON objects."""

    def __init__(self, post: Callable[[str], object]) -> None:
        self._post = post
        self._model: pyweb.Model
        self._source: object = ""
        self._options: dict[str, Any] = {}
        self._stop: Callable[[], object] = lambda: None

    async def obey(self, message: str, files: object = None) -> None:
        """Runs one command. Calls may overlap, since a `stop` arrives while its job is still running.

        `files` are a model that the visitor picked, in place of the command's `url`.
        """
        try:
            match json.loads(message):
                case {"type": "load" | "inspect" as kind, **fields}:
                    options: dict[Any, Any] = fields
                    if token := options.pop("token", None):
                        os.environ["HF_TOKEN"] = token
                    model = options.pop("url", files)
                    await (self._load(model, options) if kind == "load" else self._inspect(model))
                case {"type": "answer", "system": system, "messages": messages, "settings": settings}:
                    await self._answer(system, messages, settings)
                case {"type": "run", "source": source}:
                    await self._run(source)
                case {"type": "measure", "trial": trial}:
                    self._send("measured", result=await self._unless_stopped(self._measure(Trial(**trial))))
                case {"type": "transcribe", "audio": data_url}:
                    transcript = await self._model.transcribe(base64.b64decode(data_url.rpartition(",")[2]))
                    self._send("heard", text=transcript.text)
                case {"type": "check"}:
                    with closing(await host.open_device("gpu")) as gpu:
                        self._send("checked", report={"pyweb": pyweb.__version__} | await device_check.report(gpu))
                case {"type": "stop"}:
                    self._stop()
                case _:
                    raise ValueError(f"unknown command {message}")
        except pyweb.Error as error:
            self._send("error", name=type(error).__name__, text=str(error))
        except Exception as error:
            traceback.print_exc()
            self._send("error", name=type(error).__name__, text=f"{error!r}; see the browser's console for the details")

    async def _inspect(self, source: object) -> None:
        """Says what loading a model would fetch, or why it would fail."""
        pack = await loader.open_pack(source)
        if not pack.generates:
            raise pyweb.Unsupported(f"{pack.name} embeds, reranks or transcribes; add one that can chat")
        loader.build_network(pack, None, "dense")
        location, is_planned = pack.folder.location, isinstance(pack, PlannedPack)
        if not is_url(location):  # It was picked, or it needs a token.
            cause = f"{pack.name} is a pack that this page cannot keep, since it has no public address"
            raise pyweb.Unsupported(f"{cause}; add the model that it was made from, or host the pack")
        choice = (
            pack.listing if isinstance(pack, PlannedPack) else {"name": pack.name, "url": location, "size": pack.size}
        )
        is_converted = location.startswith(CONVERTED)
        self._send(
            "inspected", choice=choice | {"isConverted": is_converted, "isStored": is_converted and not is_planned}
        )

    async def _load(self, source: object, options: dict[Any, Any]) -> None:
        def progress(stage: str, done: int, total: int) -> None:
            self._send("progress", stage=stage, done=done, total=total)

        self._model = await pyweb.load(source, **options, progress=progress)
        self._source, self._options = source, options
        features = dict.fromkeys(("attachments", "images"), self._model._sees)
        self._send("ready", info=asdict(self._model.info), features=features)

    async def _answer(self, system: str, messages: Messages, settings: Settings) -> None:
        prompt, dropped = fit(self._model, system, [*map(with_images, messages)], settings)
        stream = self._model.stream(prompt, **settings)
        self._stop = stream.cancel
        if dropped:
            self._send("dropped", turns=dropped)
        if messages[-1].get("attachments"):
            self._send("status", text=_LOOKING, done=None, total=None)
        loader.listeners.append(self._report_tower)
        try:
            async for event in stream.events():
                self._send("piece", kind=event.kind, text=event.text, tokens=stream.completion_tokens)
        finally:
            loader.listeners.remove(self._report_tower)
        assert stream.reply is not None
        self._send("reply", reply=asdict(stream.reply))

    def _report_tower(self, source: str, stage: str, done: int, total: int) -> None:
        """A vision tower is loaded for the first image."""
        if stage == "done":
            self._send("status", text=_LOOKING, done=None, total=None)
        else:
            self._send("status", text=f"Loading the vision tower ({total / 1e6:,.0f} MB)…", done=done, total=total)

    async def _measure(self, trial: Trial) -> dict[str, Any]:
        """Streams that do not fit in the chat's KV cache get a second copy of the model, with a larger one."""
        trial.check_context(self._model)
        if has_room(self._model, trial.streams, trial.tokens, trial.depth):
            return await trial.run(self._model)
        async with await pyweb.load(self._source, **self._options, kv_cache_tokens=trial.kv_cache_tokens) as model:
            return await trial.run(model)

    async def _run(self, source: str) -> None:
        async def script() -> dict[str, Any]:
            try:
                await run_script(source, {"model": self._model}, lambda text: self._send("output", text=text))
            except (Exception, KeyboardInterrupt, SystemExit) as error:
                if not (isinstance(error, SystemExit) and not error.code):
                    lost = isinstance(error, pyweb.DeviceError)
                    return {"outcome": "failed", "traceback": script_traceback(error), "model_is_gone": lost}
            return {"outcome": "finished"}

        ending = await self._unless_stopped(script()) or {"outcome": "was stopped"}
        if self._model.closed:
            ending["model_is_gone"] = True
        self._send("ran", **ending)

    async def _unless_stopped(self, job: Coroutine[None, None, dict[str, Any]]) -> dict[str, Any] | None:
        task = asyncio.ensure_future(job)
        self._stop = task.cancel
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    def _send(self, event: str, **fields: object) -> None:
        self._post(json.dumps({"type": event, **fields}))
