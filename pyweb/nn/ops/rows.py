"""Ops that move whole rows: looking up embeddings, picking rows for the output head, copying pages, and pooling."""

import itertools
from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from pyweb.nn.graph import Graph, Tensor, Value, ceil_div
from pyweb.nn.ops.matrix import Matrix
from pyweb.nn.step import GIVEN, Step, live_rows
from pyweb.weights.formats import GROUP, Floats

_EMBED_THREADS = 32
_THREADS = 64


def embed(
    graph: Graph,
    table: Matrix,
    scale: float = 1.0,
    *,
    positions: Tensor | None = None,
    segments: Sequence[Tensor] = (),
    given: Tensor | None = None,
) -> Value:
    """Looks up the step's tokens in `table`. BERT adds a row of `positions`, and the vector of the token's segment.

    A step has no field for the segment (Transformers' token type), so its token is `segment * table.rows + id`.
    The result lies in `given`, if there is one, where the rows whose token is `GIVEN` stay as they are.
    """
    assert (positions is None) == (not segments)
    out = graph.value(graph.rows, table.cols)
    if given:
        out.store_in(given)
    if graph.on_cpu:
        graph.compute(out, embed_reference, graph.step, table.expanded, scale, given, positions, *segments)
        return out
    for (index, segment), part in itertools.product(enumerate(segments or [None]), table.parts):
        graph.launch(
            "embed",
            (ceil_div(table.cols, GROUP * _EMBED_THREADS), graph.rows),
            {"table": part.tensor, "positions": positions, "segments": segment, "out": out},
            "a thread a group",
            source=part.source(part.first),
            first=index * table.rows + part.first,
            stop=index * table.rows + part.stop,
            cols=table.cols,
            scale=scale,
            learnt_positions=positions is not None,
            threads=_EMBED_THREADS,
        )
    return out


def embed_reference(
    step: Step, table: Floats, scale: float, given: Floats | None, positions: Floats | None, *segments: Floats
) -> Floats:
    rows = live_rows(step)
    segment, token = np.divmod(rows["token"], len(table))
    x: Floats = table[token] * scale
    if positions is not None:
        x += np.concatenate(segments)[segment] + positions[rows["position"]]
    return x if given is None else np.where(rows["token"][:, None] == GIVEN, given[: len(x)], x)


def take_rows(graph: Graph, source: Tensor, by: Literal["token", "position"] = "token") -> Value:
    """Gathers rows of `source`. Their indices are the step's tokens, or its positions."""
    width = source.shape[1]
    out = graph.value(graph.rows, width)
    if graph.on_cpu:
        graph.compute(out, take_rows_reference, graph.step, source, by)
    else:
        grid, tensors = (ceil_div(width, _THREADS), graph.rows), {"x": source, "out": out}
        graph.launch("take_rows", grid, tensors, "a thread a number", cols=width, by=by, threads=_THREADS)
    return out


def take_rows_reference(step: Step, source: Floats, by: str) -> Floats:
    taken: Floats = source[live_rows(step)[by]]
    return taken


def put_rows(x: Value, target: Tensor) -> None:
    """Scatters rows into `target`. Their indices are the step's tokens."""
    if x.graph.on_cpu:
        x.graph.compute(None, put_rows_reference, x.graph.step, x, target)
    else:
        grid, tensors = (ceil_div(x.width, _THREADS), x.rows), {"x": x, "out": target}
        x.graph.launch("put_rows", grid, tensors, "a thread a number", cols=x.width, threads=_THREADS)


def put_rows_reference(step: Step, x: Floats, target: Floats) -> None:
    target[live_rows(step)["token"]] = x


def copy_page(graph: Graph, pages: Tensor, order: Tensor) -> None:
    """`pages[target] = pages[source]`, with `source, target = order`. WebGPU cannot copy within a buffer by itself."""
    if graph.on_cpu:
        graph.compute(None, copy_page_reference, pages, order)
    else:
        quads = pages.nbytes // pages.shape[0] // 16
        grid, tensors = (ceil_div(quads, _THREADS),), {"pages": pages, "order": order}
        graph.launch("copy_page", grid, tensors, "a thread a quad", quads=quads, threads=_THREADS)


def copy_page_reference(pages: Floats, order: NDArray[np.uint32]) -> None:
    pages[order[1]] = pages[order[0]]


def sum_rows(x: Value, spans: Tensor) -> Value:
    """Row `i` of the result is the sum of `x[first:stop]`, with `first, stop = spans[i]`."""
    graph = x.graph
    out = graph.value(*x.shape)
    if graph.on_cpu:
        graph.compute(out, sum_rows_reference, x, spans)
    else:
        grid, tensors = (ceil_div(x.width, _THREADS), x.rows), {"x": x, "spans": spans, "out": out}
        graph.launch("sum_rows", grid, tensors, "a thread a column", cols=x.width, threads=_THREADS)
    return out


def sum_rows_reference(x: Floats, spans: NDArray[np.uint32]) -> Floats:
    return np.stack([x[first:stop].sum(axis=0) for first, stop in spans[: len(x)]])
