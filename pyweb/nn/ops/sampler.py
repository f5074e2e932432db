"""Samples a token for each row on the device, and appends it to the row's sequence there.

Filters only decide a lowest score that stays in; the draw is the largest `score / temperature + Gumbel noise`.
That needs no sort, is exact over the whole vocabulary, and changes only on a near tie when the logits round otherwise.
The noise depends on the seed and on the token's index in the reply, so neither batching nor drafts change a reply.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyweb.nn import wgsl
from pyweb.nn.graph import Tensor, Value, Workspace, ceil_div
from pyweb.nn.step import MAX_SEQUENCES, Step, live_rows, sequences_of
from pyweb.weights.formats import Floats

NOT_FINITE = 0xFFFF_FFFF
"""Stands in for the token when a logit is infinite or not a number."""
REJECTED = 0xFFFF_FFFE
"""Stands in for the token of a row whose draft was wrong."""
MAX_BIASES = 1024
MAX_LOGPROBS = 20
RESULT_WORDS = 4096
"""The size of `Sampler.results`, which holds the results of all the steps of one submit."""

MASK_SLOTS = 256
MASK_EDGES = 16

Words = NDArray[np.uint32]
Mask = bytes | int
"""A bit for each token that may be chosen, or the only such token."""

_FLOATS = "inverse_temperature", "top_p", "log_min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"
_INTEGERS = "greedy", "top_k", "seed_low", "seed_high", "prompt_length", "top_logprobs", "biases"
_SETTINGS = wgsl.struct(
    "Settings",
    [
        *((name, "<f4") for name in _FLOATS),
        *((name, "<u4") for name in _INTEGERS),
        ("biased_tokens", "<u4", MAX_BIASES),
        ("bias_values", "<f4", MAX_BIASES),
    ],
)
_BINS = 2048
_HISTOGRAM_WORDS = _BINS + 4
_MIX = (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35)
wgsl.share(NOT_FINITE=NOT_FINITE, REJECTED=REJECTED, BINS=_BINS, HISTOGRAM_WORDS=_HISTOGRAM_WORDS, MIX=_MIX)
wgsl.share(MAX_SEQUENCES=MAX_SEQUENCES, MASK_EDGES=MASK_EDGES)
wgsl.share(IN_PROMPT=1 << 20)  # a bit of a token's tally; see shaders/sample_scan.wgsl


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    seed: int = 0
    logprobs: int | None = None
    """How many alternatives to report with each token's log-probability, or None for no log-probabilities."""


class Stages(NamedTuple):
    """The kernels that a sampling program needs. It can serve any sequence that needs no others."""

    penalties: bool = False
    top_k: bool = False
    top_p: bool = False
    draws: bool = False
    logprobs: bool = False

    @classmethod
    def of(cls, samplings: Iterable[Sampling]) -> "Stages":
        def needs(each: Sampling) -> tuple[bool, ...]:
            penalties = (
                each.repetition_penalty != 1 or each.presence_penalty or each.frequency_penalty or each.logit_bias
            )
            draws = each.temperature > 0
            return bool(penalties), draws and each.top_k > 0, draws and each.top_p < 1, draws, each.logprobs is not None

        return cls(*map(any, zip(*map(needs, samplings), strict=True)))

    @property
    def result_words(self) -> int:
        """A row's result is its token. With logprobs, its log-probability follows, then each alternative's pair."""
        return 2 + 2 * MAX_LOGPROBS if self.logprobs else 1


