"""How well a model predicts a text, and how far its predictions are from another model's."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import BadArgument
from pyweb.model import Model
from pyweb.results import Progress, no_progress
from pyweb.train.corpus import Windows
from pyweb.weights.formats import Floats

LOGIT_ROWS = 128
"""Asked for at a time, so that memory does not grow with the window. The cache keeps what came before."""


@dataclass(frozen=True)
class Quality:
    perplexity: float
    kl: float | None
    """The mean of KL(reference ‖ model), in nats."""
    top_token_agreement: float | None
    tokens: int
    """How many were predicted: all but each window's first."""


async def measure(
    model: Model,
    text: str,
    window: int,
    reference: Model | None = None,
    max_tokens: int | None = None,
    progress: Progress = no_progress,
) -> Quality:
    windows = Windows(model.tokenizer, text, window, max_tokens)
    if reference:
        _check_same_tokens(model, reference, windows, Windows(reference.tokenizer, text, window, max_tokens))
    total = sum(len(tokens) - 1 for tokens in windows)
    if not total:
        raise BadArgument("the text is too short: it takes two tokens to predict one")

    surprise, divergence, agreeing, done = 0.0, 0.0, 0, 0
    progress("measure", done, total)
    for tokens in windows:
        for start in range(1, len(tokens), LOGIT_ROWS):
            targets = tokens[start : start + LOGIT_ROWS]
            seen = tokens[: start + len(targets) - 1]
            logits = await model.logits(seen, last=len(targets))
            surprise -= sum(log_softmax(row)[target] for row, target in zip(logits, targets, strict=True))
            if reference:
                for row, expected in zip(logits, await reference.logits(seen, last=len(targets)), strict=True):
                    shared = min(len(row), len(expected))  # token tables may differ in their spare rows
                    log_q, log_p = log_softmax(row[:shared]), log_softmax(expected[:shared])
                    divergence += float(np.sum(np.exp(log_p) * (log_p - log_q)))
                    agreeing += int(log_q.argmax() == log_p.argmax())
            done += len(targets)
            progress("measure", done, total)

    if surprise / total > math.log(np.finfo(float).max):
        raise BadArgument(f"the perplexity of {model.info.name} is too large for a number; check its weights")
    perplexity = math.exp(surprise / total)
    if reference:
        return Quality(perplexity, divergence / total, agreeing / total, total)
    return Quality(perplexity, None, None, total)


def _check_same_tokens(model: Model, reference: Model, ours: Windows, theirs: Windows) -> None:
    if len(ours) != len(theirs) or any(one != other for one, other in zip(ours, theirs, strict=True)):
        raise BadArgument(
            f"{model.info.name} and {reference.info.name} cut the text into different tokens, "
            "so their predictions cannot be compared; choose models with the same tokenizer"
        )


def log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted = logits.astype(np.float64) - logits.max(axis=-1, keepdims=True)
    logs: NDArray[np.float64] = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return logs
