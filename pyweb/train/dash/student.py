"""Chooses the prior's constants that bring a layer's routed output nearest to its dense one.

A router's block scores, and the gradient of their cross-entropy with the layer's own attention.

Trains one layer's router with Adam, starting from the layer's own projections.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pyweb.nn.ops.dash import read_set
from pyweb.train.dash.teacher import Layer, Lesson, Positions, Trace, attention, reach, routed
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import Floats


class RouterWeights(NamedTuple):
    """The weights that are learned, or a gradient with respect to them."""

    q_proj: Floats
    k_proj: Floats
    q_norm: Floats
    k_norm: Floats
    head_cls: Floats


def turns(dash: DashConfig, length: int) -> Floats:
    """`[cos or sin, position, pair]`"""
    angles = np.arange(length)[:, None] * dash.theta ** (-np.arange(0, dash.width, 2) / dash.width)
    return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


class _Index:
    """Index queries or keys: projected, normalized and rotated."""

    def __init__(self, x: Floats, proj: Floats, norm: Floats, turns: Floats, eps: float) -> None:
        self._x, self._gain, (self._cos, self._sin) = x, 1 + norm, turns
        projected = x @ proj.T
        self._shrink = (np.mean(projected * projected, axis=1, keepdims=True) + eps) ** -0.5
        self._unit = projected * self._shrink
        self.vectors = _rotate(self._unit * self._gain, self._cos, self._sin)

    def backward(self, d_vectors: Floats) -> tuple[Floats, Floats]:
        """The gradients of the projection and of the norm's weight."""
        d_scaled = _rotate(d_vectors, self._cos, -self._sin)
        d_unit = d_scaled * self._gain
        d_projected = (d_unit - self._unit * np.mean(d_unit * self._unit, axis=1, keepdims=True)) * self._shrink
        return d_projected.T @ self._x, np.sum(d_scaled * self._unit, axis=0)


class Scoring:
    """One pass of a router over a lesson. `scores` is `[queries, blocks]`, and -inf where a block is no candidate."""

    def __init__(self, dash: DashConfig, router: RouterWeights, lesson: Lesson, turns: Floats) -> None:
        length, first = len(lesson.x), len(lesson.x) - len(lesson.mass)
        self._router, self._mass, self._scale = router, lesson.mass, dash.width**-0.5
        self._queries = _Index(lesson.x[first:], router.q_proj, router.q_norm, turns[:, first:], dash.eps)
        self._keys = _Index(lesson.x, router.k_proj, router.k_norm, turns, dash.eps)
        self.queries = self._queries.vectors
        self._blocks = self._keys.vectors.reshape(-1, dash.block, dash.width)
        self._shares = _softmax(self._blocks @ router.head_cls * self._scale)
        self.summaries = (self._shares[:, None] @ self._blocks)[:, 0]
        candidates = routed(dash, np.arange(first, length), np.arange(0, length, dash.block))
        self.scores: Floats = np.where(candidates, self.queries @ self.summaries.T * self._scale, -np.inf)

    def gradient(self) -> RouterWeights:
        """Of `-sum(mass * log(softmax(scores))) / sum(mass)`: a query counts by how much it has to lose."""
        d_scores = _softmax(self.scores) * self._mass.sum(axis=1, keepdims=True) - self._mass
        d_scores *= self._scale / self._mass.sum()
        d_summaries = d_scores.T @ self.queries
        d_shares = (self._blocks @ d_summaries[..., None])[..., 0]
        d_logits = self._shares * (d_shares - np.sum(d_shares * self._shares, axis=1, keepdims=True)) * self._scale
        d_keys = self._shares[..., None] * d_summaries[:, None] + d_logits[..., None] * self._router.head_cls
        d_q_proj, d_q_norm = self._queries.backward(d_scores @ self.summaries)
        d_k_proj, d_k_norm = self._keys.backward(d_keys.reshape(self._keys.vectors.shape))
        return RouterWeights(d_q_proj, d_k_proj, d_q_norm, d_k_norm, d_logits.ravel() @ self._keys.vectors)


def _rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    first, second = np.split(x, 2, axis=1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=1)


def _softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    shares: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return shares


PROJECTION_RATE = 0.3
"""Relative to the size that a projection's entries start with."""
VECTOR_RATE = 0.03
WHITENING = 0.2
"""The power of the inputs' second moments that is divided out. A few channels are far louder than the others."""
WIDEST_GAP = 32_768
_MOMENTUM, _MEMORY = 0.9, 0.99


