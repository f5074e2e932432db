"""Times a prompt, a conversation and a batch of texts, each at two sizes, for docs/performance.md."""

import argparse
import asyncio
import random
import statistics
import string
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import pyweb
from tools.common import synthetic

_random = random.Random(0)


def _text(tokens: int) -> str:
    """Random capital letters, each of which is one token in the synthetic vocabulary."""
    return "".join(_random.choices(string.ascii_uppercase, k=tokens))


async def compare(model: pyweb.Model, unit: str, size: int, job: Callable[[int], Awaitable[object]]) -> None:
    await model._engine.tune()
    seconds = {size: [], 10 * size: []}
    await job(10 * size)  # The KV cache grows before the timing.
    for _ in range(4):
        for amount, runs in seconds.items():
            model._engine.scheduler.blocks.clear()  # or it would go on growing, to keep the earlier runs
            started = time.perf_counter()
            await job(amount)
            runs.append(time.perf_counter() - started)
    small, large = (statistics.median(runs[1:]) for runs in seconds.values())
    print(f"{size:,} {unit}: {small:.3f} s; {10 * size:,}: {large:.3f} s, {large / small:.1f} times", flush=True)


async def time_generation(pack: Path) -> None:
    async with await pyweb.load(pack, device="gpu") as model:

        async def converse(turns: int) -> None:
            history = ""
            for _ in range(turns):
                history += _text(64)
                await model.generate(history, raw=True, max_tokens=16)

        await compare(model, "prompt tokens", 800, lambda tokens: model.generate(_text(tokens), raw=True, max_tokens=1))
        await compare(model, "turns that add 64 tokens and generate 16", 10, converse)


async def time_embedding(checkpoint: Path) -> None:
    async with await pyweb.load(checkpoint, device="gpu") as model:
        await compare(model, "texts of 32 tokens", 1000, lambda count: model.embed([_text(32) for _ in range(count)]))


def main() -> None:
    argparse.ArgumentParser("python -m tools.benchmarks.scaling", description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (pack := Path(folder, "pack")).mkdir()
        synthetic.write_q4tp_pack("qwen3-0.6b", pack)
        asyncio.run(time_generation(pack))
        synthetic.write_minilm(checkpoint := Path(folder, "minilm"))
        asyncio.run(time_embedding(checkpoint))


if __name__ == "__main__":
    main()
