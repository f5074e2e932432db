"""Ask the observatory

One model finds the passages of a made-up observatory's handbook that bear on your question, and another answers
from them.
"""

import asyncio
import sys
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np

import pyweb

SEARCHER = "sentence-transformers/all-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"

PASSAGES = [
    (path.name, " ".join(paragraph.split()))
    for path in sorted(Path(__file__).with_name("documents").glob("*.txt"))
    for paragraph in path.read_text(encoding="utf-8").split("\n\n")
]

loading = asyncio.Lock()
models: dict[str, pyweb.Model] = {}
vectors: list[np.ndarray] = []


async def model(name: str) -> pyweb.Model:
    """Loads a model on first use, so a visitor who only searches never downloads the writer."""
    async with loading:
        if name not in models:
            models[name] = await pyweb.load(name)
    return models[name]


async def nearest(query: str, count: int) -> list[tuple[str, str]]:
    searcher = await model(SEARCHER)
    if not vectors:
        vectors[:] = await searcher.embed([text for _, text in PASSAGES], truncate=True)
    (asked,) = await searcher.embed([query], kind="query", truncate=True)
    return [PASSAGES[index] for index in np.argsort(-(np.array(vectors) @ asked))[:count]]


@pyweb.expose
async def answer(question: str, passages: int = 1, max_tokens: int = 60) -> AsyncIterator[str]:
    """Answers from the passages that are nearest in meaning, and names their files."""
    found = await nearest(question, passages)
    notes = "\n".join(text for _, text in found)
    writer = await model(WRITER)
    prompt = f"{notes}\n\nAnswer from the text above, in one sentence: {question}"
    async for piece in writer.stream(prompt, max_tokens=max_tokens, temperature=0):
        yield piece
    yield "\n\nFrom " + ", ".join(dict.fromkeys(name for name, _ in found))


@pyweb.expose
async def search(query: str, count: int = 3) -> str:
    """Shows the passages alone."""
    return "\n\n".join(f"{name}: {text}" for name, text in await nearest(query, count))


async def main() -> None:
    async for piece in answer(" ".join(sys.argv[1:]) or "How wide is the mirror?"):
        print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    asyncio.run(main())
