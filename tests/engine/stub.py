"""Engines of real shapes on a device that runs nothing, for counting what they ask of a large GPU."""

import asyncio

from pyweb import models
from pyweb.engine.engine import Engine
from pyweb.host.protocols import Capabilities
from pyweb.results import no_progress
from pyweb.weights.formats import F32, Q4TP, Q8
from pyweb.weights.manifest import StoredTensor
from tools.common.shapes import SHAPES

LARGE_GPU = Capabilities("stub", "hardware", "naga", 32, binding_bytes=2**31 - 4, workgroup_bytes=48 << 10)


class StubDevice:
    """Every read gives zeros."""

    def __init__(self, capabilities=LARGE_GPU):
        self.capabilities, self.compiled = capabilities, []

    def allocate(self, size):
        return object()

    async def compile(self, name, source, writable):
        self.compiled.append(name)

    def read(self, buffer, size, after=()):
        return asyncio.ensure_future(asyncio.sleep(0, bytes(size)))

    def _ignore(self, *arguments):
        pass

    free = write = copy = link = submit = close = _ignore


class _NoWeights:
    def __init__(self, specs, format):
        formats = {"matrix": format, "table": Q8, "vector": F32}
        self.tensors = {name: StoredTensor(spec.shape, formats[spec.role]) for name, spec in specs.items()}

    async def slices(self, progress):
        for piece in ():
            yield piece


async def stub_engine(shape, context, layers=None, device=None, exact=False, format=Q4TP, **options):
    """`shape` is a config, or the name of one."""
    config = (SHAPES[shape] if isinstance(shape, str) else shape) | ({"num_hidden_layers": layers} if layers else {})
    network, blueprint = models.build(config, context, **options)
    weights = _NoWeights(blueprint.specs, format)
    device = device or StubDevice()
    return await Engine.start(device, network, blueprint, weights, network.vocabulary, no_progress, exact)
