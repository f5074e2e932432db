"""Trains one layer's router with Adam, starting from the layer's own projections."""

from collections.abc import Callable, Sequence

import numpy as np

from pyweb.fitting.dense import Layer
from pyweb.fitting.student import RouterWeights, Scoring, turns
from pyweb.fitting.teacher import Lesson, Positions, reach
from pyweb.weights.formats import Floats
from pyweb.weights.routing import DashConfig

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
