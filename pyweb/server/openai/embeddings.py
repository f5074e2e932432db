"""/v1/embeddings."""

import base64
import json

import numpy as np

from pyweb.engine.embed import prepare_texts
from pyweb.server.openai.errors import invalid
from pyweb.server.openai.protocol import EMBEDDINGS, Json, blaming, count, texts
from pyweb.server.openai.runner import Catalog, Emit
from pyweb.weights.formats import Floats

MOST_INPUTS = 2048


async def embed(body: Json, catalog: Catalog, emit: Emit) -> str:
    EMBEDDINGS.check(body)
    offer = catalog.find(body["model"])
    model, pooling = offer.model, offer.pooling
    if pooling is None:
        raise invalid("model", f"{offer.name} does not embed; serve a sentence-transformers model, and name that")
    inputs, kind, dimensions = (
        texts(body, "input", MOST_INPUTS),
        body.get("kind", "document"),
        count(body, "dimensions"),
    )
    if (encoding := body.get("encoding_format", "float")) not in ("float", "base64"):
        raise invalid("encoding_format", f"must be float or base64, not {json.dumps(encoding):.60}")
    with blaming(body, "input"):
        prepared = prepare_texts(inputs, pooling, model.tokenizer, model.info.context, kind, None, truncate=False)

    async with offer.turn:
        if dimensions and dimensions > (width := (await model.embed([])).shape[1]):
            raise invalid("dimensions", f"must be at most {width}, this model's width")
        vectors = (await model.embed(inputs, kind=kind))[:, :dimensions]
    if dimensions and pooling.normalize:
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    tokens = sum(len(text.tokens) for text in prepared)
    usage = json.dumps({"prompt_tokens": tokens, "total_tokens": tokens})
    # A vector at a time: one call over millions of numbers would hold the GIL, and every download, for seconds.
    data = ", ".join(json.dumps(_entry(index, vector, encoding)) for index, vector in enumerate(vectors))
    return f'{{"object": "list", "model": {json.dumps(offer.name)}, "data": [{data}], "usage": {usage}}}'


def _entry(index: int, vector: Floats, encoding: str) -> Json:
    numbers = vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return {"object": "embedding", "index": index, "embedding": numbers}
