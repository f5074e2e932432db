"""The soak's requests, and the clients that send them. This file's source is also sent to Pyodide."""

import asyncio
import gc
import random
from contextlib import suppress
from itertools import pairwise
from typing import Any

import numpy as np

import pyweb
from pyweb.engine.block_manager import common_length
from pyweb.engine.sequence import Sequence

MODELS = ["qwen3", "qwen3_5", "gemma3", "bert"]
"""Full attention, recurrent states, sliding windows, and embeddings."""
CLIENTS = 16
CONTEXT = 320
KV_CACHE_TOKENS = 512
"""Two of the long answers do not fit together."""
NEAR_TIE = 0.02
_OBJECTS_PER_PROGRAM = 1000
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
    {"temperature": 0.7, "presence_penalty": 1, "frequency_penalty": 0.5, "logprobs": 2, "seed": 2},
]
# A long answer that repeats a token has no near tie and is drafted, and its log-probabilities show a wrong cache.
LONG = {"temperature": 0, "max_tokens": 200, "logprobs": 0}
# Each request is an index into MODELS, a method, its argument and its settings.
REQUESTS: list[tuple[int, str, Any, dict[str, Any]]] = [
    *((i, "stream", prompt, {"max_tokens": 10} | each) for i in range(3) for prompt in PROMPTS for each in SETTINGS),
    *(
        (i, "stream", f"{n} {STORY[:90]}", LONG | {"logit_bias": {40 + n: 90}, "speculate": n > 0})
        for i in range(3)
        for n in range(3)
    ),
    *((i, "logits", list(range(5, length)), {"last": 1}) for i in range(3) for length in (6, 40, 270)),
    *((i, "stream", STORY * 20, {}) for i in range(3)),
    *((3, "embed", [STORY[:length] for length in range(10, 10 * count, 10)], {}) for count in (2, 4, 7)),
]
WEIGHTS = [4 if settings.get("max_tokens") == LONG["max_tokens"] else 1 for *_, settings in REQUESTS]


async def open_model(source: str, device: str) -> pyweb.Model:
    if source.endswith("bert"):
        return await pyweb.load(source, device=device)
    return await pyweb.load(source, device=device, context=CONTEXT, kv_cache_tokens=KV_CACHE_TOKENS)


async def answer(model: pyweb.Model, method: str, argument: Any, settings: dict[str, Any]) -> Any:
    if method != "stream":
        return (await getattr(model, method)(argument, **settings))[:, :32].tolist()
    try:
        reply = await model.generate(argument, **settings)
    except pyweb.ContextOverflow:
        return "too long"
    found = {"tokens": reply.token_ids, "text": reply.text, "ending": reply.finish_reason, "parsed": reply.parsed}
    return found | {"logprobs": [each.logprob for each in reply.logprobs or ()]}


async def fresh_answers(sources: list[str], nudges: int = 2) -> list[Any]:
    """For each request, a limit that ends it before any near tie, and its answer; or None if it begins with one.

    The answer is the `cpu` device's, with an empty cache and no drafts. Another device may break a near tie otherwise.
    """
    models, cases = [await open_model(source, "cpu") for source in sources], list[Any]()
    for index, method, argument, settings in REQUESTS:
        model, limit = models[index], {}
        if method == "stream":
            settings = settings | {"speculate": False}
            limit = {} if "logit_bias" in settings else await _before_near_ties(model, argument, settings, nudges)
        model._engine.scheduler.blocks.clear()
        tied = limit == {"max_tokens": 0}
        cases.append(None if tied else [limit, await answer(model, method, argument, settings | limit)])
    for model in models:
        await model.close()
    return cases


async def _before_near_ties(model: pyweb.Model, prompt: Any, settings: dict[str, Any], nudges: int) -> dict[str, int]:
    """Finds near ties by nudging every logit at random, one way and then the other."""
    limit: dict[str, int] = {}
    for seed in range(nudges):
        nudge = np.random.default_rng(seed).uniform(-NEAR_TIE, NEAR_TIE, model.tokenizer.size)
        biases = (dict(enumerate((sign * nudge).tolist())) for sign in (1, -1))
        up, down = [await answer(model, "stream", prompt, settings | limit | {"logit_bias": bias}) for bias in biases]
        if isinstance(up, dict) and up["tokens"] != down["tokens"]:
            limit = {"max_tokens": common_length(up["tokens"], down["tokens"])}
            if not limit["max_tokens"]:
                break
    return limit


def check(rounds: list[dict[str, float]]) -> None:
    """Fails if the figures of `Soak.run` show growth, or a pool that was never full.

    A program is recorded when a kind of step is first needed, and a pool grows up to its limit. Only those take memory.
    """
    assert rounds[-1]["evictions"] and rounds[-1]["preemptions"], "the pools were never full; send more requests"
    for before, after in pairwise(rounds):
        programs = after["programs"] - before["programs"]
        assert after["objects"] - before["objects"] < 1000 + _OBJECTS_PER_PROGRAM * programs, "the objects grow"
        if not programs and after["pages"] == before["pages"]:
            assert after["GPU bytes"] == before["GPU bytes"], "the GPU's memory grows"


class Soak:
    def __init__(self, models: list[pyweb.Model], cases: list[Any]) -> None:
        self._models, self._cases, self._random = models, cases, random.Random(0)
        self._counts = {"requests": 0, "cut short": 0}

    @classmethod
    async def start(cls, sources: list[str], cases: list[Any], device: str = "gpu") -> "Soak":
        return cls([await open_model(source, device) for source in sources], cases)

    async def run(self, requests: int) -> dict[str, float]:
        """Sends `requests` requests from concurrent clients. A wrong answer or a leak raises AssertionError."""
        weights = [weight * bool(case) for weight, case in zip(WEIGHTS, self._cases, strict=True)]
        waiting, sequences = self._random.choices(range(len(REQUESTS)), weights, k=requests), _live_sequences()

        async def client() -> None:
            while waiting:
                await self._request(waiting.pop())

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        schedulers = [model._engine.scheduler for model in self._models]
        while any(each.running or each.waiting for each in schedulers):  # An abandoned stream soon pauses.
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.01)  # for the callbacks of the tasks that have ended
        pools = [pool for each in schedulers for pool in each.blocks.pools.values()]
        assert not any(pool.held for pool in pools), "a page has leaked"
        assert _live_sequences() <= sequences, "a sequence has leaked"
        return self._counts | {
            "evictions": sum(each.blocks.evictions for each in schedulers),
            "preemptions": sum(each.preemptions for each in schedulers),
            "programs": sum(len(model._engine.programs._recorded) for model in self._models),
            "pages": sum(pool.capacity for pool in pools),
            "GPU bytes": sum(model.info.gpu_bytes for model in self._models),
            "objects": len(gc.get_objects()),
        }

    async def close(self) -> None:
        for model in self._models:
            await model.close()

    async def _request(self, number: int) -> None:
        (index, method, argument, settings), (limit, expected) = REQUESTS[number], self._cases[number]
        settings = settings | limit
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
        elif isinstance(expected, dict):
            assert found | {"logprobs": None} == expected | {"logprobs": None}, (number, found, expected)
            np.testing.assert_allclose(found["logprobs"], expected["logprobs"], atol=NEAR_TIE, err_msg=str(number))
        elif method == "stream":
            assert found == expected, (number, found, expected)
        else:
            assert np.abs(np.subtract(found, expected)).max() < 5e-3 * np.abs(expected).max(), number


def _live_sequences() -> int:
    gc.collect()
    return sum(type(each) is Sequence for each in gc.get_objects())
