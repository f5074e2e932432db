"""Chooses the next token on the device, and writes the next step.

Filters only decide a lowest score that stays in; the draw is the largest `score / temperature + Gumbel noise`.
That needs no sort, is exact over the whole vocabulary, and changes only on a near tie when the logits round otherwise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyweb.nn import wgsl
from pyweb.nn.graph import Tensor, Value, Workspace, ceil_div
from pyweb.nn.step import Step, live_rows
from pyweb.weights.formats import Floats

RING = 64
"""The size of the ring buffer of sampled tokens: a reply's token number `i` is at `chosen[i % RING]`."""
NOT_FINITE = 0xFFFF_FFFF
"""Stands in for the token when a logit is infinite or not a number."""

Words = NDArray[np.uint32]

_SETTINGS = wgsl.struct(
    "Settings",
    [(name, "<f4") for name in ("inverse_temperature", "top_p", "log_min_p", "penalty")]
    + [(name, "<u4") for name in ("top_k", "seed_low", "seed_high", "index")],
)
_BINS = 2048
_MIX = (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35)
wgsl.share(NOT_FINITE=NOT_FINITE, BINS=_BINS, MIX=_MIX)


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int = 0

    @property
    def searches(self) -> tuple[str, ...] | None:
        """The filters whose thresholds must be searched for, or None for greedy decoding. It picks the program."""
        if self.temperature == 0:
            return None
        return ("top_k",) * (self.top_k > 0) + ("top_p",) * (self.top_p < 1)


class Sampler:
    """The sampler's state on the device. Only the first `vocabulary` logits can be chosen."""

    def __init__(self, workspace: Workspace, vocabulary: int) -> None:
        self.vocabulary = vocabulary
        self.settings = workspace.allocate(Tensor((), _SETTINGS))
        self.seen = workspace.allocate(Tensor((ceil_div(vocabulary, 32),), np.uint32))
        self.chosen = workspace.allocate(Tensor((RING,), np.uint32))
        self._everything = self._mask = b"\xff" * self.seen.nbytes
        self.allowed = workspace.allocate(Tensor(self.seen.shape, np.uint32), self._mask)
        self._device = workspace.device

    def allow(self, mask: bytes | None) -> None:
        """From now on, only the tokens whose bits are set can be chosen; or any, with None."""
        if (mask := mask or self._everything) is not self._mask:
            self._device.write(self.allowed.buffer, 0, mask)
            self._mask = mask

    def start(self, sampling: Sampling, history: Sequence[int], index: int) -> None:
        """Prepares to choose the reply's token number `index`, with the repetition penalty on `history`."""
        inverse_temperature = min(1 / sampling.temperature, 1e20) if sampling.temperature else 1.0
        log_min_p = math.log(sampling.min_p) if sampling.min_p else -3e38
        seed_high, seed_low = divmod(sampling.seed % (1 << 64), 1 << 32)
        top_k = min(sampling.top_k, self.vocabulary)
        values = (
            inverse_temperature,
            sampling.top_p,
            log_min_p,
            sampling.repetition_penalty,
            top_k,
            seed_low,
            seed_high,
            index,
        )
        self._device.write(self.settings.buffer, 0, np.array(values, _SETTINGS).tobytes())
        seen = np.zeros(self.seen.nbytes * 8, np.bool_)
        seen[list(history)] = True
        self._device.write(self.seen.buffer, 0, np.packbits(seen, bitorder="little").tobytes())


