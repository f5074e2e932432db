"""The soak's requests, and the clients that send them. This file's source is also sent to Pyodide."""

import asyncio
import gc
import random
from contextlib import suppress
from typing import Any

import numpy as np

import pyweb

MODELS = ["qwen3", "qwen3_5", "bert"]
CONTEXT = 320
STORY = "Once there was a little model, and it was running in a tab. " * 4
SCHEMA = {
    "type": "object",
    "properties": {"its first name": {"type": "string", "maxLength": 4}, "age": {"type": "integer", "maximum": 99}},
    "required": ["its first name", "age"],
}
CHAT = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}, {"role": "user", "content": "Go"}]
PROMPTS = ["Hello", "你好 🌍", CHAT[:1], CHAT, STORY[:70], STORY[:90]]
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "stop": ["e", "t"]},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 1},
    {"temperature": 0, "schema": SCHEMA, "max_tokens": 40},
]
# Each request is an index into MODELS, a method, its argument and its settings.
REQUESTS = [
    *((i, "stream", prompt, {"max_tokens": 10} | each) for i in (0, 1) for prompt in PROMPTS for each in SETTINGS),
    *((i, "logits", list(range(5, length)), {"last": 1}) for i in (0, 1) for length in (6, 40, 270)),
    *((i, "stream", STORY * 20, {}) for i in (0, 1)),
    *((2, "embed", [STORY[:length] for length in range(10, 10 * count, 10)], {}) for count in (2, 4, 7)),
]


async def open_model(source: str, device: str) -> pyweb.Model:
    return await pyweb.load(source, device=device, context=None if source.endswith("bert") else CONTEXT)


async def answer(model: pyweb.Model, method: str, argument: Any, settings: dict[str, Any]) -> Any:
    if method != "stream":
        return (await getattr(model, method)(argument, **settings))[:, :32].tolist()
    try:
        reply = await model.generate(argument, **settings)
    except pyweb.ContextOverflow:
        return "too long"
    return {"tokens": reply.token_ids, "text": reply.text, "ending": reply.finish_reason, "parsed": reply.parsed}


async def fresh_answers(sources: list[str]) -> list[Any]:
    """The expected answer to each request, from a newly loaded model on the `cpu` device."""
    answers = []
    for index, *request in REQUESTS:
        async with await open_model(sources[index], "cpu") as model:
            answers.append(await answer(model, *request))
    return answers


class Soak:
    def __init__(self, models: list[pyweb.Model], expected: list[Any]) -> None:
        self._models, self._expected, self._random = models, expected, random.Random(0)
        self._counts = {"requests": 0, "cut short": 0}

    @classmethod
    async def start(cls, sources: list[str], expected: list[Any], device: str = "gpu") -> "Soak":
        return cls([await open_model(source, device) for source in sources], expected)

    async def run(self, requests: int) -> dict[str, float]:
        """Sends `requests` requests from three concurrent clients. A wrong answer raises AssertionError."""
        waiting = self._random.choices(range(len(REQUESTS)), k=requests)

        async def client() -> None:
            while waiting:
                await self._request(waiting.pop())

        await asyncio.gather(client(), client(), client())
        for model in self._models[:2]:  # One more request each ends any abandoned stream.
            await model.logits([1])
        gc.collect()
        memory = {"GPU bytes": sum(model.info.gpu_bytes for model in self._models), "objects": len(gc.get_objects())}
        return self._counts | memory

    async def close(self) -> None:
        for model in self._models:
            await model.close()

    async def _request(self, number: int) -> None:
        (index, method, argument, settings), expected = REQUESTS[number], self._expected[number]
        model, fate = self._models[index], self._random.choice(["whole", "whole", "cancel", "abandon", "time out"])
        self._counts["requests"] += 1
        if fate in ("cancel", "abandon") and isinstance(expected, dict):
            stream = model.stream(argument, **settings)
            text = "".join([await anext(stream, "") for _ in range(self._random.randrange(4))])
            assert expected["text"].startswith(text), (number, text, expected)
            if fate == "cancel":
                stream.cancel()
            self._counts["cut short"] += 1
            return
        found, timeout = None, self._random.random() / 20 if fate == "time out" else None
        with suppress(TimeoutError):
            found = await asyncio.wait_for(answer(model, method, argument, settings), timeout)
        if found is None:
            self._counts["cut short"] += 1
        elif method == "stream":
            assert found == expected, (number, found, expected)
        else:
            assert np.abs(np.subtract(found, expected)).max() < 5e-3 * np.abs(expected).max(), number
