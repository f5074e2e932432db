"""Rounds a matrix to q4tp a column at a time, and makes up for each column's error in those still to come (GPTQ).

With `x` the inputs that the quantized network gives the matrix, and `drift` what its outputs already lack because of
earlier roundings, the aim is the least `|x @ (weights - rounded).T + drift|²`. Given `x.T @ x = R @ R.T` with `R` upper
triangular, that is `|R.T @ (weights - rounded).T + inv(R) @ x.T @ drift|²` and a constant. Row `k` of this involves
only the columns up to `k`, so each column in turn is rounded to bring its own row nearest to zero.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pyweb.weights.formats import GROUP, Floats, Planes
from pyweb.weights.quantize import Scales, grouped, nearest_levels

LOUDEST_TOKEN = 4.0
"""In median norms. A few tokens have inputs thousands of times the usual, and would be all that counted."""
SHRINKS = (0.0, -0.07, -0.14, -0.21, -0.28)
BLOCK = 128
"""Columns that are dealt with between two large products."""


def round_with_feedback(weights: Floats, x: Floats, drift: Floats, heartbeat: Callable[[], object]) -> Planes:
    """`weights` is `[rows, cols]`, `x` is `[tokens, cols]` and `drift` is `[tokens, rows]`."""
    rows, cols = weights.shape
    norms = np.sqrt(np.einsum("tc,tc->t", x, x)) + np.float32(1e-20)
    say = np.minimum(LOUDEST_TOKEN * np.median(norms) / norms, 1)
    energy = np.einsum("t,tc,tc->c", say * say, x, x)
    energy += energy.mean() * 0.01 + 1e-20  # a column may be silent in this text only
    order = np.argsort(-energy, kind="stable")  # the last columns have none left to make up for them
    scales = Scales.search(grouped(weights), SHRINKS, grouped(energy[None] / energy.max()))

    factor, pull = _factorize(x, drift, say, energy, order, heartbeat)
    original, steps = weights.T[order], np.ascontiguousarray(scales.values.T)
    errors, levels = np.empty_like(original), np.empty((cols, rows), np.int8)
    for start in range(0, cols, BLOCK):
        block = slice(start, min(start + BLOCK, cols))
        pull[block] += factor[:start, block].T @ errors[:start]
        for k in range(block.start, block.stop):
            wanted = original[k] + (pull[k] + factor[start:k, k] @ errors[start:k]) / factor[k, k]
            step = steps[order[k] // GROUP]
            levels[order[k]] = level = nearest_levels(wanted / step)
            errors[k] = original[k] - level * step
        heartbeat()
    return scales.planes(levels.reshape(-1, GROUP, rows).transpose(1, 2, 0))


def _factorize(
    x: Floats, drift: Floats, say: Floats, energy: Floats, order: NDArray[np.intp], heartbeat: Callable[[], object]
) -> tuple[Floats, Floats]:
    """`R` and `inv(R) @ x.T @ drift`, for the columns in `order`. In place, where NumPy would make f64 copies."""
    tokens, cols = x.shape
    x = np.take(x, order, axis=1)
    x *= say[:, None]
    factor = x.T @ x
    x *= say[:, None]
    pull = x.T @ drift
    # The fewer tokens there are to a column, the less their correlations are to be trusted.
    np.fill_diagonal(factor, energy[order] * (1.01 + 0.5 * cols / tokens))
    for stop in range(cols, 0, -BLOCK):
        block = slice(max(stop - BLOCK, 0), stop)
        panel = factor[:stop, block] - factor[:stop, stop:] @ factor[block, stop:].T
        corner = np.linalg.cholesky(panel[block][::-1, ::-1].astype(np.float64))[::-1, ::-1]
        inverse = np.linalg.inv(corner).astype(np.float32)
        factor[:stop, block] = panel @ inverse.T
        pull[block] = inverse @ (pull[block] - factor[block, stop:] @ pull[stop:])
        heartbeat()
    return factor, pull
