"""Measures the tables of docs/models.md: each real model's size at each quantization, and how far that is from f16.

    python -m tools.benchmarks.quantization [HUB_ID ...]

It runs on the cpu device, which holds four bytes a parameter: 12.3 GB for SmolLM3-3B. One model is loaded at a time,
and its pack is deleted afterwards.
"""

import argparse
import asyncio
import os
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import numpy as np

import pyweb
from pyweb.loader import open_pack
from pyweb.train.corpus import Windows
from pyweb.train.evaluation import evaluate
from tools.common.manual import MANUAL

WINDOW, PREDICTING = 512, slice(0, -1)
PARAGRAPHS = [paragraph for paragraph in MANUAL.split("\n\n") if 200 < len(paragraph) < 400][:16]
QUERY = "What happens when an assertion is false?"


class Decoder:
    """Keeps the f16 model's logits, and stands in for it as `evaluate`'s reference after it is closed."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens

    async def record(self, model: pyweb.Model) -> None:
        self._model, self._logits = model, {}
        self._windows = Windows(model.tokenizer, MANUAL, WINDOW, self._tokens)
        await evaluate(self, None, self._windows, PREDICTING)

    async def logits(self, tokens: list[int], last: int) -> np.ndarray:
        if (key := (*tokens, last)) not in self._logits:
            self._logits[key] = await self._model.logits(tokens, last=last)
        return self._logits[key]

    async def distance(self, model: pyweb.Model) -> str:
        return f"KL {(await evaluate(model, self, self._windows, PREDICTING)).kl:#.3g}"


class Embedder:
    async def record(self, model: pyweb.Model) -> None:
        self._vectors = await model.embed(PARAGRAPHS, truncate=True)

    async def distance(self, model: pyweb.Model) -> str:
        found, expected = await model.embed(PARAGRAPHS, truncate=True), self._vectors
        cosines = (found * expected).sum(axis=1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
        return f"cosine {cosines.min():.5f}"


class Reranker:
    async def record(self, model: pyweb.Model) -> None:
        self._scores = await model.rerank(QUERY, PARAGRAPHS)

    async def distance(self, model: pyweb.Model) -> str:
        error = np.abs(await model.rerank(QUERY, PARAGRAPHS) - self._scores).max()
        return f"score error {error:.2g} of a range of {np.ptp(self._scores):.3g}"


MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": Decoder,
    "HuggingFaceTB/SmolLM2-360M-Instruct": Decoder,
    "ibm-granite/granite-4.0-350m": Decoder,
    "ibm-granite/granite-3.1-1b-a400m-instruct": Decoder,
    "allenai/OLMo-2-0425-1B-Instruct": Decoder,
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": Decoder,
    "HuggingFaceTB/SmolLM3-3B": Decoder,
    "sentence-transformers/all-MiniLM-L6-v2": Embedder,
    "sentence-transformers/all-mpnet-base-v2": Embedder,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": Embedder,
    "cross-encoder/ms-marco-MiniLM-L6-v2": Reranker,
}


@asynccontextmanager
async def converted(hub_id: str, quant: str) -> AsyncIterator[pyweb.Model]:
    with tempfile.TemporaryDirectory() as os.environ["PYWEB_CACHE"]:
        pack = await open_pack(hub_id, quant)
        print(f"; {quant} {pack.manifest.size / 1e6:,.0f} MB", end="", flush=True)
        async with await pyweb.load(pack.folder.location, device="cpu") as model:
            yield model


async def main(hub_ids: list[str], tokens: int) -> None:
    for hub_id in hub_ids:
        print(hub_id, end="")
        kind = MODELS.get(hub_id, Decoder)
        reference = Decoder(tokens) if kind is Decoder else kind()
        async with converted(hub_id, "f16") as model:
            await reference.record(model)
        for quant in "q8", "q4tp":
            async with converted(hub_id, quant) as model:
                print(f", {await reference.distance(model)}", end="", flush=True)
        print()


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tools.benchmarks.quantization", description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", metavar="HUB_ID", default=list(MODELS), help="any other must be a decoder")
    parser.add_argument("--tokens", type=int, default=1024, help="how much of the text a decoder reads")
    arguments = parser.parse_args()
    asyncio.run(main(arguments.models, arguments.tokens))
