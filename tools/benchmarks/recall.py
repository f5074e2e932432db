"""Measures DASH's KL divergence from dense attention, and its passkey retrieval, for docs/long-context.md."""

import argparse
import asyncio
import random
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from pyweb import Model, host
from pyweb.loader import load_pack, open_pack
from pyweb.train.corpus import Windows, read_corpus
from pyweb.train.evaluation import evaluate

FIRST, LENGTH = 1024, 3072
FILLER = "The river runs to the sea. The wind turns the mill. The day is long and the road is quiet. "


async def load_variants(folder: Path, device: str, context: int) -> dict[str, Model]:
    """Loads the pack with dense attention, with DASH, and with a sliding window that reads as many rows as DASH."""
    pack = await open_pack(folder)
    models = {
        name: await load_pack(pack, await host.open_device(device), context, attention=name)
        for name in ("dense", "dash")
    }
    fitted = pack.dash
    window = fitted.local_blocks + fitted.top_k - fitted.sink_blocks
    pack.dash = replace(fitted, top_k=fitted.sink_blocks, local_blocks=window)
    return models | {"window": await load_pack(pack, await host.open_device(device), context, attention="dash")}


async def finds_key(model: Model, length: int, place: float, key: int) -> bool:
    """`place` is how far into the filler the key is hidden, from 0 to 1."""
    repeats = (length - 50) // (len(model.tokenizer.encode(FILLER * 100)) / 100)
    before = round(repeats * place)
    prompt = (
        "A pass key is hidden in this text. Find it and remember it.\n\n"
        f"{FILLER * before}The pass key is {key}. Remember it: {key} is the pass key. {FILLER * int(repeats - before)}"
        "\n\nWhat is the pass key? The pass key is"
    )
    return str(key) in (await model.generate(prompt, raw=True, temperature=0, max_tokens=10)).text


async def report(options: argparse.Namespace) -> None:
    models = await load_variants(options.pack, options.device, max(LENGTH, *options.lengths) + 128)
    texts = {"Python's reference manual": "\n\n".join(topics.values())}  # `fit-router` does not train on it.
    texts |= {path.name: read_corpus(path) for path in options.text}
    for name, text in texts.items():
        cut = Windows(models["dense"].tokenizer, text, LENGTH, options.windows * LENGTH)
        windows = [tokens for tokens in cut if len(tokens) == LENGTH]
        print(f"KL on {name}, {len(windows)} window(s)")
        for kind in "dash", "window":
            kls = [(await evaluate(models[kind], models["dense"], [each], slice(FIRST, None))).kl for each in windows]
            print(f"  {kind:<7}{np.mean(kls):.4f} ", *(f"{kl:.3f}" for kl in kls), flush=True)
    for length in options.lengths if options.keys else ():
        keys = random.Random(length).sample(range(10_000, 100_000), options.keys)
        print(f"pass keys found at {length:,} tokens, from the text's start to its end")
        for kind, model in models.items():
            found = [await finds_key(model, length, (i + 0.5) / len(keys), key) for i, key in enumerate(keys)]
            print(f"  {kind:<7}{sum(found):>2} of {len(keys)} ", "".join(".x"[each] for each in found), flush=True)
    for model in models.values():
        await model.close()


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmarks.recall", description=__doc__)
    parser.add_argument("pack", type=Path, help="a pack with routers")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--text", type=Path, nargs="*", default=[], help="more texts to measure KL on")
    parser.add_argument("--windows", type=int, default=12, help=f"of {LENGTH:,} tokens, from the start of each text")
    parser.add_argument("--lengths", type=int, nargs="+", default=[2000, 4000, 8000])
    parser.add_argument("--keys", type=int, default=20, help="at each length, hidden at even steps through the text")
    asyncio.run(report(parser.parse_args()))


if __name__ == "__main__":
    main()
