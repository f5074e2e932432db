"""Times a model through its streams, detokenizing included, for `pyweb bench` and the page's Benchmark tab."""

import asyncio
import itertools
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

from pyweb.engine.block_manager import Page
from pyweb.engine.profiler import profile_step
from pyweb.engine.settings import Settings
from pyweb.errors import BadArgument, ContextOverflow
from pyweb.model import Model
from pyweb.nn.graph import ceil_div
from pyweb.nn.ops.sampler import Stages
from pyweb.nn.step import MAX_SEQUENCES, PAGE
from pyweb.stream import Stream, read_to_end

_WARM_UP_SECONDS = 0.3
"""An idle GPU lowers its clock, and takes this long to raise it again."""
_STREAM_PROMPT = 128
"""The tokens in the prompt of each of several streams."""


async def measure(
    model: Model,
    prompt_tokens: int,
    tokens: int,
    depth: int = 0,
    runs: int = 5,
    sampling: Settings | None = None,
    streams: int = 1,
) -> dict[str, Any]:
    """Medians and ranges over `runs` runs, after a warm-up. Prefill and decode each begin `depth` tokens in.

    The speed of decoding is summed over `streams` concurrent replies.
    """
    timer = Timer(model, depth, runs, sampling)
    # Decoding is timed first, before the prefill enlarges the KV cache.
    speeds = {"decode_tok_s": await timer.decode(tokens, streams), "prefill_tok_s": await timer.prefill(prompt_tokens)}
    programs = model._engine.programs
    async with model._engine.lock.take():
        step = (
            await programs.decode(streams, depth + _stream_prompt(streams) + tokens),
            await programs.sample(streams, Stages()),
        )
    info = model.info
    return {
        **{name: statistics.median(values) for name, values in speeds.items()},
        **{f"{name}_range": [min(values), max(values)] for name, values in speeds.items()},
        "streams": streams,
        "dispatches_per_token": sum(len(recorded.graph.launches) for recorded in step),
        "gpu_bytes": info.gpu_bytes,
        "device": info.device,
        "adapter": info.adapter,
    }


