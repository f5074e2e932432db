"""A mixture of experts: gated MLPs, of which a router chooses a few for each row.

The choice stays on the GPU, where it tells each workgroup of the usual product kernels which weights and rows to read.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from pyweb.nn.graph import Value, ceil_div
from pyweb.nn.ops.activations import sigmoid
from pyweb.nn.ops.linear import Epilogue, Linear, Routing, launch_product, linear, product_reference
from pyweb.nn.ops.norm import Normed
from pyweb.nn.ops.tiles import Variant, choose_for_experts
from pyweb.weights.formats import Floats

MAX_EXPERTS = 1024
_THREADS = 64


@dataclass(frozen=True)
class Experts:
    router: Linear
    """A logit for each expert, and then one for the gate of the shared expert, if there is one."""
    gate: Linear
    up: Linear
    down: Linear
    activation: str
    chosen: int
    normalized: bool
    """Whether the probabilities of a row's chosen experts are scaled to add up to 1."""

    @property
    def count(self) -> int:
        return self.gate.weight.experts


def mix_experts(given: Normed, experts: Experts, shared: Value | None = None, residual: Value | None = None) -> Value:
    """`sum(probability * expert(x)) + sigmoid(last logit) * shared + residual`, over each row's chosen experts."""
    graph, rows, width = given.x.graph, given.x.rows, given.x.width
    assert experts.router.weight.rows == experts.count + (shared is not None)
    out = graph.value(rows, width)
    if graph.on_cpu:
        normed = given.computed()
        weights = [side.weight.expanded for side in (experts.gate, experts.up, experts.down)]
        operands = normed, linear(normed, experts.router), *weights, shared, residual
        graph.compute(out, experts_reference, experts, *operands)
        return out

    count, sides = rows * experts.chosen, (experts.gate, experts.up)
    up_variant = choose_for_experts(graph, count, [side.weight for side in sides])
    x = given if up_variant.fuses_norm else given.computed()
    logits, choices = linear(x, experts.router), graph.value(count, 2)
    shape = {"experts": experts.count, "chosen": experts.chosen, "logits": logits.width, "threads": _THREADS}
    tensors = {"logits": logits, "choices": choices, "shared_result": shared, "residual": residual, "out": out}
    graph.launch("experts_choose", (ceil_div(experts.count, _THREADS), rows), tensors, "a thread an expert", **shape)

    @cache
    def tiles(tokens: int) -> Value:
        return choices if tokens == 1 else _group(choices, experts.count, tokens)

    def product(x: Value | Normed, sides: tuple[Linear, ...], variant: Variant, routing: Routing) -> Value:
        result = graph.value(count, sides[0].weight.expert_rows)
        activation = experts.activation if len(sides) == 2 else None
        launch_product(x, sides, variant, Epilogue(result, (None,) * len(sides), activation, None), routing)
        return result

    inner = product(x, sides, up_variant, Routing(tiles(up_variant.tokens), experts.chosen))
    down_variant = choose_for_experts(graph, count, [experts.down.weight])
    tensors["results"] = product(inner, (experts.down,), down_variant, Routing(tiles(down_variant.tokens), 1))
    terms = {"normalized": experts.normalized, "has_shared": shared is not None, "residual": residual is not None}
    grid = ceil_div(width, _THREADS), rows
    graph.launch("experts_mix", grid, tensors, "a thread a number", cols=width, **shape, **terms)
    return out


def _group(choices: Value, experts: int, tokens: int) -> Value:
    """Sorts choices into tiles of up to `tokens`, with room for the worst case: a nearly empty tile for each expert."""
    busy = min(experts, choices.rows)
    tiles = choices.graph.value(busy + (choices.rows - busy) // tokens, 2 + tokens)
    shape = {"experts": experts, "choices": choices.rows, "tiles": tiles.rows, "tile_tokens": tokens}
    choices.graph.launch("experts_group", (1,), {"choices": choices, "tiles": tiles}, "one workgroup", **shape)
    return tiles


def experts_reference(
    experts: Experts,
    x: Floats,
    logits: Floats,
    gate: Floats,
    up: Floats,
    down: Floats,
    shared: Floats | None,
    residual: Floats | None,
) -> Floats:
    scores = logits[:, : experts.count]
    choices = np.argsort(-scores, axis=1, kind="stable")[:, : experts.chosen]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))
    chosen_odds = np.take_along_axis(odds, choices, axis=1)
    probabilities = chosen_odds / (chosen_odds if experts.normalized else odds).sum(axis=1, keepdims=True)
    gate, up, down = (each.reshape(experts.count, -1, each.shape[1]) for each in (gate, up, down))

    y = np.zeros_like(x) if residual is None else residual.copy()
    for expert in np.unique(choices):
        rows, ranks = np.nonzero(choices == expert)
        inner = product_reference(x[rows], experts.activation, None, gate[expert], None, up[expert])
        y[rows] += probabilities[rows, ranks, None] * (inner @ down[expert].T)
    return y if shared is None else y + sigmoid(logits[:, -1:]) * shared
