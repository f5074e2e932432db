"""Times each kernel of one step by the GPU's own clock."""

import statistics
from collections import defaultdict
from typing import Any

import numpy as np

from pyweb.engine.engine import Engine
from pyweb.errors import Unsupported
from pyweb.nn.graph import Launch
from pyweb.nn.ops.sampler import Sampling, Stages
from pyweb.nn.step import causal_rows, step_bytes

_RUNS = {"hardware": 20, "software": 2}
_TIMED_AT_ONCE = 2048
"""Each dispatch takes two timestamp queries, and WebGPU allows 4,096 in a set."""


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
