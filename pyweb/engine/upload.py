"""Fills a blueprint's handles with a pack's weights."""

from collections import defaultdict
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import NamedTuple, Protocol

import numpy as np

from pyweb.errors import DeviceError, LoadError
from pyweb.models import Blueprint
from pyweb.nn.graph import Tensor, Workspace
from pyweb.nn.head import HostArray
from pyweb.nn.ops import Matrix
from pyweb.results import Progress
from pyweb.weights.formats import F32
from pyweb.weights.pack import Slice, StoredTensor

_STAGED_BYTES = 256 << 20


class Weights(Protocol):
    @property
    def tensors(self) -> Mapping[str, StoredTensor]: ...

    def slices(self, progress: Progress) -> AsyncGenerator[Slice, None]: ...


class _Place(NamedTuple):
    """Some `rows` of a stored tensor go into a handle, from `first` on: a row of a matrix, or else a number."""

    handle: Matrix | Tensor
    first: int
    rows: range
    scale: float | None


async def upload(workspace: Workspace, blueprint: Blueprint, weights: Weights, progress: Progress) -> None:
    _check_tensors(blueprint, weights.tensors)
    _check_memory(workspace, blueprint)
    places: defaultdict[str, list[_Place]] = defaultdict(list)
    for handle, names in blueprint.stacks.items():
        first, stacked = 0, []
        for name in names:
            tensor = weights.tensors[name]
            rows = blueprint.excerpts.get(handle, range(tensor.rows))
            first += blueprint.gaps.get(name, 0)
            places[name].append(_Place(handle, first, rows, blueprint.scales.get(handle)))
            stacked.append((tensor.format, len(rows)))
            first += len(rows) * (1 if isinstance(handle, Matrix) else tensor.cols)
        if isinstance(handle, Matrix):
            handle.allocate(workspace, stacked)
        elif isinstance(handle, HostArray):
            handle.buffer = np.zeros(handle.shape, np.float32)
        else:
            workspace.allocate(handle)
    for constant, compute in blueprint.constants.values():
        workspace.allocate(constant, compute().tobytes())
    await workspace.synchronize()  # so that running out of memory is reported before the download

    staged = 0
    async with aclosing(weights.slices(progress)) as slices:
        async for piece in slices:
            # WebGPU copies each write to staging memory, which would pile up if the source is faster than the GPU.
            if (staged := staged + sum(plane.size for plane in piece.planes.values())) > _STAGED_BYTES:
                await workspace.synchronize()
                staged = 0
            for place in places[piece.name]:
                _fill(workspace, place, piece, weights.tensors[piece.name])
    await workspace.synchronize()


def _fill(workspace: Workspace, place: _Place, piece: Slice, tensor: StoredTensor) -> None:
    start, stop = max(piece.first_row, place.rows.start), min(piece.first_row + piece.rows, place.rows.stop)
    if start >= stop:
        return
    planes = {
        name: piece.planes[name].slice((start - piece.first_row) * size, (stop - piece.first_row) * size)
        for name, size in tensor.format.row_bytes(tensor.cols).items()
    }
    handle, row = place.handle, start - place.rows.start
    if isinstance(handle, Matrix):
        handle.fill(workspace, place.first + row, stop - start, tensor.format, planes)
    elif isinstance(handle, HostArray):
        values = np.frombuffer(planes["values"].read(), np.float32)
        handle.array.reshape(-1)[row * tensor.cols :][: len(values)] = values
    else:
        stored = planes["values"]
        data = stored if place.scale is None else (np.frombuffer(stored.read(), np.float32) * place.scale).tobytes()
        workspace.device.write(handle.buffer, (place.first + row * tensor.cols) * 4, data)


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
