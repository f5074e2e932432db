"""Times a model through its streams, detokenizing included, for `pyweb bench` and the page's Benchmark tab."""

import itertools
import random
import statistics
import time
from dataclasses import dataclass
from typing import Any

from pyweb.engine.diagnostics import profile_step
from pyweb.engine.settings import Settings
from pyweb.errors import ContextOverflow
from pyweb.model import Model
from pyweb.nn.ops.sampler import Stages
from pyweb.results import Usage

_WARM_UP_SECONDS = 0.3
"""An idle GPU lowers its clock, and takes this long to raise it again."""


async def measure(
    model: Model, prompt_tokens: int, tokens: int, depth: int = 0, runs: int = 5, sampling: Settings | None = None
) -> dict[str, Any]:
    """Medians and ranges over `runs` runs, after a warm-up. Prefill and decode each begin `depth` tokens in."""
    model._check_generates()
    engine, draw = model._engine, random.Random(0)
    vocabulary = range(min(model.tokenizer.size, engine.vocabulary))
    history = draw.choices(vocabulary, k=depth)
    first_tokens = itertools.cycle(vocabulary)  # a new one each run, so that only `history` is cached

    async def run(fed: int, generated: int) -> Usage:
        prompt = [*history, next(first_tokens), *draw.choices(vocabulary, k=fed - 1)]
        settings: Settings = {"temperature": 0, "speculate": False, **(sampling or {}), "max_tokens": generated}
        stream = model._stream("", prompt, settings, end_tokens=frozenset())
        async for _ in stream:
            pass
        assert stream.reply is not None
        return stream.reply.usage

    async def timed(fed: int, generated: int) -> list[Usage]:
        await run(fed, generated)  # records the programs
        warm_until = time.perf_counter() + _WARM_UP_SECONDS * (engine.workspace.device.capabilities.kind == "hardware")
        while time.perf_counter() < warm_until:
            await run(fed, generated)
        return [await run(fed, generated) for _ in range(runs)]

    # Decoding is timed first, before the prefill enlarges the KV cache. A reply's first token counts as prefill.
    decodes = await timed(1, tokens + 1)
    prefills = await timed(prompt_tokens, 1)
    speeds = {
        "prefill_tok_s": [prompt_tokens / usage.prefill_seconds for usage in prefills],
        "decode_tok_s": [(usage.completion_tokens - 1) / usage.decode_seconds for usage in decodes],
    }
    async with engine.lock.take():
        step = await engine.programs.decode(1, depth + 1 + tokens), await engine.programs.sample(1, Stages())
    info = model.info
    return {
        **{name: statistics.median(values) for name, values in speeds.items()},
        **{f"{name}_range": [min(values), max(values)] for name, values in speeds.items()},
        "dispatches_per_token": sum(len(recorded.graph.launches) for recorded in step),
        "gpu_bytes": info.gpu_bytes,
        "device": info.device,
        "adapter": info.adapter,
    }


async def profile(model: Model, depth: int = 0, rows: int = 1) -> list[dict[str, Any]]:
    """Each kernel's time in decoding a token, or in prefilling `rows` of them, slowest first."""
    model._check_generates()
    return await profile_step(model._engine, min(rows, model._engine.scheduler.chunk_rows), depth)


@dataclass(frozen=True)
class Trial:
    """The settings of one benchmark."""

    prompt_tokens: int
    tokens: int
    depth: int
    runs: int
    by_kernel: bool

    @property
    def context(self) -> int:
        """The smallest context that the benchmark fits in."""
        return self.depth + max(self.prompt_tokens + 1, self.tokens + 2)

    async def run(self, model: Model) -> dict[str, Any]:
        if self.context > model.info.context:
            raise ContextOverflow(
                f"this benchmark needs {self.context} tokens and the context holds {model.info.context}; "
                "prefill or decode fewer, or begin with fewer in the cache"
            )
        kernels = {"profile": await profile(model, self.depth + self.tokens // 2)} if self.by_kernel else {}
        return await measure(model, self.prompt_tokens, self.tokens, self.depth, self.runs) | kernels
