"""The student: one layer's DASH router, trained in NumPy to predict which blocks the dense attention goes to."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pyweb.nn.ops.dash import read_set
from pyweb.train.dash.teacher import Activations, AttentionLayer, Example, attention, routable
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import Floats

_PROJECTION_RATE = 0.3  # This learning rate is relative to the initial size of a projection's entries.
_VECTOR_RATE = 0.03
_BETA1, _BETA2 = 0.9, 0.99
_WHITENING = 0.2  # A few input channels are outliers, so steps are divided by the variances to this power.

# The grid that `fit_constants` searches. The first sigma turns the prior off, which may suit a model trained dense.
_SCALES = (0.25, 0.5, 1.0, 2.0)
_FLOORS = (1e-1, 1e-2, 1e-3)
_SIGMAS = (1e4, 64.0, 32.0, 16.0, 8.0, 4.0, 2.0)
_SEARCH_QUERIES = 256


class RouterWeights(NamedTuple):
    """A router's trained weights, or their gradients."""

    q_proj: Floats
    k_proj: Floats
    q_norm: Floats
    k_norm: Floats
    head_cls: Floats


def train(
    dash: DashConfig, layer: AttentionLayer, examples: Sequence[Example], epochs: int, on_step: Callable[[], object]
) -> RouterWeights:
    """Trains with Adam, one window a step. The learning rate has ten steps of warm-up, and then decays linearly."""
    length = len(examples[0].x)
    random, rope = np.random.default_rng(0), rope_table(dash, length)
    moments = np.mean([each.x.T @ each.x / length for each in examples], axis=0, dtype=np.float64)
    variances, axes = np.linalg.eigh(moments)
    variances = variances.clip(0) + 0.01 * variances.mean() + 1e-20
    router = _initial_weights(dash, layer.affinity(slice(dash.window, length)), variances, axes, random)

    # Adam works along the inputs' principal axes, where a step of one size suits every direction.
    gains = variances**-_WHITENING
    basis = (axes * gains / np.sqrt(np.sum(variances * gains**2))).astype(np.float32)
    means, squares = ([np.zeros_like(each) for each in router] for _ in range(2))
    order = np.concatenate([random.permutation(len(examples)) for _ in range(epochs)])
    for step, index in enumerate(order, 1):
        rate = min(step / 10, 1 - (step - 1) / len(order)) * (1 - _BETA2**step) ** 0.5 / (1 - _BETA1**step)
        gradient = RouterPass(dash, router, examples[index], rope).gradient()
        for weight, grad, mean, square in zip(router, gradient, means, squares, strict=True):
            grad = grad @ basis if weight.ndim == 2 else grad
            mean += (1 - _BETA1) * (grad - mean)
            square += (1 - _BETA2) * (grad * grad - square)
            move = rate * mean / (np.sqrt(square) + 1e-12)
            weight -= _PROJECTION_RATE * move @ basis.T if weight.ndim == 2 else _VECTOR_RATE * move
        on_step()
    return router


def _initial_weights(
    dash: DashConfig, affinity: Floats, variances: Floats, axes: Floats, random: np.random.Generator
) -> RouterWeights:
    """A low-rank SVD of the layer's affinity, with the largest components in the channels that RoPE rotates slowest."""
    half, hidden = dash.width // 2, len(variances)
    colour, whiten = axes * variances**0.5, axes * variances**-0.5
    left, singular, right = np.linalg.svd(colour.T @ affinity @ colour)
    channels = np.arange(dash.width).reshape(2, half).T.ravel()[::-1][:hidden]
    sizes = np.sqrt(singular[: len(channels), None] / (singular[: len(channels)].mean() + 1e-20))

    def projection(directions: Floats) -> Floats:
        rows = random.normal(0, 0.1 * hidden**-0.5, (dash.width, hidden))  # An all-zero channel would never learn.
        rows[channels] += directions[: len(channels)] * sizes
        return np.asarray(rows @ whiten.T, np.float32)

    return RouterWeights(projection(left.T), projection(right), *np.zeros((3, dash.width), np.float32))


