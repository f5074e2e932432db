"""Looks up the step's tokens in a table."""

from pyweb.graph import Graph, Value, ceil_div
from pyweb.ops.matrix import Matrix
from pyweb.step import Step, live_rows
from pyweb.weights.formats import GROUP, Floats

_THREADS = 32


def embed(graph: Graph, table: Matrix, scale: float = 1.0) -> Value:
    out = graph.value(graph.rows, table.cols)
    if graph.on_cpu:
        graph.compute(out, embed_twin, graph.step, table.expanded, scale)
        return out
    for part in table.parts:
        graph.launch(
            "embed",
            (ceil_div(table.cols, GROUP * _THREADS), graph.rows),
            {"table": part.tensor, "out": out},
            "a thread a group",
            source=part.source(part.first),
            first=part.first,
            stop=part.stop,
            cols=table.cols,
            scale=scale,
            threads=_THREADS,
        )
    return out


def embed_twin(step: Step, table: Floats, scale: float) -> Floats:
    rows: Floats = table[live_rows(step)["token"]] * scale
    return rows