def kv_cache_tokens(streams: int, tokens: int, depth: int = 0) -> int:
    """The KV cache that runs all streams at once. Each needs a spare page to be admitted, and one to copy a prefix."""
    return PAGE * (depth // PAGE + streams * (ceil_div(depth % PAGE + _stream_prompt(streams) + tokens + 1, PAGE) + 2))


def has_room(model: Model, streams: int, tokens: int, depth: int = 0) -> bool:
    """Whether the model's KV cache has room for all the streams at once."""
    blocks, needed = model._engine.scheduler.blocks, kv_cache_tokens(streams, tokens, depth)
    return streams == 1 or all(pool is blocks.states or pool.limit * PAGE >= needed for pool in blocks.pools.values())


def _stream_prompt(streams: int) -> int:
    """The prompt tokens that each stream has of its own, after the shared `depth`."""
    return 1 if streams == 1 else _STREAM_PROMPT


class Timer:
    """Gives the tokens a second of each of `runs` runs, on random prompts that share their first `depth` tokens."""

    def __init__(self, model: Model, depth: int = 0, runs: int = 5, sampling: Settings | None = None) -> None:
        model._check_generates()
        self._model, self._engine, self._runs = model, model._engine, runs
        self._settings: Settings = {"temperature": 0, "speculate": False, **(sampling or {})}
        self._vocabulary = range(min(model.tokenizer.size, self._engine.vocabulary))
        self._random = random.Random(0)
        self._history = self._random.choices(self._vocabulary, k=depth)
        self._first_tokens = itertools.cycle(self._vocabulary)
        self._kept: set[Page] = set()

    async def prefill(self, tokens: int) -> list[float]:
        return [tokens / seconds for seconds, _ in await self._time([self._history], tokens, 1)]

    async def decode(self, tokens: int, streams: int = 1) -> list[float]:
        """The prompts are cached beforehand, so that no stream decodes while another still prefills."""
        if not 1 <= streams <= MAX_SEQUENCES:
            raise BadArgument(f"a step holds at most {MAX_SEQUENCES} streams; ask for 1 to {MAX_SEQUENCES}")
        if not has_room(self._model, streams, tokens, depth := len(self._history)):
            needed = kv_cache_tokens(streams, tokens, depth)
            raise BadArgument(f"{streams} streams do not fit in the KV cache; load with kv_cache_tokens={needed}")
        prefixes = [self._history + self._draw(_stream_prompt(streams) - 1) for _ in range(streams)]
        # A reply's first token counts as prefill.
        return [streams * tokens / seconds for _, seconds in await self._time(prefixes, 1, tokens + 1)]

    async def _time(self, prefixes: list[list[int]], fed: int, generated: int) -> list[tuple[float, float]]:
        """The seconds to the first token of any stream, and from then to the last of all, for each run."""
        hardware = self._engine.workspace.device.capabilities.kind == "hardware"
        timings: list[tuple[float, float]] = []
        warm_at = None
        while len(timings) < self._runs:
            await self._cache_only(prefixes)
            prepared, started = self._prepared(), time.perf_counter()
            streams = await self._run([prefix + self._draw(fed) for prefix in prefixes], generated)
            if warm_at is None:
                warm_at = time.perf_counter() + _WARM_UP_SECONDS * hardware
            elif started >= warm_at and prepared == self._prepared():
                admitted, first, last = zip(*map(_moments, streams), strict=True)
                timings.append((min(first) - min(admitted), max(last) - min(first)))
        return timings

    async def _cache_only(self, prefixes: list[list[int]]) -> None:
        """Evicts what the last run left in the prefix cache, for which the pools would otherwise keep growing."""
        pools = self._engine.scheduler.blocks.pools.values()
        for pool in pools:
            for page in [page for page in pool.idle if page not in self._kept]:
                pool.unlist(page)
        await self._run([prefix for prefix in prefixes if prefix], 1)
        self._kept = {page for pool in pools for page in pool.idle}

    async def _run(self, prompts: list[list[int]], generated: int) -> list[Stream]:
        settings: Settings = {**self._settings, "max_tokens": generated}
        streams = [self._model._stream("", prompt, settings, end_tokens=frozenset()) for prompt in prompts]
        await asyncio.gather(*map(read_to_end, streams))
        return streams

    def _draw(self, count: int) -> list[int]:
        """Random tokens. The first is a new one each time, so that none of them is found in the prefix cache."""
        return [next(self._first_tokens), *self._random.choices(self._vocabulary, k=count - 1)] if count else []

    def _prepared(self) -> list[int]:
        """Changes when a pool grows, or a program is recorded or linked. A run during which it did is not counted."""
        return [self._engine.workspace.moves, *(each.linked_at for each in self._engine.programs._recorded.values())]


def _moments(stream: Stream) -> tuple[float, float, float]:
    """When a finished stream was admitted, had its first token, and had its last."""
    admitted, reply = stream._sequence.admitted_at, stream.reply
    assert admitted is not None
    assert reply is not None
    first = admitted + reply.usage.prefill_seconds
    return admitted, first, first + reply.usage.decode_seconds


async def profile(model: Model, depth: int = 0, rows: int = 1, streams: int = 1) -> list[dict[str, Any]]:
    """Each kernel's time in decoding a token of each stream, or in prefilling `rows` tokens, slowest first."""
    model._check_generates()
    return await profile_step(model._engine, min(rows, model._engine.scheduler.chunk_rows), depth, streams)


@dataclass(frozen=True)
class Trial:
    """The settings of one benchmark."""

    prompt_tokens: int
    tokens: int
    depth: int
    runs: int
    by_kernel: bool
    streams: int = 1

    @property
    def context(self) -> int:
        """The smallest context that the benchmark fits in."""
        return self.depth + max(self.prompt_tokens + 1, _stream_prompt(self.streams) + self.tokens + 1)

    @property
    def kv_cache_tokens(self) -> int:
        return kv_cache_tokens(self.streams, self.tokens, self.depth)

    def check_context(self, model: Model) -> None:
        model._check_generates()
        if self.context > model.info.context:
            raise ContextOverflow(
                f"this benchmark needs {self.context} tokens and the context holds {model.info.context}; "
                "prefill or decode fewer, or begin with fewer in the cache"
            )

    async def run(self, model: Model) -> dict[str, Any]:
        self.check_context(model)
        await model._engine.tune()
        midway = self.depth + _stream_prompt(self.streams) - 1 + self.tokens // 2
        kernels = {"profile": await profile(model, midway, streams=self.streams)} if self.by_kernel else {}
        figures = await measure(model, self.prompt_tokens, self.tokens, self.depth, self.runs, streams=self.streams)
        return figures | kernels
