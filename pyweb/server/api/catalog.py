"""The models that the API offers."""

import asyncio
import time
from dataclasses import dataclass, field

from pyweb.model import Model
from pyweb.server.api.body import Json
from pyweb.server.api.failures import ApiError, invalid
from pyweb.weights.pooling import Pooling


@dataclass(frozen=True)
class ServedModel:
    name: str
    model: Model
    pooling: Pooling | None
    created: int = field(default_factory=lambda: int(time.time()))
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held for a whole request, which may take several of the model's own turns. It is granted in order."""

    def listing(self) -> Json:
        return {"id": self.name, "object": "model", "created": self.created, "owned_by": "pyweb"}


class Catalog(dict[str, ServedModel]):
    def find(self, name: object) -> ServedModel:
        if not isinstance(name, str):
            raise invalid("model", f"must be a string: one of {', '.join(self)}")
        if name not in self:
            message = f"There is no model {name!r:.100} here; use one of {', '.join(self)}."
            raise ApiError(404, "model_not_found", message, "model")
        return self[name]

    def generator(self, name: object) -> ServedModel:
        if (offer := self.find(name)).pooling:
            raise invalid("model", f"{name} only embeds; send it to /v1/embeddings")
        return offer
