"""Picks Whisper's next tokens on the GPU, under its rules for timestamps, so that decoding can run ahead.

A segment is a timestamp, some text, and a later timestamp. After it comes another segment, or the end. Wherever all
timestamps together are likelier than the best other token, a timestamp is picked.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyweb.nn import wgsl
from pyweb.nn.graph import Tensor, Value
from pyweb.nn.ops.sampler import NOT_FINITE
from pyweb.nn.step import Step, live_rows
from pyweb.weights.formats import Floats

ALLOWED = wgsl.struct(
    "Allowed", [("first_text", "<u4"), ("first_time", "<u4"), ("stop_time", "<u4"), ("temperature", "<f4")]
)
"""What a row may pick: the tokens from `first_text` up to the timestamps, and a range of those."""
PICKED = wgsl.struct("Picked", [("token", "<u4"), ("logprob", "<f4")])
_NOISE_FACTORS = (0x7FEB352D, 0x846CA68B)
wgsl.share(NOISE_FACTORS=_NOISE_FACTORS)


def pick_timed(logits: Value, suppressed: Tensor, allowed: Tensor, picked: Tensor, end: int, first_time: int) -> None:
    """Stores each row's token in `picked[position, row]`, and advances the row and what it is `allowed`.

    The tokens are the text's, then `end` and the other special ones, and from `first_time` on the timestamps.
    """
    graph = logits.graph
    if graph.on_cpu:
        graph.compute(None, pick_timed_reference, graph.step, logits, suppressed, allowed, picked, end, first_time)
        return
    tensors = {"logits": logits, "suppressed": suppressed, "allowed": allowed, "picked": picked}
    tokens = {"vocabulary": logits.width, "end": end, "first_time": first_time, "seats": picked.shape[1]}
    threads = 4 if graph.gpu.kind == "software" else 256
    graph.launch("pick_timed", (logits.rows,), tensors, "a workgroup a row", threads=threads, **tokens)


def pick_timed_reference(
    step: Step,
    logits: Floats,
    suppressed: NDArray[np.uint32],
    allowed: NDArray[Any],
    picked: NDArray[Any],
    end: int,
    first_time: int,
) -> None:
    rows, vocabulary = live_rows(step), logits.shape[1]
    for index, (row, own) in enumerate(zip(rows, logits, strict=True)):
        first_text, earliest, stop_time, temperature = allowed[index].item()
        position, scores = int(row["position"]), np.where(suppressed == 0, own, -np.inf)
        scores[:first_text] = scores[first_time:earliest] = scores[max(stop_time, first_time) :] = -np.inf
        if np.logaddexp.reduce(scores[first_time:]) > scores[:first_time].max():
            scores[:first_time] = -np.inf
        noisy = scores + temperature * _noise(position, vocabulary) if temperature else scores
        token = int(noisy.argmax()) if scores.max() > -np.inf else end
        logprob = own[token] - scores.max() - np.log(np.exp(scores - scores.max()).sum())
        picked[position, index] = token if np.isfinite(own).all() else NOT_FINITE, logprob

        if token < first_time:  # Text, which more text or a closing timestamp may follow.
            allowed[index] = 0, earliest + (first_text == end), vocabulary, temperature
        elif first_text == 0:  # It closes a segment, so no text may follow.
            allowed[index] = end, token, vocabulary, temperature
        else:  # It opens a segment, so text must follow.
            allowed[index] = 0, token + 1, 0, temperature
        row["token"], row["position"], row["visible"] = token, position + 1, position + 2


def _noise(position: int, vocabulary: int) -> NDArray[np.float64]:
    """Gumbel noise for each token, which makes the best score a draw from the softmax."""
    bits = np.arange(position * vocabulary, (position + 1) * vocabulary, dtype=np.uint32)
    for factor in _NOISE_FACTORS:
        bits = (bits ^ bits >> 16) * np.uint32(factor)
    noise: NDArray[np.float64] = -np.log(-np.log(((bits >> 16) + 0.5) / 65536))
    return noise
