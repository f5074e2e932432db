"""Looks up the step's tokens in a table."""

from pyweb.graph import Graph, Tensor, Value, ceil_div
from pyweb.ops.matrix import Matrix
from pyweb.step import Step, live_rows
from pyweb.weights.formats import GROUP, Floats

_EMBED_THREADS = 32


def embed(
    graph: Graph, table: Matrix, scale: float = 1.0, *, positions: Tensor | None = None, segments: Tensor | None = None
) -> Value:
    """BERT adds a row of `positions`, and the first row of `segments`."""
    assert (positions is None) == (segments is None)
    out = graph.value(graph.rows, table.cols)
    if graph.on_cpu:
        graph.compute(out, embed_reference, graph.step, table.expanded, scale, positions, segments)
        return out
    for part in table.parts:
        graph.launch(
            "embed",
            (ceil_div(table.cols, GROUP * _EMBED_THREADS), graph.rows),
            {"table": part.tensor, "positions": positions, "segments": segments, "out": out},
            "a thread a group",
            source=part.source(part.first),
            first=part.first,
            stop=part.stop,
            cols=table.cols,
            scale=scale,
            learnt_positions=positions is not None,
            threads=_EMBED_THREADS,
        )
    return out


def embed_reference(
    step: Step, table: Floats, scale: float, positions: Floats | None, segments: Floats | None
) -> Floats:
    rows = live_rows(step)
    x: Floats = table[rows["token"]] * scale
    if positions is not None and segments is not None:
        x += segments[0] + positions[rows["position"]]
    return x
