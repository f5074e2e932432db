"""Renders the Jinja templates in shaders/ to WGSL."""

import functools
from collections.abc import Hashable
from dataclasses import dataclass

import jinja2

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


@dataclass(frozen=True, eq=False)
class Shader:
    name: str
    source: str
    buffers: dict[str, bool]
    """The storage buffers in binding order, and whether each is written."""


@functools.lru_cache(maxsize=1024)
def render(kernel: str, gpu: Capabilities, /, **constants: Hashable) -> Shader:
    """A template declares each buffer once, with `reads` or `writes`; the WGSL and the layout both come from that."""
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
        weight_format=lambda name: _TEMPLATES.get_template(f"lib/formats/{name}.wgsl").module,
    )
    return Shader(kernel, source, buffers)
