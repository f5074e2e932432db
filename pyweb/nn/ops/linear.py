"""Products with weight matrices, fused with the norm before them and the activation or residual after them."""

import itertools
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

from pyweb.host.protocols import STORAGE_BUFFERS
from pyweb.nn.graph import Tensor, Value, ceil_div
from pyweb.nn.ops.activations import ACTIVATIONS
from pyweb.nn.ops.matrix import Matrix, Source
from pyweb.nn.ops.norm import Normed
from pyweb.nn.ops.rounding import rounded
from pyweb.nn.ops.tiles import Variant, choose_variant
from pyweb.weights.formats import Floats

_MERGE_THREADS = 256


@dataclass(frozen=True)
class Linear:
    weight: Matrix
    bias: Tensor | None = None


@dataclass(frozen=True)
class Segment:
    """A run of outputs whose weights lie in one buffer per side. A side is a matrix: a gated product has two."""

    column: int
    outputs: int
    first_workgroup: int
    sources: tuple[tuple[str, Source], ...]
    """Each side's binding and layout."""
    experts: range | None = None
    """If the matrices are those of experts, a segment is instead all the outputs of these experts."""


@dataclass(frozen=True)
class Routing:
    """Which expert and which rows each workgroup of a product takes; see shaders/lib/choices.wgsl."""

    tiles: Value
    """The tiles of choices. If a workgroup takes only one choice, these are the choices themselves."""
    choices_per_input: int


@dataclass(frozen=True)
class Epilogue:
    """The operands of shaders/lib/epilogue.wgsl."""

    out: Value
    biases: tuple[Tensor | None, ...]
    activation: str | None
    residual: Value | None

    @property
    def tensors(self) -> dict[str, Tensor | None]:
        return {"out": self.out, "residual": self.residual, **{f"bias{i}": bias for i, bias in enumerate(self.biases)}}

    @property
    def constants(self) -> dict[str, Hashable]:
        present = {"biases": tuple(bias is not None for bias in self.biases), "residual": self.residual is not None}
        return {"outputs": self.out.shape[-1], "activation": self.activation, **present}


def linear(x: Value | Normed, layer: Linear, *, activation: str | None = None, residual: Value | None = None) -> Value:
    """`activation(x @ weight.T + bias) + residual`"""
    return _product(x, (layer,), activation, residual)


def gated(x: Value | Normed, gate: Linear, up: Linear, activation: str) -> Value:
    """`activation(gate(x)) * up(x)`"""
    return _product(x, (gate, up), activation, None)


def _product(given: Value | Normed, sides: tuple[Linear, ...], activation: str | None, residual: Value | None) -> Value:
    x = given.x if isinstance(given, Normed) else given
    graph, outputs = x.graph, sides[0].weight.rows
    assert all((side.weight.rows, side.weight.cols) == (outputs, x.width) for side in sides)
    assert residual is None or residual.shape == (x.rows, outputs)
    variant = None if graph.on_cpu else choose_variant(graph, x.rows, [side.weight for side in sides])
    if isinstance(given, Normed) and not (variant and variant.fuses_norm):
        given = x = given.computed()
    out = graph.value(x.rows, outputs)
    if variant is None:
        operands = [operand for side in sides for operand in (side.weight.expanded, side.bias)]
        graph.compute(out, product_reference, x, activation, residual, *operands)
        return out

    epilogue = Epilogue(out, tuple(side.bias for side in sides), activation, residual)
    if variant.splits == 1:
        launch_product(given, sides, variant, epilogue)
        return out
    partials = graph.value(x.rows, variant.splits, outputs)
    launch_product(given, sides, variant, Epilogue(partials, (None,), None, None))
    grid, tensors = (ceil_div(outputs, _MERGE_THREADS), x.rows), epilogue.tensors | {"partials": partials}
    shape = {"splits": variant.splits, "threads": _MERGE_THREADS}
    graph.launch("matmul_merge", grid, tensors, "a thread a number", **shape, **epilogue.constants)
    return out


def launch_product(
    given: Value | Normed,
    sides: tuple[Linear, ...],
    variant: Variant,
    epilogue: Epilogue,
    routing: Routing | None = None,
) -> None:
    x, norm = (given.x, given.norm) if isinstance(given, Normed) else (given, None)
    graph, expert_rows = x.graph, sides[0].weight.expert_rows
    shared = epilogue.tensors | {"x": x, "norm_weight": norm.weight if norm else None}
    # A plain product after a norm is attention's or the head's, whose inputs have the worst outliers.
    fine = variant.bits == 8 and norm is not None and len(sides) == 1
    if variant.bits < 32:
        inputs, norm = rounded(given, variant.bits, fine, x.rows // graph.rows or 1), None
        shared |= {"x": inputs.x, "x_scales": inputs.scales, "norm_weight": None}
    shared |= {"tiles": routing.tiles} if routing else {"step": graph.step if x.rows > 1 else None}
    segments_per_dispatch = (STORAGE_BUFFERS - sum(tensor is not None for tensor in shared.values())) // len(sides)
    for runs in _runs_of_outputs(sides, segments_per_dispatch):
        segments: list[Segment] = []
        tensors, workgroups = dict(shared), 0
        for start, stop in runs:
            parts = {f"w{len(segments)}_{i}": side.weight.part_at(start) for i, side in enumerate(sides)}
            tensors |= {name: part.tensor for name, part in parts.items()}
            sources = tuple((name, part.source(start)) for name, part in parts.items())
            if routing:
                segment = Segment(0, expert_rows, 0, sources, range(start // expert_rows, stop // expert_rows))
            else:
                segment = Segment(start, stop - start, workgroups, sources)
            segments.append(segment)
            workgroups = segment.first_workgroup + ceil_div(segment.outputs, variant.outputs // len(sides))
        graph.launch(
            variant.kernel,
            (workgroups, routing.tiles.rows if routing else ceil_div(x.rows, variant.tokens), variant.splits),
            tensors,
            variant.why,
            tile=variant,
            segments=tuple(segments),
            cols=x.width,
            input_rows=x.rows if variant.bits < 32 else None,
            fine_inputs=fine,
            choices_per_input=routing and routing.choices_per_input,
            eps=norm and norm.eps,
            norm_offset=norm and norm.offset,
            **epilogue.constants,
        )


def _runs_of_outputs(sides: tuple[Linear, ...], at_once: int) -> Iterator[list[tuple[int, int]]]:
    """Cuts the outputs wherever a matrix goes on in another buffer, and yields as many runs as a dispatch can bind."""
    cuts = sorted({0} | {part.stop for side in sides for part in side.weight.parts})
    runs = list(itertools.pairwise(cuts))
    return (runs[i : i + at_once] for i in range(0, len(runs), at_once))


def product_reference(
    x: Floats,
    activation: str | None,
    residual: Floats | None,
    weight: Floats,
    bias: Floats | None,
    up_weight: Floats | None = None,
    up_bias: Floats | None = None,
) -> Floats:
    y: Floats = x @ weight.T if bias is None else x @ weight.T + bias
    if activation:
        y = ACTIVATIONS[activation](y)
    if up_weight is not None:
        y *= product_reference(x, None, None, up_weight, up_bias)
    return y if residual is None else y + residual
