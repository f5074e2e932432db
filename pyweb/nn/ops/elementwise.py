"""Ops on each number alone, which no product's epilogue does."""

from collections.abc import Hashable

import numpy as np

from pyweb.nn.graph import Value, ceil_div
from pyweb.weights.formats import Floats

_THREADS = 64


def multiply(x: Value, factors: Value, first: int) -> Value:
    """`x * factors[:, first : first + x.width]`"""
    out = x.graph.value(*x.shape)
    if x.graph.on_cpu:
        x.graph.compute(out, multiply_reference, x, factors, first)
    else:
        _launch(x, factors, out, columns=(first, factors.width), cap=None)
    return out


def multiply_reference(x: Floats, factors: Floats, first: int) -> Floats:
    return x * factors[:, first : first + x.shape[1]]


def soft_cap(x: Value, cap: float) -> Value:
    """`cap * tanh(x / cap)`"""
    out = x.graph.value(*x.shape)
    if x.graph.on_cpu:
        x.graph.compute(out, soft_cap_reference, x, cap)
    else:
        _launch(x, None, out, columns=None, cap=cap)
    return out


def soft_cap_reference(x: Floats, cap: float) -> Floats:
    capped: Floats = cap * np.tanh(x / cap)
    return capped


def _launch(x: Value, factors: Value | None, out: Value, **constants: Hashable) -> None:
    grid, tensors = (ceil_div(x.width, _THREADS), x.rows), {"x": x, "factors": factors, "out": out}
    x.graph.launch("elementwise", grid, tensors, "a thread a number", cols=x.width, threads=_THREADS, **constants)
