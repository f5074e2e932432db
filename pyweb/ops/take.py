"""Picks the rows that the output head needs."""

from pyweb.graph import Value, ceil_div
from pyweb.step import Step
from pyweb.weights.formats import Floats

_THREADS = 64


def take_rows(x: Value, rows: int) -> Value:
    """`rows` rows of `x`, from the step's `taken` on, or as many as the step has."""
    graph = x.graph
    out = graph.value(rows, x.width)
    if graph.on_cpu:
        graph.compute(out, take_rows_reference, graph.step, x, rows)
    else:
        grid = (ceil_div(x.width, _THREADS), rows)
        graph.launch("take_rows", grid, {"x": x, "out": out}, "a thread a number", cols=x.width, threads=_THREADS)
    return out


def take_rows_reference(step: Step, x: Floats, rows: int) -> Floats:
    return x[int(step["taken"]) :][:rows]