def train(
    dash: DashConfig, layer: Layer, lessons: Sequence[Lesson], epochs: int, on_step: Callable[[], object]
) -> RouterWeights:
    length = len(lessons[0].x)
    random, angles = np.random.default_rng(0), turns(dash, length + WIDEST_GAP)
    moments = np.mean([each.x.T @ each.x / length for each in lessons], axis=0, dtype=np.float64)
    energy, axes = np.linalg.eigh(moments)
    energy = energy.clip(0) + 0.01 * energy.mean() + 1e-20
    router = _start(dash, layer.affinity(slice(dash.window, length)), energy, axes, random)

    # Adam works along the inputs' principal axes, where a step of one size suits every direction.
    gains = energy**-WHITENING
    basis = (axes * gains / np.sqrt(np.sum(energy * gains**2))).astype(np.float32)
    means, squares = ([np.zeros_like(each) for each in router] for _ in range(2))
    order = np.concatenate([random.permutation(len(lessons)) for _ in range(epochs)])
    for step, index in enumerate(order, 1):
        rate = min(step / 10, 1 - (step - 1) / len(order)) * (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
        lesson, positions = _with_gap(dash, lessons[index], random)
        gradient = Scoring(dash, router, lesson, angles[:, positions]).gradient()
        for weight, slope, mean, square in zip(router, gradient, means, squares, strict=True):
            slope = slope @ basis if weight.ndim == 2 else slope
            mean += (1 - _MOMENTUM) * (slope - mean)
            square += (1 - _MEMORY) * (slope * slope - square)
            move = rate * mean / (np.sqrt(square) + 1e-12)
            weight -= PROJECTION_RATE * move @ basis.T if weight.ndim == 2 else VECTOR_RATE * move
        on_step()
    return router


def _with_gap(dash: DashConfig, lesson: Lesson, random: np.random.Generator) -> tuple[Lesson, Positions]:
    """Moves a window's start far into the past, or a router would learn nothing of distances longer than a window.

    The queries just after the gap are left out, since their attention depends on how near the start was.
    """
    length, first, near = len(lesson.x), reach(dash), 2 * reach(dash)
    cut = dash.block * int(random.integers((length - near) // dash.block))
    gap = int(WIDEST_GAP * random.random() ** 2)  # most are short
    mass = lesson.mass.copy()
    mass[max(cut - first, 0) : cut + near - first] = 0
    return Lesson(lesson.x, mass), np.arange(length) + gap * (np.arange(length) >= cut)


def _start(
    dash: DashConfig, affinity: Floats, energy: Floats, axes: Floats, random: np.random.Generator
) -> RouterWeights:
    """The affinity's best approximation on these inputs, its strongest parts in the channels that turn slowest."""
    half, hidden = dash.width // 2, len(energy)
    colour, whiten = axes * energy**0.5, axes * energy**-0.5
    left, strengths, right = np.linalg.svd(colour.T @ affinity @ colour)
    channels = np.arange(dash.width).reshape(2, half).T.ravel()[::-1][:hidden]
    sizes = np.sqrt(strengths[: len(channels), None] / (strengths[: len(channels)].mean() + 1e-20))

    def projection(directions: Floats) -> Floats:
        rows = random.normal(0, 0.1 * hidden**-0.5, (dash.width, hidden))  # a channel of zeros would never learn
        rows[channels] += directions[: len(channels)] * sizes
        return np.asarray(rows @ whiten.T, np.float32)

    return RouterWeights(projection(left.T), projection(right), *np.zeros((3, dash.width), np.float32))


SCALES = (0.25, 0.5, 1.0, 2.0)
FLOORS = (1e-1, 1e-2, 1e-3)
SIGMAS = (1e4, 64.0, 32.0, 16.0, 8.0, 4.0, 2.0)
"""The first is as good as no prior, which may well suit a model that was trained without one."""
_QUERIES = 256


def fit_constants(dash: DashConfig, trace: Trace, scoring: Scoring) -> Floats:
    """`idx_scale`, `floor` and `sigma`. None of them changes which blocks are chosen."""
    length, first, heads = len(trace.x), reach(dash), trace.layer.heads
    positions = np.unique(np.linspace(first, length - 1, _QUERIES).astype(np.intp))

    def read_sets(scale: float, floor: float) -> Floats:
        constants = np.array([scale, floor, 1], np.float32)
        sets = [read_set(dash, scoring.queries[t - first], scoring.summaries, int(t), constants) for t in positions]
        return np.stack(sets)[:, dash.sink_blocks :]

    # With a last channel of ones, each weighted sum of values comes with the sum of its weights.
    values = np.pad(trace.v, ((0, 0), (0, 0), (0, 1)), constant_values=1).transpose(1, 0, 2).repeat(heads.group, 0)
    weights, optional = attention(trace, positions, length), routed(dash, positions, np.arange(length))
    dense, always = (weights @ values)[..., :-1], (weights * ~optional) @ values
    weights *= optional
    rows = read_sets(1, 1)[..., :1].astype(np.intp) * dash.block + np.arange(dash.block)
    chosen = np.stack([weights[:, i][:, each[:, None]] @ values[:, each] for i, each in enumerate(rows)], axis=1)

    errors = {}
    for scale, floor in itertools.product(SCALES, FLOORS):
        priors = read_sets(scale, floor)[..., 1]
        for sigma in SIGMAS:
            sums = always + np.einsum("qb,hqbw->hqw", np.exp(priors / sigma), chosen[..., 0, :])
            errors[scale, floor, sigma] = float(np.sum((sums[..., :-1] / sums[..., -1:] - dense) ** 2))
    return np.array(min(errors, key=errors.__getitem__), np.float32)