class Sampler:
    """The sampler's state on the device, for every seat. Only the first `vocabulary` logits can be chosen."""

    def __init__(self, workspace: Workspace, vocabulary: int, slots: int) -> None:
        self.vocabulary, self._workspace, self._device = vocabulary, workspace, workspace.device
        self.settings = workspace.allocate(Tensor((MAX_SEQUENCES,), _SETTINGS))
        self.history = workspace.allocate(Tensor((slots,), np.uint32))
        """Each sequence's tokens, by slot."""
        self.lengths = workspace.allocate(Tensor((MAX_SEQUENCES,), np.uint32))
        self._mask_words = ceil_div(vocabulary, 32)
        self.masks = workspace.allocate(
            Tensor((MAX_SEQUENCES + MASK_SLOTS * (2 * MASK_EDGES + self._mask_words),), np.uint32)
        )
        """First each seat's mask slot. Then each slot's edges (a token and the next slot) and a bit for each token."""
        self.results = workspace.allocate(Tensor((RESULT_WORDS,), np.uint32))
        self._tallies = Tensor((0, vocabulary), np.uint32)
        self.store_mask(0, b"\xff" * 4 * self._mask_words, {})

    def start(self, seat: int, sampling: Sampling, prompt_length: int) -> None:
        """Gives a seat its settings, with no mask."""
        settings, greedy, biases = np.zeros((), _SETTINGS), sampling.temperature == 0, dict(sampling.logit_bias)
        seed_high, seed_low = divmod(sampling.seed % (1 << 64), 1 << 32)
        values = {
            "inverse_temperature": 1.0 if greedy else min(1 / sampling.temperature, 1e20),
            "top_p": 1.0 if greedy else sampling.top_p,
            "log_min_p": math.log(sampling.min_p) if sampling.min_p else -3e38,
            "repetition_penalty": sampling.repetition_penalty,
            "presence_penalty": sampling.presence_penalty,
            "frequency_penalty": sampling.frequency_penalty,
            "greedy": greedy,
            "top_k": 0 if greedy else min(sampling.top_k, self.vocabulary),
            "seed_low": seed_low,
            "seed_high": seed_high,
            "prompt_length": prompt_length,
            "top_logprobs": min(sampling.logprobs or 0, self.vocabulary),
            "biases": len(biases),
        }
        for name, value in values.items():
            settings[name] = value
        settings["biased_tokens"][: len(biases)] = [*biases]
        settings["bias_values"][: len(biases)] = [*biases.values()]
        self._device.write(self.settings.buffer, seat * _SETTINGS.itemsize, settings.tobytes())
        self.use_mask(seat, 0)

    def store_mask(self, slot: int, mask: Mask, edges: Mapping[int, int]) -> None:
        """A seat that samples one of the tokens of `edges` under this mask goes on to that token's slot."""
        pairs = np.array([*edges.items(), *[(REJECTED, 0)] * (MASK_EDGES - len(edges))], np.uint32)
        data = pairs.tobytes() + (
            mask if isinstance(mask, bytes) else (1 << mask).to_bytes(4 * self._mask_words, "little")
        )
        self._device.write(self.masks.buffer, 4 * MAX_SEQUENCES + slot * len(data), data)

    def use_mask(self, seat: int, slot: int) -> None:
        self._device.write(self.masks.buffer, 4 * seat, slot.to_bytes(4, "little"))

    def remember(self, slot: int, tokens: Sequence[int]) -> None:
        """Writes tokens that the device did not sample into the history, for the penalties and the drafts."""
        self._device.write(self.history.buffer, slot * 4, np.array(tokens, np.uint32).tobytes())

    def tallies(self, rows: int) -> Tensor:
        """Scratch memory for the penalties, which is all zeros between steps."""
        self._workspace.enlarge(self._tallies, rows)
        return self._tallies


def sample(logits: Value, sampler: Sampler, stages: Stages) -> None:
    graph, rows, vocabulary = logits.graph, logits.rows, sampler.vocabulary
    assert logits.width >= vocabulary
    state = {name: getattr(sampler, name) for name in ("settings", "masks", "history", "lengths", "results")}
    if graph.on_cpu:
        graph.compute(None, sample_reference, logits, vocabulary, stages, graph.step, *state.values())
        return

    threads = 16 if graph.gpu.kind == "software" else 256
    blocks = min(ceil_div(vocabulary, threads * 4), threads, 256 if rows <= 4 else 32)
    # A filter's threshold is found by radix select: three histograms, each over the next bits of the scores.
    filters = [name for name in ("top_k", "top_p") if getattr(stages, name)]
    levels = tuple((name, shift, bits) for name in filters for shift, bits in ((21, 11), (10, 11), (0, 10)))
    histograms = {level: graph.value(rows, _HISTOGRAM_WORDS) for level in range(len(levels))}
    tensors = state | {"logits": logits, "scores": graph.value(rows, vocabulary)}
    tensors |= {"block_bests": graph.value(rows, blocks, 4), "draws": graph.value(rows, blocks, 4)}
    shape = {"vocabulary": vocabulary, "threads": threads, "blocks": blocks, "logits_width": logits.width}

    def launch(kernel: str, grid: tuple[int, ...], level: int | None = None, sums_mass: bool = False) -> None:
        """A kernel at a `level` of the search fills that level's histogram, and clears the next one's."""
        names = () if level is None else ("previous", "histogram", "next")
        around = {name: histograms.get((level or 0) + i) for i, name in enumerate(names, -1)}
        search = {"levels": levels, "level": level, "clears": around.get("next") is not None, "sums_mass": sums_mass}
        options = {"penalties": stages.penalties, "result_words": stages.result_words}
        graph.launch(kernel, grid, tensors | around, f"{blocks} blocks of the vocabulary", **shape, **search, **options)

    if stages.penalties:
        tensors["tallies"] = sampler.tallies(rows)
        launch("sample_tally", (rows,))
    launch("sample_scan", (blocks, rows), -1, stages.top_p)
    for level in range(len(levels)):
        launch("sample_narrow", (blocks, rows), level, stages.top_p)
    if stages.draws:
        launch("sample_draw", (blocks, rows), len(levels))
        tensors["block_bests"] = tensors["draws"]
    launch("sample_pick", (min(rows, MAX_SEQUENCES),))
    if stages.logprobs:
        launch("sample_logprobs", (rows,), sums_mass=True)


