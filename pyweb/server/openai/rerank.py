"""/v1/rerank, in the shape that the clients of Cohere, Jina and vLLM use."""

import json
import secrets

import numpy as np

from pyweb.errors import about
from pyweb.server.openai.catalog import Catalog
from pyweb.server.openai.errors import api_errors, invalid
from pyweb.server.openai.parameters import Json
from pyweb.server.openai.protocol import RerankRequest
from pyweb.server.openai.runner import Emit


async def rerank(body: bytes, catalog: Catalog, emit: Emit) -> str:
    request = RerankRequest.from_body(body)
    served = await catalog.ready(request.model)
    if not (served.pooling and served.pooling.reranker):
        raise invalid("model", f"{served.name} does not rerank; serve a cross-encoder, and name that")
    with api_errors("documents"), about("documents"):
        scores, tokens = await served.model._rerank(request.query, request.documents, None, request.truncation)
    served.meter.prompt_tokens += tokens

    def result(index: int) -> Json:
        document = {"document": {"text": request.documents[index]}} if request.return_documents else {}
        return {"index": index, "relevance_score": float(scores[index]), **document}

    best = np.argsort(-scores, kind="stable")[: request.top_n or None].tolist()
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json.dumps(
        {"id": f"rerank-{secrets.token_hex(12)}", "model": served.name, "results": [*map(result, best)], "usage": usage}
    )
