"""Where the GPU's time goes in one step."""

import statistics
from collections import defaultdict
from typing import Any

from pyweb.engine.engine import Engine
from pyweb.errors import Unsupported
from pyweb.graph import Launch
from pyweb.step import causal_rows, step_bytes

_RUNS = {"hardware": 20, "software": 2}
_TIMED_AT_ONCE = 2048
"""Dispatches. Each takes two queries, and WebGPU allows 4,096 in a set."""


async def profile_step(engine: Engine, rows: int, depth: int) -> list[dict[str, Any]]:
    """A row for each kernel, slowest first. Timing each dispatch alone adds a microsecond or two to it."""
    programs, workspace = engine.programs, engine.workspace
    device = workspace.device
    if not device.capabilities.timestamps:
        raise Unsupported("profiling needs a GPU with the timestamp-query feature, which this device lacks")
    async with engine.lock.take():
        engine.prefix.rewind(0)  # the step writes to the cache
        if rows == 1:
            launches = (await programs.decode(depth + 1)).launches + (await programs.choose(None)).launches
        else:
            launches = (await programs.prefill(rows, depth + rows)).launches
        dispatches, runs = await workspace.dispatches(launches), []
        for _ in range(1 + _RUNS[device.capabilities.kind]):
            device.write(programs.step.buffer, 0, step_bytes(causal_rows([0] * rows, depth)))
            shares = (dispatches[i : i + _TIMED_AT_ONCE] for i in range(0, len(dispatches), _TIMED_AT_ONCE))
            runs.append([taken for share in shares for taken in await device.time(share)])

    # Means, because a browser rounds each timestamp to 0.1 ms.
    seconds = [statistics.fmean(samples) for samples in zip(*runs[1:], strict=True)]
    by_kernel: defaultdict[str, list[tuple[float, int]]] = defaultdict(list)
    for launch, taken in zip(launches, seconds, strict=True):
        by_kernel[_label(launch)].append((taken, _bytes_moved(launch, depth + rows)))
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


def _bytes_moved(launch: Launch, slots: int) -> int:
    """Each buffer once; of the cache only what is attended to, and nothing of tables that lend a row."""
    sizes = {name: tensor.nbytes for name, tensor in zip(launch.shader.buffers, launch.tensors, strict=True)}
    if "cache" in sizes:
        heads = launch.constants["heads"]
        dash = launch.constants.get("dash")
        reach = dash.rows_read if dash else heads.window or slots
        seen = 0 if launch.shader.name == "prologue" else min(slots, reach)
        sizes["cache"] = seen * len(launch.constants["kv_heads"]) * heads.octets * 32
    return sum(size for name, size in sizes.items() if name not in ("step", "table", "rotations", "positions", "keys"))
