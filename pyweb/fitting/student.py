"""A router's block scores, and the gradient of their cross-entropy with the layer's own attention."""

from typing import NamedTuple

import numpy as np

from pyweb.fitting.teacher import Lesson, routed
from pyweb.weights.formats import Floats
from pyweb.weights.routing import DashConfig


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
