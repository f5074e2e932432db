"""Fills a blueprint's handles with a pack's weights."""

import math
from collections.abc import AsyncIterator, Mapping
from typing import Protocol

from pyweb.errors import DeviceError, LoadError
from pyweb.models import Blueprint
from pyweb.nn.graph import Tensor, Workspace
from pyweb.nn.ops import Matrix
from pyweb.results import Progress
from pyweb.weights.formats import F32
from pyweb.weights.pack import Slice, StoredTensor

_STAGED_BYTES = 256 << 20


class Weights(Protocol):
    @property
    def tensors(self) -> Mapping[str, StoredTensor]: ...

    def slices(self, progress: Progress) -> AsyncIterator[Slice]: ...


async def upload(workspace: Workspace, blueprint: Blueprint, weights: Weights, progress: Progress) -> None:
    _check_tensors(blueprint, weights.tensors)
    _check_memory(workspace, blueprint)
    places: dict[str, tuple[Matrix | Tensor, int]] = {}
    for handle, names in blueprint.stacks.items():
        stored = [weights.tensors[name] for name in names]
        if isinstance(handle, Matrix):
            handle.allocate(workspace, [(tensor.format, tensor.shape[0]) for tensor in stored])
        else:
            workspace.allocate(handle)
        offset = 0  # in a matrix's rows, or a vector's numbers
        for name, tensor in zip(names, stored, strict=True):
            places[name] = handle, offset
            offset += tensor.shape[0] if isinstance(handle, Matrix) else math.prod(tensor.shape)
    for constant, compute in blueprint.constants.values():
        workspace.allocate(constant, compute().tobytes())
    await workspace.synchronize()  # so that running out of memory is reported before the download

    staged = 0
    async for piece in weights.slices(progress):
        # WebGPU copies each write to staging memory, which would pile up if the source is faster than the GPU.
        if (staged := staged + sum(plane.size for plane in piece.planes.values())) > _STAGED_BYTES:
            await workspace.synchronize()
            staged = 0
        match places.get(piece.name):
            case Matrix() as matrix, offset:
                matrix.fill(
                    workspace, offset + piece.first_row, piece.rows, weights.tensors[piece.name].format, piece.planes
                )
            case Tensor() as vector, offset:
                first = offset + piece.first_row * weights.tensors[piece.name].cols
                workspace.device.write(vector.buffer, first * 4, piece.planes["values"])
    await workspace.synchronize()


def _check_tensors(blueprint: Blueprint, stored: Mapping[str, StoredTensor]) -> None:
    for name, spec in blueprint.specs.items():
        tensor = stored.get(name)
        if tensor is None or tensor.shape != spec.shape or (spec.role == "vector" and tensor.format is not F32):
            found = f"{list(tensor.shape)} in {tensor.format.name}" if tensor else "missing"
            raise LoadError(
                f"the pack's {name} is {found}, but its config asks for a {spec.role} of {list(spec.shape)}; "
                "convert the model again"
            )


def _check_memory(workspace: Workspace, blueprint: Blueprint) -> None:
    needed, free = blueprint.parameters * 4, workspace.device.capabilities.memory_bytes
    if free is not None and needed > free:
        raise DeviceError(
            f"the cpu device needs {needed / 1e9:.1f} GB for this model's weights, and {free / 1e9:.1f} GB is free; "
            "use a smaller model or a GPU"
        )
