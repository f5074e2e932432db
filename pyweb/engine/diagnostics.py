"""Diagnostics: a profile of one step's kernels, and a check of a GPU against the NumPy references."""

import statistics
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyweb import models
from pyweb.engine.engine import Engine
from pyweb.errors import Unsupported
from pyweb.host.protocols import Device, MemoryBlob
from pyweb.nn.graph import Launch
from pyweb.nn.ops.sampler import Sampling, Stages
from pyweb.nn.step import causal_rows, step_bytes
from pyweb.results import Progress, no_progress
from pyweb.weights.formats import F32, Q4TP, Q8, Floats, TensorSpec
from pyweb.weights.pack import Slice, StoredTensor
from pyweb.weights.quantize import encode

_RUNS = {"hardware": 20, "software": 2}
_TIMED_AT_ONCE = 2048
"""Each dispatch takes two timestamp queries, and WebGPU allows 4,096 in a set."""

TOLERANCE = 5e-3
_CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_PROMPT = 300  # tokens; enough for attention to be split into chunks


async def profile_step(engine: Engine, rows: int, depth: int, sequences: int = 1) -> list[dict[str, Any]]:
    """A row for each kernel, slowest first. Timing each dispatch alone adds a microsecond or two to it."""
    programs, workspace = engine.programs, engine.workspace
    device = workspace.device
    if not device.capabilities.timestamps:
        raise Unsupported("this device lacks the timestamp-query feature; profile on a GPU that has it")
    async with engine.lock.take():
        engine.scheduler.blocks.clear()  # the step writes to the cache
        programs.map_in_order(depth + rows, sequences)
        seats = range(sequences)
        step = np.concatenate([causal_rows([0] * rows, depth, seat * programs.seat_slots, seat) for seat in seats])
        if rows == 1:
            recorded = [await programs.decode(sequences, depth + 1), await programs.sample(sequences, Stages())]
            for seat in seats:
                programs.sampler.start(seat, Sampling(), depth)
        else:
            recorded = [await programs.prefill(rows, depth + rows)]
        launches = [launch for each in recorded for launch in each.graph.launches]
        dispatches, runs = await workspace.dispatches(launches), []
        for _ in range(1 + _RUNS[device.capabilities.kind]):
            device.write(programs.sampler.lengths.buffer, 0, (depth + 1).to_bytes(4, "little") * sequences)
            device.write(programs.step.buffer, 0, step_bytes(step, round=-1))
            shares = (dispatches[i : i + _TIMED_AT_ONCE] for i in range(0, len(dispatches), _TIMED_AT_ONCE))
            runs.append([taken for share in shares for taken in await device.time(share)])

    # Times are averaged, because a browser rounds each timestamp to 0.1 ms.
    seconds = [statistics.fmean(samples) for samples in zip(*runs[1:], strict=True)]
    by_kernel: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for launch, taken in zip(launches, seconds, strict=True):
        by_kernel[_label(launch)].append((taken, _bytes_moved(launch, depth + rows, sequences)))
    table: list[dict[str, Any]] = []
    for kernel, timings in by_kernel.items():
        taken, moved = sum(each[0] for each in timings), sum(each[1] for each in timings)
        rates = {"bytes_per_second": moved / taken if taken else 0.0, "share": taken / (sum(seconds) or 1)}
        table.append({"kernel": kernel, "dispatches": len(timings), "seconds": taken, "bytes": moved, **rates})
    return sorted(table, key=lambda row: -row["seconds"])


def _label(launch: Launch) -> str:
    if "segments" not in launch.constants:
        return launch.shader.name
    segments = launch.constants["segments"]
    formats = "+".join(sorted({source.format for segment in segments for _, source in segment.sources}))
    rows = sum(segment.outputs * len(segment.sources) for segment in segments)
    return f"{launch.shader.name} {rows}x{launch.constants['cols']} {formats}"


def _bytes_moved(launch: Launch, slots: int, sequences: int) -> int:
    """Counts each buffer once, less the KV cache's unread part, unchosen experts, and tables of which a row is read."""
    sizes = {name: tensor.nbytes for name, tensor in zip(launch.shader.buffers, launch.tensors, strict=True)}
    if "cache" in sizes:
        heads = launch.constants["heads"]
        dash = launch.constants.get("dash")
        reach = dash.rows_read if dash else heads.window or slots
        seen = 0 if launch.shader.name == "prologue" else min(slots, reach)
        sizes["cache"] = sequences * seen * len(launch.constants["kv_heads"]) * heads.octets * 32
    for segment in launch.constants["segments"] if launch.constants.get("choices_per_input") else ():
        experts = launch.constants["segments"][-1].experts.stop
        sizes |= {name: sizes[name] * min(launch.grid[1], experts) // experts for name, _ in segment.sources}
    return sum(
        size
        for name, size in sizes.items()
        if name not in ("step", "table", "rotations", "positions", "keys", "history", "settings")
    )


@dataclass(frozen=True)
class Verdict:
    error: float
    """The largest difference between logits, over the largest logit."""
    variants: list[str]


class _RandomWeights:
    def __init__(self, specs: Mapping[str, TensorSpec]) -> None:
        formats = {"matrix": Q4TP, "table": Q8, "vector": F32}
        self.tensors = {name: StoredTensor(spec.shape, formats[spec.role]) for name, spec in specs.items()}

    async def slices(self, progress: Progress) -> AsyncIterator[Slice]:
        random = np.random.default_rng(0)
        for name, tensor in self.tensors.items():
            values = np.atleast_2d(random.standard_normal(tensor.shape, np.float32))
            scaled = 1 + values / 4 if tensor.format is F32 else values / tensor.cols**0.5
            if tensor.format is Q8:  # scales that are subnormal in f16, which WGSL would let a GPU read as zero
                scaled /= 32
            planes = encode(tensor.format, scaled.astype(np.float32))
            blobs = {plane: MemoryBlob(memoryview(data.tobytes())) for plane, data in planes.items()}
            yield Slice(name, 0, len(values), dict(blobs))


async def compare(gpu: Device, cpu: Device) -> Verdict:
    """Runs a small random model on both devices, and compares their logits."""
    found, engine = await _logits(gpu)
    expected, _ = await _logits(cpu)
    programs = (
        await engine.programs.decode(1, _PROMPT),
        await engine.programs.prefill(engine.scheduler.chunk_rows, _PROMPT),
    )
    variants = {f"{launch.shader.name}: {launch.why}" for program in programs for launch in program.graph.launches}
    return Verdict(float(np.abs(found - expected).max() / np.abs(expected).max()), sorted(variants))


async def _logits(device: Device) -> tuple[Floats, Engine]:
    """The logits of a prefill and of one more token."""
    network, blueprint = models.build(_CONFIG)
    weights = _RandomWeights(blueprint.specs)
    engine = await Engine.start(device, network, blueprint, weights, network.vocabulary, no_progress, exact=True)
    tokens = [*range(_PROMPT + 1)]
    return np.concatenate([await engine.logits(tokens[:-1], 8), await engine.logits(tokens, 1)]), engine
