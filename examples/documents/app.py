# /// script
# dependencies = ["pypdf"]
# ///
"""Chat with your documents

Drop in PDF or text files, then ask about them. They never leave this device.
"""

import asyncio
import hashlib
import io
import sys
from pathlib import Path

import numpy as np
import pypdf

import pyweb

SEARCHER = "sentence-transformers/all-MiniLM-L6-v2"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
WRITER = "HuggingFaceTB/SmolLM2-360M-Instruct"


def passages(file: pyweb.File):
    """Yields each page's number with its text, in overlapping parts."""
    is_pdf = file.type == "application/pdf"
    pages = [page.extract_text() for page in pypdf.PdfReader(io.BytesIO(file.data)).pages] if is_pdf else [file.text()]
    for number, page in enumerate(pages, 1):
        text = " ".join(page.split())
        for start in range(0, len(text), 480):
            yield number, text[start : start + 600]


def quoted(name: str) -> str:
    """A file's name as Markdown's inline code, in which it can only be text."""
    ticks = "`" * (name.count("`") + 1)
    return f"{ticks} {' '.join(name.splitlines())} {ticks}"


async def add(file: pyweb.File) -> str:
    """Saves the file's passages with their embeddings, in the place of an earlier file of its name."""
    try:
        found = list(passages(file))
    except Exception:  # pypdf raises errors of many types for a damaged or encrypted file.
        found = []
    if not found:
        return f"{quoted(file.name)} has no text that I can read; give a PDF with text, or a UTF-8 file.\n\n"
    pages, texts = zip(*found, strict=True)
    vectors = await (await pyweb.shared(SEARCHER)).embed(texts, pyweb.progress, truncate=True)
    path = pyweb.storage() / hashlib.sha256(file.name.encode()).hexdigest()
    np.savez_compressed(path, names=[file.name] * len(texts), pages=pages, texts=texts, vectors=vectors)
    return f"Added {quoted(file.name)}.\n\n"


@pyweb.chat
async def respond(messages, files: list[pyweb.File]):
    for file in files:
        yield await add(file)
    question = messages[-1]["content"]
    documents = [dict(np.load(path)) for path in pyweb.storage().glob("*.npz")]
    if not (documents and question.strip()):
        yield "Ask me about your documents." if documents else "Attach a PDF or a text file, and ask me about it."
        return
    index = {column: np.concatenate([each[column] for each in documents]) for column in documents[0]}
    (query,) = await (await pyweb.shared(SEARCHER)).embed([question], kind="query", truncate=True)
    near = np.argsort(-(index["vectors"] @ query))[:10]
    scores = await (await pyweb.shared(RANKER)).rerank(question, index["texts"][near].tolist())
    best = [near[place] for place in np.argsort(-scores)[:3] if scores[place] > scores.max() - 3]
    prompt = "\n\n".join([*index["texts"][best], f"Answer briefly, from the text above: {question}"])
    async for piece in (await pyweb.shared(WRITER)).stream(prompt, max_tokens=200, temperature=0):
        yield piece
    sources = dict.fromkeys(f"{quoted(index['names'][row])}, page {index['pages'][row]}" for row in best)
    yield "\n\n**Sources:** " + "; ".join(sources)


async def main(question: str = "", *paths: str) -> None:
    files = [pyweb.File(path.name, path.read_bytes()) for path in map(Path, paths)]
    async for piece in respond([{"role": "user", "content": question}], files):
        print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