def sample_reference(
    logits: Floats,
    vocabulary: int,
    stages: Stages,
    step: Step,
    settings: NDArray[np.void],
    masks: Words,
    history: Words,
    lengths: Words,
    results: Words,
) -> None:
    rows, words = live_rows(step), stages.result_words
    own_results = results[int(step["round"]) * len(rows) * words :][: len(rows) * words].reshape(-1, words)
    own_results[:, 0] = REJECTED
    for own in sequences_of(rows):
        token = None
        for index in range(own.start, own.stop):
            drafted, position, start, _, seat, *_ = rows[index].tolist()
            if token not in (None, drafted):
                break
            scores: NDArray[Any] = logits[index, :vocabulary]
            finite = np.isfinite(scores).all()
            if stages.penalties:
                scores = _penalized(scores, history[start : start + position + 1], settings[seat])
            edges, bits = np.split(masks[MAX_SEQUENCES:].reshape(MASK_SLOTS, -1)[masks[seat]], [2 * MASK_EDGES])
            scores = np.where(np.unpackbits(bits.view(np.uint8), count=vocabulary, bitorder="little"), scores, -np.inf)
            if finite and not settings[seat]["greedy"]:
                scores = _noisy(scores, settings[seat], position + 1 - int(settings[seat]["prompt_length"]))
            history[start + position + 1] = token = int(np.argmax(scores)) if finite else 0
            lengths[seat], own_results[index, 0] = position + 2, token if finite else NOT_FINITE
            masks[seat] = dict(edges.reshape(-1, 2).tolist()).get(token, masks[seat])
            if stages.logprobs:
                _write_logprobs(own_results[index], logits[index], vocabulary, token, settings[seat]["top_logprobs"])


def _penalized(logits: Floats, tokens: Words, settings: np.void) -> Floats:
    """The bias comes first and then the repetition penalty, as in Transformers; the other penalties are OpenAI's."""
    scores, biases, penalty = logits.copy(), settings["biases"], settings["repetition_penalty"]
    scores[settings["biased_tokens"][:biases]] += settings["bias_values"][:biases]
    seen = tokens[tokens < len(scores)]
    scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
    generated, counts = np.unique(tokens[settings["prompt_length"] :], return_counts=True)
    within = generated < len(scores)
    scores[generated[within]] -= counts[within] * settings["frequency_penalty"] + settings["presence_penalty"]
    return scores


def _noisy(scores: Floats, settings: np.void, index: int) -> NDArray[np.float64]:
    """The scores with their noise, and minus infinity for those that a filter removes, in Transformers' order."""
    gaps = (scores.astype(np.float64) - scores.max()) * settings["inverse_temperature"]
    kept = np.sort(gaps)[::-1]
    if settings["top_k"]:
        kept = kept[kept >= kept[settings["top_k"] - 1]]
    if settings["top_p"] < 1:
        mass = np.cumsum(np.exp(kept))
        kept = kept[: np.searchsorted(mass, settings["top_p"] * mass[-1]) + 1]

    stream = _mix(settings["seed_low"] + _mix(np.uint32(index) + _mix(settings["seed_high"].reshape(1))))
    bits = _mix(_mix(np.arange(len(scores), dtype=np.uint32) ^ stream) + _mix(stream))
    noise = -np.log(-np.log1p(-(bits + 0.5) / 2**32))
    return np.where(gaps >= max(kept[-1], settings["log_min_p"]), gaps + noise, -np.inf)


def _write_logprobs(result: Words, logits: Floats, vocabulary: int, token: int, count: int) -> None:
    logprobs = logits - np.logaddexp.reduce(logits, dtype=np.float64)
    best = np.argsort(-logits[:vocabulary], kind="stable")[:count]
    result[2::2][:count] = best
    result.view(np.float32)[1::2][: count + 1] = logprobs[[token, *best]]


def _mix(bits: NDArray[np.generic]) -> Words:
    """Hashes 32-bit integers, with the constants of MurmurHash3's finalizer."""
    mixed = bits.astype(np.uint32) + np.uint32(_MIX[0])
    mixed = (mixed ^ (mixed >> 16)) * np.uint32(_MIX[1])
    mixed = (mixed ^ (mixed >> 13)) * np.uint32(_MIX[2])
    mixed ^= mixed >> 16
    return mixed