def sample(logits: Value, sampler: Sampler, searches: tuple[str, ...] | None) -> None:
    graph, vocabulary = logits.graph, sampler.vocabulary
    assert logits.rows == 1
    assert logits.width >= vocabulary
    state = {"settings": sampler.settings, "seen": sampler.seen, "allowed": sampler.allowed, "chosen": sampler.chosen}
    if graph.on_cpu:
        graph.compute(None, sample_reference, logits, vocabulary, searches, graph.step, *state.values())
        return

    threads = 16 if graph.gpu.kind == "software" else 256
    blocks = min(ceil_div(vocabulary, threads * 4), threads)
    # A filter's threshold is found by radix select: three histograms, each over the next bits of the scores.
    levels = tuple((search, shift, bits) for search in searches or () for shift, bits in ((21, 11), (10, 11), (0, 10)))
    histograms = {level: graph.value(_BINS + 4) for level in range(len(levels))}
    tensors = state | {"logits": logits, "scores": graph.value(vocabulary)}
    tensors |= {"leaders": graph.value(blocks, 4), "draws": graph.value(blocks, 4)}

    def launch(kernel: str, workgroups: int, level: int) -> None:
        around = {name: histograms.get(level + i) for i, name in enumerate(("previous", "histogram", "next"), -1)}
        shape = {"vocabulary": vocabulary, "threads": threads, "blocks": blocks, "clears": around["next"] is not None}
        why = f"{blocks} blocks of the vocabulary"
        graph.launch(kernel, (workgroups,), tensors | around, why, levels=levels, level=level, **shape)

    launch("sample_scan", blocks, level=-1)
    for level in range(len(levels)):
        launch("sample_narrow", blocks, level)
    if searches is not None:
        launch("sample_draw", blocks, len(levels))
        tensors["leaders"] = tensors["draws"]
    launch("sample_pick", 1, len(levels))


def sample_reference(
    logits: Floats,
    vocabulary: int,
    searches: tuple[str, ...] | None,
    step: Step,
    settings: NDArray[np.void],
    seen: Words,
    allowed: Words,
    chosen: Words,
) -> None:
    scores = logits[0, :vocabulary]
    penalized = np.where(scores < 0, scores * settings["penalty"], scores / settings["penalty"])
    scores = np.where(_bits(allowed, vocabulary), np.where(_bits(seen, vocabulary), penalized, scores), -np.inf)
    finite = bool(np.isfinite(logits[0, :vocabulary]).all())
    token = int(np.argmax(scores if searches is None else _noisy(scores, searches, settings))) if finite else 0

    chosen[settings["index"] % RING] = token if finite else NOT_FINITE
    seen[token // 32] |= 1 << token % 32
    settings["index"] += 1
    last = live_rows(step)[-1]
    step["rows"][0] = (token, last["position"] + 1, last["start"], last["position"] + 2)
    step["count"], step["taken"] = 1, 0


def _bits(words: Words, count: int) -> NDArray[np.bool_]:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(np.bool_)


def _noisy(scores: Floats, searches: tuple[str, ...], settings: NDArray[np.void]) -> NDArray[np.float64]:
    """The scores with their noise, and minus infinity for those that a filter removes, in Transformers' order."""
    gaps = (scores.astype(np.float64) - scores.max()) * settings["inverse_temperature"]
    kept = np.sort(gaps)[::-1]
    if "top_k" in searches:
        kept = kept[kept >= kept[settings["top_k"] - 1]]
    if "top_p" in searches:
        mass = np.cumsum(np.exp(kept))
        kept = kept[: np.searchsorted(mass, settings["top_p"] * mass[-1]) + 1]

    stream = _mix(settings["seed_low"] + _mix(settings["index"] + _mix(settings["seed_high"].reshape(1))))
    bits = _mix(_mix(np.arange(len(scores), dtype=np.uint32) ^ stream) + _mix(stream))
    noise = -np.log(-np.log1p(-(bits + 0.5) / 2**32))
    return np.where(gaps >= max(kept[-1], settings["log_min_p"]), gaps + noise, -np.inf)


def _mix(bits: NDArray[np.generic]) -> Words:
    """Hashes 32-bit integers, with the constants of MurmurHash3's finalizer."""
    mixed = bits.astype(np.uint32) + np.uint32(_MIX[0])
    mixed = (mixed ^ (mixed >> 16)) * np.uint32(_MIX[1])
    mixed = (mixed ^ (mixed >> 13)) * np.uint32(_MIX[2])
    mixed ^= mixed >> 16
    return mixed
