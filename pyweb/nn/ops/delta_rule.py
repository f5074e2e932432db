"""Gated DeltaNet's linear attention: a short causal convolution, then the delta rule over a state of constant size."""

import math
from dataclasses import dataclass

import numpy as np

from pyweb.nn import wgsl
from pyweb.nn.graph import Tensor, Value, ceil_div, power_of_two
from pyweb.nn.ops.activations import sigmoid, silu
from pyweb.nn.ops.convolution import RecurrentState, convolve, convolve_reference, states_of
from pyweb.nn.ops.teams import Teams
from pyweb.nn.step import MAX_SEQUENCES, Step
from pyweb.weights.formats import Floats

_L2_EPS = 1e-6
wgsl.share(L2_EPS=_L2_EPS)


@dataclass(frozen=True)
class DeltaHeads:
    """A layer's shape. A row of its projection is queries, keys, values, output gates, then each head's beta and dt."""

    keys: int
    values: int
    key_width: int
    value_width: int
    taps: int
    tiled: bool = False
    """Whether value heads take the key heads in turn, as in GGUF files, and not each key head several in a row."""

    @property
    def channels(self) -> int:
        """The channels that are convolved: those of the queries, keys and values."""
        return 2 * self.keys * self.key_width + self.values * self.value_width

    @property
    def projected(self) -> int:
        return self.channels + self.values * (self.value_width + 2)

    @property
    def memory(self) -> int:
        return self.values * self.value_width * self.key_width

    @property
    def state(self) -> int:
        return self.memory + (self.taps - 1) * self.channels


class DeltaState(RecurrentState):
    """A page is one sequence's memory, `[value head, value channel, key channel]`, then its convolution's inputs."""

    def __init__(self, heads: DeltaHeads) -> None:
        super().__init__(heads.state)
        self.heads = heads


def delta_rule(projected: Value, state: DeltaState, taps: Tensor, decay: Tensor) -> Value:
    """`taps` is the convolution's weight, and `decay` is `A_log` and then `dt_bias`."""
    graph, heads = projected.graph, state.heads
    assert projected.width == heads.projected
    out = graph.value(projected.rows, heads.values * heads.value_width)
    if graph.on_cpu:
        graph.compute(out, delta_rule_reference, heads, graph.step, projected, state.tensor, taps, decay)
        return out
    mixed = convolve(projected, state, taps, None, gated=False, history=heads.memory)
    tensors = {"projected": projected, "mixed": mixed, "state": state.tensor, "decay": decay, "out": out}
    lanes = min(16, power_of_two(heads.key_width // 4))
    teams = Teams.of(graph.gpu, 32 if graph.gpu.kind == "software" else 128, lanes)
    grid = ceil_div(heads.value_width, teams.count), heads.values, min(graph.rows, MAX_SEQUENCES)
    graph.launch("delta_rule", grid, tensors, str(teams), heads=heads, teams=teams)
    return out


def delta_rule_reference(
    heads: DeltaHeads, step: Step, projected: Floats, states: Floats, taps: Floats, decay: Floats
) -> Floats:
    results = [_one_sequence(heads, projected[own], state, taps, decay) for own, state in states_of(step, states)]
    return np.concatenate(results)


def _one_sequence(heads: DeltaHeads, projected: Floats, state: Floats, taps: Floats, decay: Floats) -> Floats:
    rows = len(projected)
    memory = state[: heads.memory].reshape(heads.values, heads.value_width, heads.key_width)
    mixed = silu(convolve_reference(projected[:, : heads.channels], state[heads.memory :], taps))
    queries_and_keys, values = np.split(mixed, [2 * heads.keys * heads.key_width], axis=1)
    owners = [head % heads.keys if heads.tiled else head * heads.keys // heads.values for head in range(heads.values)]
    unit = queries_and_keys.reshape(rows, 2, heads.keys, heads.key_width)[:, :, owners]
    unit /= np.sqrt((unit * unit).sum(axis=-1, keepdims=True) + _L2_EPS)
    betas, dt = np.split(projected[:, -2 * heads.values :], 2, axis=1)
    a_log, dt_bias = np.split(decay, 2)
    kept = np.exp(-np.exp(a_log) * np.logaddexp(0, dt + dt_bias))

    out = np.empty((rows, heads.values, heads.value_width), np.float32)
    for row, (query, key) in enumerate(unit):
        memory *= kept[row, :, None, None]
        delta = values[row].reshape(heads.values, -1, 1) - memory @ key[..., None]
        memory += sigmoid(betas[row])[:, None, None] * delta * key[:, None]
        out[row] = (memory @ query[..., None])[..., 0] / math.sqrt(heads.key_width)
    return out.reshape(rows, -1)
