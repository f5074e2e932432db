"""/v1/embeddings."""

import base64
import json

import numpy as np

from pyweb.errors import about
from pyweb.server.openai.catalog import Catalog
from pyweb.server.openai.errors import api_errors, invalid
from pyweb.server.openai.parameters import Json
from pyweb.server.openai.protocol import EmbeddingRequest
from pyweb.server.openai.runner import Emit
from pyweb.weights.formats import Floats


async def embed(body: bytes, catalog: Catalog, emit: Emit) -> str:
    request = EmbeddingRequest.from_body(body)
    served = await catalog.ready(request.model)
    model, pooling, dimensions = served.model, served.pooling, request.dimensions
    if pooling is None or pooling.reranker:
        raise invalid("model", f"{served.name} does not embed; serve a sentence-transformers model, and name that")
    if dimensions and dimensions > (width := (await model.embed([])).shape[1]):
        raise invalid("dimensions", f"is more than this model's width; give at most {width}")
    with api_errors("input"), about("input"):
        vectors, tokens = await model._embed(request.input, None, request.kind, None, request.truncate)
    served.meter.prompt_tokens += tokens
    vectors = vectors[:, :dimensions]
    if dimensions and pooling.normalize:
        vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)

    usage = json.dumps({"prompt_tokens": tokens, "total_tokens": tokens})
    # One `json.dumps` of millions of numbers would hold the GIL for seconds and stall every download.
    data = ", ".join(json.dumps(_entry(index, vector, request.encoding_format)) for index, vector in enumerate(vectors))
    return f'{{"object": "list", "model": {json.dumps(served.name)}, "data": [{data}], "usage": {usage}}}'


def _entry(index: int, vector: Floats, encoding: str) -> Json:
    numbers = vector.tolist() if encoding == "float" else base64.b64encode(vector.astype("<f4").tobytes()).decode()
    return {"object": "embedding", "index": index, "embedding": numbers}
