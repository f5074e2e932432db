"""Fills in a decode step's rows on the device: each sequence's last token, and drafts for speculative decoding."""

import numpy as np

from pyweb.nn import wgsl
from pyweb.nn.graph import Graph
from pyweb.nn.ops.sampler import Sampler, Words
from pyweb.nn.step import MAX_SEQUENCES, Step, live_rows, sequences_of

_LONGEST_NGRAM = 8
wgsl.share(LONGEST_NGRAM=_LONGEST_NGRAM)


def propose(graph: Graph, sampler: Sampler) -> None:
    """The step names its sequences and gives each a number of rows. Those after a sequence's first get drafts."""
    if graph.on_cpu:
        graph.compute(None, propose_reference, graph.step, sampler.history, sampler.lengths)
        return
    threads = 16 if graph.decodes or graph.gpu.kind == "software" else 256
    grid, tensors = (min(graph.rows, MAX_SEQUENCES),), {"history": sampler.history, "lengths": sampler.lengths}
    graph.launch("propose", grid, tensors, "a workgroup a sequence", threads=threads, drafts=not graph.decodes)


def propose_reference(step: Step, history: Words, lengths: Words) -> None:
    step["round"] += np.uint32(1)
    for own in sequences_of(rows := live_rows(step)):
        count, start, length = (
            own.stop - own.start,
            int(rows["start"][own.start]),
            int(lengths[rows["seat"][own.start]]),
        )
        if count > 1:
            history[start + length :][: count - 1] = np.resize(
                _continuation(history[start : start + length]), count - 1
            )
        positions = np.arange(length - 1, length - 1 + count)
        rows["token"][own], rows["position"][own], rows["visible"][own] = (
            history[start + positions],
            positions,
            positions + 1,
        )


def _continuation(tokens: Words) -> Words:
    """What followed the longest, and then the latest, earlier occurrence of the last few tokens."""
    ends, best = np.arange(1, len(tokens)), len(tokens) - 1
    for size in range(1, min(_LONGEST_NGRAM, len(tokens)) + 1):
        ends = ends[ends >= size]
        ends = ends[tokens[ends - size] == tokens[-size]]
        best = ends[-1] if len(ends) else best
    return tokens[best:]
