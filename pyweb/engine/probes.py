"""Probes: small programs over fixed random numbers, one for each kind of kernel, which show whether a GPU is right."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyweb.host.protocols import Capabilities, MemoryBlob
from pyweb.models import Blueprint
from pyweb.nn import ops
from pyweb.nn.blueprint import Cache
from pyweb.nn.graph import Graph, Tensor, Value, Workspace
from pyweb.nn.ops.attention import KV_CACHE_TYPES
from pyweb.nn.ops.attention_kernels import MAX_DISTANT_CHUNKS, NEAR, UNROUNDED_DEPTH, can_round
from pyweb.nn.ops.cross_attention import cross_attention, store_for_cross_attention
from pyweb.nn.ops.pixels import RESAMPLING, Normalization, filter_taps, mix_rows, patch_rows, resample
from pyweb.nn.ops.sampler import Sampler, Sampling, Stages, sample
from pyweb.nn.ops.timestamps import ALLOWED, PICKED, pick_timed
from pyweb.nn.step import PAGE, USUAL_ROWS
from pyweb.weights.dash import DashConfig
from pyweb.weights.formats import F16, F32, FORMATS, Q8, Format
from pyweb.weights.manifest import StoredTensor

SLOTS = 5 * PAGE
_COLS = 17 * 256
"""A row of weights this long takes every product kernel several passes, of which the last is partial."""
_OUTPUTS, _EXPERTS, _VOCABULARY = 72, 8, 3001
_PLAIN_HEADS = ops.Heads(1, 1, 64, 0.125, rotated=0)
_SAMPLINGS = [
    Sampling(repetition_penalty=4.0, logit_bias=((7, 9.0),)),
    *(Sampling(0.8, top_k=5, seed=seed) for seed in (1, 2)),
    *(Sampling(0.8, top_p=0.1, seed=seed) for seed in (3, 4)),
    Sampling(1.0, top_k=40, top_p=0.5, min_p=0.1, seed=5, logit_bias=((7, 9.0),), frequency_penalty=9.0),
]


class Operands:
    """Makes a probe's inputs, which are the same numbers on every device."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self._random = workspace, np.random.default_rng(0)

    def tensor(self, *shape: int, low: float = -1.0) -> Tensor:
        return self.holding(self._uniform(low, 1, shape))

    def holding(self, array: NDArray[Any]) -> Tensor:
        return self.workspace.allocate(Tensor(array.shape, array.dtype), array.tobytes())

    def words(self, stop: int, *shape: int) -> Tensor:
        return self.holding(self._random.integers(0, stop, shape, np.uint32))

    def rows(self, graph: Graph, width: int) -> Value:
        return graph.view(self.tensor(graph.rows, width))

    def linear(self, format: Format, rows: int, cols: int, experts: int = 1) -> ops.Linear:
        matrix = ops.Matrix(rows * experts, cols, experts)
        matrix.allocate(self.workspace, [(format, matrix.rows)])
        planes = {name: self._plane(format, name, matrix.rows * size) for name, size in format.row_bytes(cols).items()}
        blobs = {name: MemoryBlob(memoryview(plane.tobytes())) for name, plane in planes.items()}
        matrix.fill(self.workspace, 0, matrix.rows, format, blobs)
        return ops.Linear(matrix)

    def _plane(self, format: Format, name: str, size: int) -> NDArray[Any]:
        if format is F32:
            return self._uniform(-0.1, 0.1, size // 4)
        if format is F16 or name == "ladder":
            return self._uniform(-0.1, 0.1, size // 2).astype(np.float16)
        if not format.quantized:  # A bf16 number is the upper half of an f32 one.
            return self._uniform(-0.1, 0.1, size // 2).view(np.uint16)[1::2]
        if name == ("supers" if "supers" in format.row_bytes(_COLS) else "scales"):
            return self._uniform(1e-5, 1.2e-4, size // 2).astype(np.float16)  # Half of these are subnormal.
        return self._random.integers(0, 256, size, np.uint8)

    def _uniform(self, low: float, high: float, shape: int | tuple[int, ...]) -> NDArray[np.float32]:
        return self._random.uniform(low, high, shape).astype(np.float32)


Describe = Callable[[Graph], Tensor]
"""Records a probe's ops, and returns their result."""


class ProbeStep(NamedTuple):
    """The next `rows` positions of one sequence, in a program for that `bucket` and `depth`."""

    rows: int
    bucket: int
    depth: int = 256


class Probe(NamedTuple):
    name: str
    build: Callable[[Operands], Describe]
    steps: tuple[ProbeStep, ...]
    rounds: bool = False
    """Whether it runs the kernels that round their inputs, which a GPU uses only once it has been timed."""
    tolerance: float = 2e-3
    """The most that the error's norm may be of the result's. A wrong kernel's is near 1."""
    batched: bool = False
    """Whether each row is a sequence of its own."""
    shape: object = None
    """What tells it from another probe of the same name, in the record of passes."""
    runs_on: Callable[[Capabilities], bool] = lambda gpu: True

    @property
    def key(self) -> str:
        return f"{self.name} {self.shape}"


_ONE, _FEW, _MANY = ProbeStep(1, 1), ProbeStep(3, 4), ProbeStep(33, 128)


def probes_for(blueprint: Blueprint, tensors: Mapping[str, StoredTensor]) -> list[Probe]:
    """The probes for a network with these weights. Attention's come first, since they take longest to compile."""
    formats = dict.fromkeys(tensors[name].format for name in blueprint.matrices if name in tensors)
    probes = [_cache_probe(cache) for cache in blueprint.caches]
    if blueprint.context > UNROUNDED_DEPTH and any(format.quantized for format in formats):
        attention = [cache.heads for cache in blueprint.caches if isinstance(cache, ops.KvCache)]
        probes += [rounded_attention_probe(heads) for heads in attention if not heads.window]
    if blueprint.transcribes:
        probes += [attention_probe(_PLAIN_HEADS), SPEECH]
    for format in formats:
        probes += product_probes(format)
    probes += [EXPERTS] * bool(blueprint.unchosen)
    probes.append(LAYER_NORM if blueprint.embeds or blueprint.transcribes else SAMPLER)
    return [*{probe.key: probe for probe in probes}.values()]


def every_probe(hardware: bool) -> list[Probe]:
    """A software adapter gets only a few, since it takes minutes to compile them all."""
    heads = replace(_PLAIN_HEADS, queries=2, rotated=64, norm=ops.HeadNorm(1e-6))
    if not hardware:
        return [*product_probes(Q8), attention_probe(heads)]
    products = [probe for format in FORMATS.values() for probe in product_probes(format)]
    attention = [attention_probe(replace(heads, kv_cache=each)) for each in KV_CACHE_TYPES]
    attention.append(rounded_attention_probe(heads))
    return [*attention, *products, SAMPLER, LAYER_NORM, EXPERTS, DELTA_RULE, CONVOLUTION, DASH, IMAGES, SPEECH]


def _cache_probe(cache: Cache) -> Probe:
    if isinstance(cache, ops.KvCache):
        return attention_probe(cache.heads)
    return (
        DELTA_RULE if isinstance(cache, ops.DeltaState) else DASH if isinstance(cache, ops.DashRouter) else CONVOLUTION
    )


def product_probes(format: Format) -> list[Probe]:
    def build(operands: Operands) -> Describe:
        norm, layer = ops.RmsNorm(operands.tensor(_COLS), 1e-6), operands.linear(format, _OUTPUTS, _COLS)
        return lambda graph: ops.linear(norm(operands.rows(graph, _COLS)), layer)

    exact = Probe(f"products of {format.name}", build, (_ONE, _FEW, _MANY))
    integers = Probe(f"16-bit products of {format.name}", build, (_ONE,), rounds=True)
    rounded = Probe(f"8-bit products of {format.name}", build, (_MANY,), rounds=True, tolerance=2e-2)
    return [exact, integers, rounded] if format.quantized else [exact]


def attention_probe(heads: ops.Heads, slots: int = SLOTS) -> Probe:
    """One KV head of a layer, through the kernels for a short prompt, a long one, drafts and decoding."""
    heads = replace(heads, queries=heads.group, kv=1, spare=0, kv_projections=heads.kv_projections or 2)

    def build(operands: Operands) -> Describe:
        (cache := ops.KvCache(heads, slots)).grow(operands.workspace, slots // PAGE)
        rotations = operands.tensor(slots, heads.rotated // 2, 2) if heads.rotated else None
        norm = operands.tensor(2 * heads.width) if heads.norm else None
        bias = operands.tensor(2 * len(heads.bias_buckets), heads.queries) if heads.bias_buckets else None
        attend = partial(ops.attention, rotations=rotations, norm_weight=norm, position_bias=bias, may_round=True)
        return lambda graph: attend(operands.rows(graph, heads.projected), cache)

    steps = _MANY, _MANY._replace(depth=512), _FEW._replace(depth=512), _ONE
    return Probe(f"attention over {heads.kv_cache}", build, steps, shape=heads)


def rounded_attention_probe(heads: ops.Heads) -> Probe:
    """It has just enough positions to put two distant pages in a chunk."""
    slots = NEAR + (MAX_DISTANT_CHUNKS + 1) * PAGE
    steps = tuple(ProbeStep(rows, USUAL_ROWS, 2 * UNROUNDED_DEPTH) for rows in (USUAL_ROWS, slots - USUAL_ROWS))
    probe = attention_probe(replace(_PLAIN_HEADS, width=heads.width, kv_cache=heads.kv_cache), slots)
    name = f"8-bit {probe.name}"
    return probe._replace(name=name, steps=steps, rounds=True, tolerance=2e-2, runs_on=partial(can_round, heads))


def _sampler(operands: Operands) -> Describe:
    sampler = Sampler(operands.workspace, _VOCABULARY, len(_SAMPLINGS) * PAGE)
    for seat, sampling in enumerate(_SAMPLINGS):
        sampler.start(seat, sampling, prompt_length=0)
        sampler.remember(seat * PAGE, [7])

    def describe(graph: Graph) -> Tensor:
        sample(operands.rows(graph, _VOCABULARY), sampler, Stages.of(_SAMPLINGS))
        return sampler.results

    return describe


def _layer_norm(operands: Operands) -> Describe:
    norm = ops.LayerNorm(operands.tensor(_COLS), operands.tensor(_COLS), 1e-6)
    return lambda graph: norm(operands.rows(graph, _COLS))


def _experts(operands: Operands) -> Describe:
    sides = [operands.linear(F16, 64, 64, _EXPERTS) for _ in range(3)]
    experts = ops.Experts(operands.linear(F32, _EXPERTS, 64), sides[0], sides[1], sides[2], "silu", 2, True)
    norm = ops.RmsNorm(operands.tensor(64), 1e-6)
    return lambda graph: ops.mix_experts(norm(operands.rows(graph, 64)), experts)


def _delta_rule(operands: Operands) -> Describe:
    heads = ops.DeltaHeads(keys=1, values=2, key_width=128, value_width=128, taps=4)
    (state := ops.DeltaState(heads)).grow(operands.workspace, 1)
    taps, decay = operands.tensor(heads.channels, 1, heads.taps), operands.tensor(2 * heads.values)
    return lambda graph: ops.delta_rule(operands.rows(graph, heads.projected), state, taps, decay)


def _convolution(operands: Operands) -> Describe:
    (state := ops.RecurrentState(2 * 64)).grow(operands.workspace, 1)
    convolve = partial(ops.gated_convolution, state=state, taps=operands.tensor(64, 1, 3), bias=None)
    return lambda graph: convolve(operands.rows(graph, 3 * 64))


def _dash(operands: Operands) -> Describe:
    dash = DashConfig(block=16, top_k=3, local_blocks=1)
    vectors, rotations = operands.tensor(3 * dash.width + 3, low=0.1), operands.tensor(SLOTS, dash.width // 2, 2)
    (router := ops.DashRouter(dash, vectors, rotations)).grow(operands.workspace, SLOTS // PAGE)
    return lambda graph: ops.dash_route(operands.rows(graph, 2 * dash.width), router).blocks


def _images(operands: Operands) -> Describe:
    """An image of 24 by 16 pixels is resized to 16 by 16 and cut into patches, whose positions are then added."""
    source, resized, taps = operands.words(2**32, 24 * 16), operands.words(1, 16 * 16), filter_taps(3, 24, 16)
    plan = operands.holding(np.array((0, 0, 24, 24, 0, 16, 16, taps.shape[1] - 1), RESAMPLING))
    origins = operands.holding(np.array([(5 * row, 16) for row in range(_FEW.bucket)], np.uint32))
    positions, indices = operands.tensor(8, 64), operands.words(8, _FEW.bucket, 4)
    project = operands.linear(F32, 64, 3 * 8 * 8)

    def describe(graph: Graph) -> Tensor:
        resample(graph, source, resized, plan, operands.holding(taps), 16, 16)
        patches = patch_rows(graph.view(origins), resized, 8, 1, Normalization(1 / 255, (0.5,) * 3, (0.5,) * 3))
        return ops.linear(patches, project, residual=mix_rows(positions, graph.view(indices), operands.rows(graph, 4)))

    return describe


def _speech(operands: Operands) -> Describe:
    """Rows go through a convolution's windows and cross-attention, and are then taken for Whisper's logits."""
    heads = replace(_PLAIN_HEADS, kv_projections=0)
    (cache := ops.KvCache(heads, SLOTS)).grow(operands.workspace, SLOTS // PAGE)
    allowed = operands.holding(np.array([(0, 60, 60, 0), (56, 60, 64, 0)] * 2, ALLOWED))
    suppressed = operands.holding((np.arange(heads.width) % 3 == 0).astype(np.uint32))

    def describe(graph: Graph) -> Tensor:
        picked = operands.holding(np.zeros((_FEW.bucket, _FEW.bucket), PICKED))
        store_for_cross_attention(ops.unfold(operands.rows(graph, heads.width), 2, padding=1), cache)
        pick_timed(cross_attention(operands.rows(graph, heads.width), cache), suppressed, allowed, picked, 56, 60)
        return picked

    return describe


SAMPLER = Probe("the sampler", _sampler, (ProbeStep(len(_SAMPLINGS), 8),), tolerance=0, batched=True)
LAYER_NORM = Probe("layer norm", _layer_norm, (_MANY,))
EXPERTS = Probe("experts", _experts, (_ONE, _MANY))
DELTA_RULE = Probe("the delta rule", _delta_rule, (_MANY, _ONE))
CONVOLUTION = Probe("short convolutions", _convolution, (_MANY, _ONE))
IMAGES = Probe("preparing images", _images, (_FEW,))
SPEECH = Probe("Whisper's own kernels", _speech, (_FEW,))
DASH = Probe("DASH's routing", _dash, (ProbeStep(100, 128), _ONE))
