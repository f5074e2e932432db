"""Perplexity, and the KL divergence of a model from a reference model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyweb.errors import BadArgument
from pyweb.model import Model
from pyweb.results import Progress, no_progress
from pyweb.train.corpus import Windows
from pyweb.weights.formats import Floats

_LOGIT_ROWS = 128  # Logits are fetched in chunks, so that memory does not grow with the window.


@dataclass(frozen=True)
class Quality:
    """`kl` is the mean of KL(reference ‖ model) in nats. `tokens` counts the tokens that were predicted."""

    perplexity: float
    kl: float | None
    top_token_agreement: float | None
    tokens: int


async def measure(
    model: Model,
    text: str,
    window: int,
    reference: Model | None = None,
    max_tokens: int | None = None,
    progress: Progress = no_progress,
) -> Quality:
    """Evaluates `model` on a text that is cut into windows of `window` tokens."""
    windows = Windows(model.tokenizer, text, window, max_tokens)
    if reference and windows != Windows(reference.tokenizer, text, window, max_tokens):
        raise BadArgument(
            f"{model.info.name} and {reference.info.name} cut the text into different tokens, "
            "so their predictions cannot be compared; choose models with the same tokenizer"
        )
    return await evaluate(model, reference, windows, slice(0, -1), progress)


async def evaluate(
    model: Model,
    reference: Model | None,
    windows: Windows | Sequence[Sequence[int]],
    positions: slice,
    progress: Progress = no_progress,
) -> Quality:
    """Averages over the logits at `positions` of every window. Without a reference there is only the perplexity."""
    total = sum(len(tokens[positions]) for tokens in windows)
    if not total:
        raise BadArgument("the text is too short to predict a token; give at least two tokens")
    loss, kl, agreeing, predicted, done = 0.0, 0.0, 0, 0, 0
    progress("measure", done, total)
    for tokens in windows:
        first, stop, _ = positions.indices(len(tokens))
        for start in range(first, stop, _LOGIT_ROWS):
            end = min(start + _LOGIT_ROWS, stop)
            logits, targets = await model.logits(tokens[:end], last=end - start), tokens[start + 1 : end + 1]
            loss -= sum(_log_softmax(logits[row])[target] for row, target in enumerate(targets))
            if reference:
                for row, expected in zip(logits, await reference.logits(tokens[:end], last=end - start), strict=True):
                    shared = min(len(row), len(expected))  # The two vocabularies may be padded differently.
                    log_q, log_p = _log_softmax(row[:shared]), _log_softmax(expected[:shared])
                    kl += float(np.sum(np.exp(log_p) * (log_p - log_q)))
                    agreeing += int(log_q.argmax() == log_p.argmax())
            predicted, done = predicted + len(targets), done + len(logits)
            progress("measure", done, total)

    if loss / predicted > math.log(np.finfo(float).max):
        raise BadArgument(f"the perplexity of {model.info.name} is too large for a number; check its weights")
    mean_kl, agreement = (kl / total, agreeing / total) if reference else (None, None)
    return Quality(math.exp(loss / predicted), mean_kl, agreement, predicted)


def _log_softmax(logits: Floats) -> NDArray[np.float64]:
    shifted: NDArray[np.float64] = logits.astype(np.float64) - logits.max()
    return shifted - float(np.log(np.exp(shifted).sum()))
