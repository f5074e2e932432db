"""Times the product kernels on the GPU itself, since WebGPU tells nothing of its size or of what it is fast at."""

import json
import logging
import math
import statistics
from contextlib import suppress
from dataclasses import asdict, replace

import numpy as np

from pyweb import host
from pyweb.errors import DeviceError
from pyweb.host.protocols import Capabilities, Device
from pyweb.nn.graph import Graph, Tensor, Workspace
from pyweb.nn.ops import Linear, Matrix
from pyweb.nn.ops.linear import Epilogue, launch_product
from pyweb.nn.ops.tiles import INT8, UNITS, Tile, f32_tiles
from pyweb.nn.step import causal_rows, step_bytes, step_type
from pyweb.nn.tuning import Tuning
from pyweb.version import __version__
from pyweb.weights.formats import FORMATS, Floats

_LOG = logging.getLogger("pyweb")
_ROWS, _OUTPUTS, _COLS = 512, 8192, 1024
"""A gated product of 17 GFLOP: several waves of tiles on the largest GPU, and 17 ms on one of a teraflop."""
_RUNS, _LONE_RUNS = 3, 16
_LONG_RUN_SECONDS = 0.02
"""A run this long is timed well enough at once, and repeating it would hold up a slow GPU's other work."""
_CHECKED = 128 * _OUTPUTS
"""How many of the product's first results are compared."""
_PERIOD = 4099
"""The operands repeat this many random numbers. It is a prime, so that rows differ."""
_TOLERANCES = {8: 5e-2, 16: 5e-3}
"""The relative error that rounding to so many bits may cause. A wrong kernel's is near 1."""


def can_tune(gpu: Capabilities) -> bool:
    return gpu.kind == "hardware" and gpu.timestamps


async def recall(gpu: Capabilities) -> Tuning | None:
    """The result of an earlier `tune` on this adapter, by this release."""
    with suppress(TypeError, ValueError):  # A record that is missing or damaged is measured again.
        tuning = Tuning(**json.loads(await host.recall(_key(gpu))))
        if type(tuning.cores) is int and tuning.cores > 0 and math.isfinite(sum(asdict(tuning).values())):
            return tuning
    return None


async def tune(device: Device) -> Tuning:
    """Times the kernels by the GPU's own clock, so that other work may go on, and keeps the result for `recall`.

    If that clock stands still or is too coarse, the result is the default tuning.
    """
    gpu, product = device.capabilities, _TimedProduct(Workspace(device))
    try:
        expected, f32_speed, cores = await product.run(f32_tiles(gpu)[-1])
        if not cores:
            return Tuning()

        async def speed(tile: Tile) -> float:
            found, teraflops, _ = await product.run(tile)
            if not np.linalg.norm(found - expected) <= _TOLERANCES[tile.bits] * np.linalg.norm(expected):
                raise DeviceError("its results are wrong")
            return teraflops

        speeds = dict.fromkeys((INT8, UNITS), 0.0)
        for tile in (INT8, UNITS) if gpu.matrix_units and gpu.workgroup_bytes >= 32 << 10 else (INT8,):
            try:
                speeds[tile] = await speed(tile)
            except DeviceError as error:
                await product.workspace.synchronize()  # This raises if the device itself has failed.
                _LOG.warning("Prompts run without the kernel %s on %s: %s.", tile.kernel, gpu.adapter, error)
        # An idle GPU raises its clock on the way, which must not pass for a later kernel's gain.
        f32_speed = max(f32_speed, (await product.run(f32_tiles(gpu)[-1]))[1])
    finally:
        product.workspace.release()
    tuning = Tuning(cores, f32_speed, *speeds.values())
    await host.remember(_key(gpu), json.dumps(asdict(tuning)))
    return tuning


def _key(gpu: Capabilities) -> str:
    return f"tuning {__version__} {gpu}"


class _TimedProduct:
    """One product of random numbers, which each kernel computes in turn."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace, random = workspace, np.random.default_rng(0)
        self._step = workspace.allocate(Tensor((), step_type(1)), step_bytes(causal_rows([0] * _ROWS, 0)))
        x = np.resize(random.standard_normal(_PERIOD, np.float32), (_ROWS, _COLS))
        self._x = workspace.allocate(Tensor(x.shape), x.tobytes())
        self._out = workspace.allocate(Tensor((_ROWS, _OUTPUTS)))
        self._weights = Matrix(_OUTPUTS, _COLS)
        self._weights.allocate(workspace, [(FORMATS["q4_0"], _OUTPUTS)])
        # These bytes serve as any plane: two of them make an f16 scale of a moderate size.
        (part,) = self._weights.parts
        numbers = random.uniform(0.01, 0.02, _PERIOD).astype(np.float16)
        workspace.device.write(part.tensor.buffer, 0, np.resize(numbers, part.tensor.nbytes // 2).tobytes())

    async def run(self, tile: Tile) -> tuple[Floats, float, int]:
        """The first results, the teraflops, and how many times faster the whole GPU is than one workgroup alone.

        That last number is 0 if the clock did not move.
        """
        device, graph = self.workspace.device, Graph(self.workspace, self._step, _ROWS, 0)
        epilogue = Epilogue(graph.view(self._out), (None, None), "silu", None)
        launch_product(graph.view(self._x), (Linear(self._weights),) * 2, tile.variant(graph.gpu), epilogue)
        device.write(self._out.buffer, 0, bytes(4 * _CHECKED))
        results = np.frombuffer(await device.read(self._out.buffer, 4 * _CHECKED, [await graph.link()]), np.float32)
        *_, dispatch = await self.workspace.dispatches(graph.launches)
        # A browser rounds each timestamp to 0.1 ms or so, which the mean of several runs makes up for.
        lone = statistics.fmean(await device.time([replace(dispatch, grid=(1, 1, 1))] * _LONE_RUNS))
        runs = await device.time([dispatch])
        while len(runs) < _RUNS and runs[0] < _LONG_RUN_SECONDS:
            runs += await device.time([dispatch])
        whole = statistics.median(runs)
        cores = 1 << round(math.log2(max(math.prod(dispatch.grid) * lone / whole, 1))) if lone and whole else 0
        return results, 4e-12 * _ROWS * _OUTPUTS * _COLS / max(whole, 1e-6), cores
