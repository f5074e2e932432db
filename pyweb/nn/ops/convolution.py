"""Short causal convolutions, each channel alone, and the recurrent state in which they keep their last inputs."""

from collections.abc import Hashable, Iterator

import numpy as np

from pyweb.nn.graph import Tensor, Value, Workspace, ceil_div, round_up
from pyweb.nn.step import MAX_SEQUENCES, PAGE, Step, live_rows, sequences_of
from pyweb.weights.formats import Floats

MAX_TAPS = 16
_THREADS = 64


class RecurrentState:
    """A page of `size` numbers for each sequence. Unlike a KV cache it cannot be rewound; position 0 resets it."""

    pool = "state"

    def __init__(self, size: int) -> None:
        self.tensor = Tensor((0, round_up(max(size, 1), 4)))  # Pages are copied a quad at a time.
        self.tensors = [self.tensor]

    def grow(self, workspace: Workspace, pages: int) -> None:
        workspace.enlarge(self.tensor, pages)


def gated_convolution(projected: Value, state: RecurrentState, taps: Tensor, bias: Tensor | None) -> Value:
    """LFM's `c * (convolve(b * x) + bias)`, where a row of `projected` is `b`, `c` and `x`."""
    graph, channels = projected.graph, taps.shape[0]
    assert projected.width == 3 * channels
    if not graph.on_cpu:
        return convolve(projected, state, taps, bias, gated=True, history=0)
    out = graph.value(projected.rows, channels)
    graph.compute(out, gated_convolution_reference, graph.step, projected, state.tensor, taps, bias)
    return out


def convolve(projected: Value, state: RecurrentState, taps: Tensor, bias: Tensor | None, **variant: Hashable) -> Value:
    """Launches shaders/convolve.wgsl. `taps` is `[channel, 1, tap]`."""
    graph, (channels, _, count) = projected.graph, taps.shape
    out = graph.value(projected.rows, channels)
    runs = min(ceil_div(1 if graph.decodes else graph.rows, MAX_TAPS), 8)
    graph.launch(
        "convolve",
        (ceil_div(channels, _THREADS), min(graph.rows, MAX_SEQUENCES), runs),
        {"projected": projected, "state": state.tensor, "taps": taps, "bias": bias, "out": out},
        "a thread a channel",
        channels=channels,
        taps=count,
        width=projected.width,
        state=state.tensor.shape[1],
        bias=bias is not None,
        threads=_THREADS,
        rows=MAX_TAPS,
        **variant,
    )
    return out


def gated_convolution_reference(
    step: Step, projected: Floats, states: Floats, taps: Floats, bias: Floats | None
) -> Floats:
    b, c, x = np.split(projected, 3, axis=1)
    mixed = np.concatenate([convolve_reference(b[own] * x[own], state, taps) for own, state in states_of(step, states)])
    return c * (mixed if bias is None else mixed + bias)


def states_of(step: Step, states: Floats) -> Iterator[tuple[slice, Floats]]:
    """Each sequence's rows and its state, which is cleared if the sequence begins in this step."""
    rows = live_rows(step)
    for own in sequences_of(rows):
        state = states[step["pages"]["state"][rows["start"][own.start] // PAGE]]
        if rows["position"][own.start] == 0:
            state[:] = 0
        yield own, state


def convolve_reference(x: Floats, state: Floats, taps: Floats) -> Floats:
    """Convolves one sequence's rows. `state` begins with the inputs before them, `[row, channel]`, and is updated."""
    channels, _, count = taps.shape
    history = state[: (count - 1) * channels].reshape(count - 1, channels)
    inputs = np.concatenate([history, x])
    history[:] = inputs[len(x) :]
    mixed: Floats = np.sum([inputs[tap : tap + len(x)] * taps[:, 0, tap] for tap in range(count)], axis=0)
    return mixed
