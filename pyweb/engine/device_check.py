"""Checks a GPU's kernels against their NumPy references, so that an untested GPU cannot answer with garbage."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyweb import host
from pyweb.engine import probes, tuner
from pyweb.engine.probes import Probe
from pyweb.engine.programs import plain_step
from pyweb.errors import DeviceError
from pyweb.host.cpu import NumpyDevice
from pyweb.host.protocols import Capabilities, Device
from pyweb.nn.graph import Graph, Tensor, Value, Workspace
from pyweb.nn.step import MAX_SEQUENCES, PAGE, causal_rows, step_bytes
from pyweb.nn.tuning import Tuning
from pyweb.version import __version__

_LOG = logging.getLogger("pyweb")
_REPORT = 'please report it, with the output of `pyweb doctor` or of the page\'s "Check this device"'


class Outcome(NamedTuple):
    probe: Probe
    error: float
    fault: str
    """What went wrong, or an empty text."""
    kernels: set[str]


async def verify(device: Device, wanted: Sequence[Probe]) -> None:
    """Runs the exact probes that this adapter has not passed. If one fails, it is left with portable kernels."""
    gpu, wanted = device.capabilities, [probe for probe in wanted if not probe.rounds]
    if not (fault := await _first_fault(device, wanted)):
        return
    if (portable := _portable(gpu)) != gpu:
        device.capabilities = portable
        if not await _first_fault(device, wanted):
            _LOG.warning("On %s, %s. So slower, portable kernels are used; %s.", gpu.adapter, fault, _REPORT)
            return
    raise DeviceError(f"on {gpu.adapter}, {fault}; update the GPU's driver or use another device, and {_REPORT}")


async def trusted(device: Device, tuning: Tuning, wanted: Sequence[Probe]) -> Tuning:
    """`tuning`, without its 8-bit products if they fail their probes."""
    if tuning.uses_int8 and (fault := await _first_fault(device, [probe for probe in wanted if probe.rounds])):
        _LOG.warning("On %s, %s. So products run in f32; %s.", device.capabilities.adapter, fault, _REPORT)
        return replace(tuning, int8_teraflops=0.0)
    return tuning


async def is_proven(gpu: Capabilities, tuning: Tuning, wanted: Sequence[Probe]) -> bool:
    """Whether `trusted` would accept `tuning` without running anything."""
    return not (tuning.uses_int8 and await _unproven(gpu, [probe for probe in wanted if probe.rounds]))


async def report(device: Device) -> dict[str, Any]:
    """Times the GPU and runs the probes afresh, for a bug report."""
    gpu = device.capabilities
    wanted = [probe for probe in probes.every_probe(gpu.kind == "hardware") if tuner.can_tune(gpu) or not probe.rounds]
    outcomes = await _run_all(device, [probe for probe in wanted if probe.runs_on(gpu)])
    errors = [each.error for each in outcomes if not each.probe.rounds and np.isfinite(each.error)]
    found = {
        "gpu": {name: value for name, value in asdict(gpu).items() if value is not None},
        "tuning": await _timed(device) if tuner.can_tune(gpu) else "none, since this is no hardware GPU with a clock",
        "kernels": sorted({kernel for each in outcomes for kernel in each.kernels}),
        "checks": {each.probe.name: each.fault or f"right, to {each.error:.0e}" for each in outcomes},
        "relative_error": max(errors, default=None),
        "agrees_with_numpy": not any(each.fault for each in outcomes),
    }
    if failed := [each.probe._replace(rounds=False) for each in outcomes if each.fault]:
        device.capabilities = _portable(gpu)
        found["portable_kernels_agree"] = not any(each.fault for each in await _run_all(device, failed))
    return found


def _portable(gpu: Capabilities) -> Capabilities:
    """The same GPU with no optional feature. Without timestamps it is never tuned, so no kernel rounds its inputs."""
    return Capabilities(gpu.adapter, gpu.kind, gpu.compiler, binding_bytes=gpu.binding_bytes)


async def _timed(device: Device) -> dict[str, Any] | str:
    try:
        tuning = await tuner.tune(device)
    except DeviceError as error:
        return f"failed: {error}"
    inputs = "f16, on matrix units" if tuning.uses_matrix_units else "8 bits" if tuning.uses_int8 else "f32"
    return {name: round(value, 1) for name, value in asdict(tuning).items()} | {"prompt_inputs": inputs}


async def _first_fault(device: Device, wanted: Sequence[Probe]) -> str:
    """Runs the probes that have not passed before, and describes the first failure.

    Only passes are remembered, so that a mended driver is noticed.
    """
    if device.capabilities.kind != "hardware":  # pyweb's own tests cover the software adapters.
        return ""
    key = _key(device.capabilities)
    outcomes = await _run_all(device, await _unproven(device.capabilities, wanted))
    if right := [each.probe.key for each in outcomes if not each.fault]:
        await host.remember(key, "\n".join([*(await host.recall(key)).splitlines(), *right]))
    return next((f"the check of {each.probe.name} {each.fault}" for each in outcomes if each.fault), "")


async def _unproven(gpu: Capabilities, wanted: Sequence[Probe]) -> list[Probe]:
    passed = (await host.recall(_key(gpu))).splitlines()
    return [probe for probe in wanted if probe.runs_on(gpu) and probe.key not in passed]


def _key(gpu: Capabilities) -> str:
    return f"check {__version__} {gpu}"


async def _run_all(device: Device, wanted: Sequence[Probe]) -> list[Outcome]:
    """The probes run side by side, since nearly all their time goes to compiling."""

    async def outcome(probe: Probe) -> Outcome:
        kernels: set[str] = set()
        try:
            found = await _run(device, probe, kernels)
        except DeviceError as failure:
            return Outcome(probe, np.inf, f"failed ({failure})", kernels)
        with closing(NumpyDevice()) as cpu:
            error = float(np.max([*map(_error, found, await _run(cpu, probe, kernels))]))
        return Outcome(probe, error, "" if error <= probe.tolerance else f"gave an error of {error:.1e}", kernels)

    tasks = []
    for probe in wanted:
        tasks.append(asyncio.ensure_future(outcome(probe)))
        await asyncio.sleep(0)  # Its shaders begin to compile before the next probe is recorded.
    return await asyncio.gather(*tasks)


def _error(found: NDArray[Any], expected: NDArray[Any]) -> float:
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(found.astype(np.float64) - expected) / np.linalg.norm(expected))


async def _run(device: Device, probe: Probe, kernels: set[str]) -> list[NDArray[Any]]:
    """The results of each of the probe's steps. The kernels that it ran are added to `kernels`."""
    workspace = Workspace(device)
    workspace.tuning = Tuning(int8_teraflops=float(probe.rounds))
    try:
        step = plain_step(workspace, MAX_SEQUENCES * PAGE)
        describe, graphs = probe.build(probes.Operands(workspace)), []
        for _, bucket, depth in probe.steps:
            graphs.append((graph := Graph(workspace, step, bucket, depth), out := describe(graph)))
            if isinstance(out, Value):
                out.store_in(workspace.allocate(Tensor(out.shape)))
        launches = [launch for graph, _ in graphs for launch in graph.launches]
        kernels.update(f"{launch.shader.name}: {launch.why}" for launch in launches)
        await workspace.compile_all(launches)
        results, position = [], 0
        for (count, _, _), (graph, out) in zip(probe.steps, graphs, strict=True):
            alone = [causal_rows([0], 0, seat * PAGE, seat) for seat in range(count * probe.batched)]
            rows = np.concatenate(alone) if alone else causal_rows([0] * count, position)
            program, position = await graph.link(), position + count
            device.write(step.buffer, 0, step_bytes(rows))
            data = await device.read(out.storage, out.nbytes // out.shape[0] * count, [program])
            results.append(np.array(np.frombuffer(data, out.dtype).tolist()))  # A record becomes a row of numbers.
        return results
    finally:
        workspace.release()
