"""Renders the Jinja templates in shaders/ to WGSL, and gives them the constants and structs that Python defines."""

import asyncio
import functools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from pyweb.host.protocols import Capabilities
from pyweb.host.resources import SHADERS

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(SHADERS),
    undefined=jinja2.StrictUndefined,
    line_statement_prefix="#",
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)
_TEMPLATES.filters["weight_format"] = lambda name: _TEMPLATES.get_template(f"lib/formats/{name}.wgsl").module
_TYPE_NAMES: dict[np.dtype[Any], str] = {np.dtype("<u4"): "u32", np.dtype("<f4"): "f32"}


def share(**constants: object) -> None:
    """Makes constants visible to every template by name, so that no shader repeats their values."""
    _TEMPLATES.globals.update(constants)


def struct(name: str, fields: list[Any]) -> np.dtype[np.void]:
    """A NumPy record type, which a template declares in WGSL with `{{ <name>_struct }}`.

    Fields are 4-byte numbers, such structs, or arrays of either. A last array of length 0 takes the rest of its buffer.
    """
    record: np.dtype[np.void] = np.dtype(fields)
    members = ", ".join(f"{field[0]}: {_type_name(record[field[0]])}" for field in fields)
    _TYPE_NAMES[record] = name
    share(**{f"{name}_struct": f"struct {name} {{ {members} }}"})
    return record


def _type_name(dtype: np.dtype[Any]) -> str:
    if not dtype.shape:
        return _TYPE_NAMES[dtype]
    return f"array<{_TYPE_NAMES[dtype.base]}{f', {dtype.shape[0]}' if dtype.shape[0] else ''}>"


@dataclass(frozen=True, eq=False)
class Shader:
    name: str
    source: str
    buffers: dict[str, bool]
    """The storage buffers in binding order, and whether each is written."""


async def parse_while_waiting(awaited: "asyncio.Future[Any]") -> None:
    """Parses templates until `awaited` is done, so that the first token need not wait for that."""
    for name in _TEMPLATES.list_templates(["wgsl"]):
        await asyncio.sleep(0)
        if awaited.done():
            break
        _TEMPLATES.get_template(name)


@functools.lru_cache(maxsize=1024)
def render(kernel: str, gpu: Capabilities, /, **constants: Hashable) -> Shader:
    """Renders `shaders/<kernel>.wgsl`. Its calls of `reads` and `writes` give both the WGSL bindings and the layout."""
    buffers: dict[str, bool] = {}

    def declare(name: str, kind: str, *, writable: bool) -> str:
        buffers[name] = writable
        access = "read_write" if writable else "read"
        return f"@group(0) @binding({len(buffers) - 1}) var<storage, {access}> {name}: {kind};"

    source = _TEMPLATES.get_template(f"{kernel}.wgsl").render(
        constants,
        gpu=gpu,
        reads=functools.partial(declare, writable=False),
        writes=functools.partial(declare, writable=True),
    )
    return Shader(kernel, source, buffers)