def fit_constants(dash: DashConfig, activations: Activations, forward: "RouterPass") -> Floats:
    """Searches for the prior's `idx_scale`, `floor` and `sigma` that bring the layer's output nearest to the dense one.

    The prior is a bias on the attention scores of each chosen block, so it does not change which blocks are chosen.
    """
    length, first, heads = len(activations.x), dash.rows_read, activations.layer.heads
    positions = np.unique(np.linspace(first, length - 1, _SEARCH_QUERIES).astype(np.intp))

    def read_sets(scale: float, floor: float) -> Floats:
        constants = np.array([scale, floor, 1], np.float32)
        sets = [read_set(dash, forward.queries[t - first], forward.summaries, int(t), constants) for t in positions]
        return np.stack(sets)[:, dash.sink_blocks :]

    # An extra channel of ones in V makes each weighted sum carry its softmax denominator.
    values = np.pad(activations.v, ((0, 0), (0, 0), (0, 1)), constant_values=1)
    values = values.transpose(1, 0, 2).repeat(heads.group, 0)
    weights, optional = attention(activations, positions, length), routable(dash, positions, np.arange(length))
    dense, always = (weights @ values)[..., :-1], (weights * ~optional) @ values
    weights *= optional
    rows = read_sets(1, 1)[..., :1].astype(np.intp) * dash.block + np.arange(dash.block)
    chosen = np.stack([weights[:, i][:, each[:, None]] @ values[:, each] for i, each in enumerate(rows)], axis=1)

    errors = {}
    for scale, floor in itertools.product(_SCALES, _FLOORS):
        priors = read_sets(scale, floor)[..., 1]
        for sigma in _SIGMAS:
            sums = always + np.einsum("qb,hqbw->hqw", np.exp(priors / sigma), chosen[..., 0, :])
            errors[scale, floor, sigma] = float(np.sum((sums[..., :-1] / sums[..., -1:] - dense) ** 2))
    return np.array(min(errors, key=errors.__getitem__), np.float32)


class RouterPass:
    """A router's forward pass. `scores` is `[queries, blocks]`, and -inf where a block is not routable."""

    def __init__(self, dash: DashConfig, router: RouterWeights, example: Example, rope: Floats) -> None:
        length, first = len(example.x), len(example.x) - len(example.mass)
        self._router, self._mass, self._scale = router, example.mass, dash.width**-0.5
        self._queries = _Index(example.x[first:], router.q_proj, router.q_norm, rope[:, first:], dash.eps)
        self._keys = _Index(example.x, router.k_proj, router.k_norm, rope, dash.eps)
        self.queries = self._queries.vectors
        self._blocks = self._keys.vectors.reshape(-1, dash.block, dash.width)
        self._pooling = _softmax(self._blocks @ router.head_cls * self._scale)
        self.summaries = (self._pooling[:, None] @ self._blocks)[:, 0]
        candidates = routable(dash, np.arange(first, length), np.arange(0, length, dash.block))
        self.scores: Floats = np.where(candidates, self.queries @ self.summaries.T * self._scale, -np.inf)

    def gradient(self) -> RouterWeights:
        """The loss is `-sum(mass * log(softmax(scores))) / sum(mass)`, so a query counts by its routable attention."""
        d_scores = _softmax(self.scores) * self._mass.sum(axis=1, keepdims=True) - self._mass
        d_scores *= self._scale / self._mass.sum()
        d_summaries = d_scores.T @ self.queries
        d_pooling = (self._blocks @ d_summaries[..., None])[..., 0]
        d_logits = self._pooling * (d_pooling - np.sum(d_pooling * self._pooling, axis=1, keepdims=True)) * self._scale
        d_keys = self._pooling[..., None] * d_summaries[:, None] + d_logits[..., None] * self._router.head_cls
        d_q_proj, d_q_norm = self._queries.backward(d_scores @ self.summaries)
        d_k_proj, d_k_norm = self._keys.backward(d_keys.reshape(self._keys.vectors.shape))
        return RouterWeights(d_q_proj, d_k_proj, d_q_norm, d_k_norm, d_logits.ravel() @ self._keys.vectors)


class _Index:
    """Index queries or keys: projected, normalized and rotated."""

    def __init__(self, x: Floats, proj: Floats, norm: Floats, rope: Floats, eps: float) -> None:
        self._x, self._gain, (self._cos, self._sin) = x, 1 + norm, rope
        projected = x @ proj.T
        self._inverse_rms = (np.mean(projected * projected, axis=1, keepdims=True) + eps) ** -0.5
        self._unit = projected * self._inverse_rms
        self.vectors = _rotate(self._unit * self._gain, self._cos, self._sin)

    def backward(self, d_vectors: Floats) -> tuple[Floats, Floats]:
        """Returns the gradients of the projection and of the norm's weight."""
        d_scaled = _rotate(d_vectors, self._cos, -self._sin)
        d_unit = d_scaled * self._gain
        d_projected = (d_unit - self._unit * np.mean(d_unit * self._unit, axis=1, keepdims=True)) * self._inverse_rms
        return d_projected.T @ self._x, np.sum(d_scaled * self._unit, axis=0)


def rope_table(dash: DashConfig, length: int) -> Floats:
    """The RoPE table of the index queries and keys, `[cos or sin, position, pair]`."""
    angles = np.arange(length)[:, None] * dash.theta ** (-np.arange(0, dash.width, 2) / dash.width)
    return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def _rotate(x: Floats, cos: Floats, sin: Floats) -> Floats:
    first, second = np.split(x, 2, axis=1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=1)


def _softmax(logits: Floats) -> Floats:
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: Floats = weights / weights.sum(axis=-1, keepdims=True)
    return probabilities
