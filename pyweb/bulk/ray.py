"""`Predictor`, with which Ray Data's `map_batches` generates or embeds on many machines."""

import json
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

import pyweb.sync
from pyweb.engine.generate_many import MAX_ALIVE
from pyweb.errors import BadArgument, ContextOverflow, InvalidReply, TextFault, Unsupported

Row = dict[str, Any]


class Predictor:
    """Answers each row's prompt, or with an embedding model embeds its text. Each worker loads the model once.

    A batch comes back with its own columns, and either `generated_text`, `reasoning`, `tool_calls` (as JSON) and
    `finish_reason`, or `embedding`. A row that is refused has those empty, or NaN, and the reason in `error`.

    Args:
        source: The model, as for `pyweb.load`.
        column: The column of texts, or of lists of messages.
        load: More keywords for `pyweb.load`.
        settings: The keywords for `generate`, or for `embed`.
    """

    def __init__(self, source: str, column: str = "prompt", load: Mapping[str, Any] | None = None, **settings: Any):
        self._model, self._column, self._settings = pyweb.sync.load(source, **load or {}), column, settings
        # A wrong setting fails the job here, and not as an error in every row.
        if self._model._inner._pooling:
            self._predict: Callable[[Any], Row] = self._embed
            self._empty: Row = {"embedding": np.full(self._model.embed([], **settings).shape[1], np.nan, np.float32)}
        else:
            self._model.stream("Hello", **settings)
            self._predict = self._generate
            self._empty = {"generated_text": "", "reasoning": "", "tool_calls": "[]", "finish_reason": ""}

    def __call__(self, batch: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
        added = [*self._empty, "error"]
        if self._column not in batch:
            raise BadArgument(f"there is no column {self._column!r}; set column to one of {', '.join(batch)}")
        if taken := [name for name in added if name in batch]:
            raise BadArgument(f"the column {taken[0]!r} would be overwritten; rename it first")
        with ThreadPoolExecutor(MAX_ALIVE) as threads:  # The threads' requests share the model's steps.
            rows = list(threads.map(self._row, batch[self._column]))
        kinds = {name: object if name != "embedding" else np.float32 for name in added}
        return {**batch, **{name: np.array([row[name] for row in rows], kinds[name]) for name in added}}

    def _row(self, value: object) -> Row:
        try:
            return self._predict(_plain(value)) | {"error": ""}
        except (BadArgument, ContextOverflow, InvalidReply, Unsupported) as error:
            problem = f"the text {error.__cause__.problem}" if isinstance(error.__cause__, TextFault) else str(error)
            return self._empty | {"error": problem}

    def _generate(self, prompt: Any) -> Row:
        reply = self._model.generate(prompt, **self._settings)
        return {
            "generated_text": reply.text,
            "reasoning": reply.reasoning,
            "tool_calls": json.dumps([asdict(call) for call in reply.tool_calls]),
            "finish_reason": reply.finish_reason,
        }

    def _embed(self, text: Any) -> Row:
        return {"embedding": self._model.embed([text], **self._settings)[0]}


def _plain(value: Any) -> Any:
    """Ray gives a nested list, such as a chat's messages, as an array."""
    match value:
        case np.ndarray() | list():
            return [_plain(item) for item in value]
        case dict():
            return {key: _plain(item) for key, item in value.items()}
        case np.generic():
            return value.item()
    return value
