"""Cross-attention: a decoder's queries read keys and values that were stored once, from an encoder's states."""

from dataclasses import replace

import numpy as np

from pyweb.nn.graph import Value, ceil_div
from pyweb.nn.ops.attention import KvCache, append_reference, attention
from pyweb.nn.ops.heads import Heads
from pyweb.nn.step import Step
from pyweb.weights.formats import Floats

_THREADS = 64


def store_for_cross_attention(kv: Value, cache: KvCache) -> None:
    """Stores each row's keys and then values in the slot that the step gives it."""
    graph, heads = kv.graph, cache.heads
    for kv_heads, stored in cache.parts.items():
        if graph.on_cpu:
            graph.compute(None, store_reference, heads, graph.step, kv, stored)
        else:
            grid, tensors = (ceil_div(len(kv_heads) * 2 * heads.octets, _THREADS), kv.rows), {"kv": kv, "cache": stored}
            graph.launch(
                "store_kv", grid, tensors, "a thread an octet", heads=heads, kv_heads=kv_heads, threads=_THREADS
            )


def store_reference(heads: Heads, step: Step, kv: Floats, cache: Floats) -> None:
    no_queries = np.zeros((len(kv), heads.queries * heads.width), np.float32)
    append_reference(replace(heads, kv_projections=2), step, np.hstack([no_queries, kv]), cache, None, None)


def cross_attention(queries: Value, cache: KvCache) -> Value:
    """Each row attends to the slots that the same row of the graph's `cross_step` sees."""
    graph = queries.graph
    own = graph.step, graph.depth
    graph.step, graph.depth = graph.cross_step, graph.cross_depth
    attended = attention(queries, cache, rotations=None)
    graph.step, graph.depth = own
    return attended
