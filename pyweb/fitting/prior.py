"""Chooses the prior's constants that bring a layer's routed output nearest to its dense one."""

import itertools

import numpy as np

from pyweb.fitting.dense import Trace
from pyweb.fitting.student import Scoring
from pyweb.fitting.teacher import attention, reach, routed
from pyweb.ops.routing import read_set
from pyweb.weights.formats import Floats
from pyweb.weights.routing import DashConfig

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
