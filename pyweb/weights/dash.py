"""A pack's routers.json: which layers have a router for DASH sparse attention, and the settings they share."""

import json
from dataclasses import asdict, dataclass, replace

from pyweb.weights.parsing import damaged, is_count, is_positive, json_object

ROUTERS = "routers.json"
CANDIDATES = 16
"""A router's softmax is taken over this many best-scoring blocks."""


@dataclass(frozen=True)
class DashConfig:
    layers: tuple[str, ...] = ()
    """The attention modules that have a router, such as `model.layers.3.self_attn`. The others stay dense."""
    width: int = 128
    block: int = 32
    top_k: int = 12
    local_blocks: int = 4
    sink_blocks: int = 1
    """How many blocks at the start are always read. They get no prior, and count towards `top_k`."""
    theta: float = 10_000.0
    eps: float = 1e-6

    @property
    def window(self) -> int:
        return self.block * self.local_blocks

    @property
    def rows_read(self) -> int:
        return self.top_k * self.block + self.window

    def without_layers(self) -> "DashConfig":
        return replace(self, layers=())

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()


def read_dash_config(data: bytes, where: str) -> DashConfig:
    fields = json_object(data, where)
    if missing := [name for name in DashConfig.__annotations__ if name not in fields]:
        raise damaged(where, f"it has no {missing[0]}")
    dash = DashConfig(**{name: fields[name] for name in DashConfig.__annotations__})
    sizes = dash.width, dash.block, dash.top_k, dash.local_blocks, dash.sink_blocks
    if not (
        all(map(is_count, sizes))
        and isinstance(fields["layers"], list)
        and all(isinstance(layer, str) for layer in dash.layers)
        and all(map(is_positive, (dash.theta, dash.eps)))
        and dash.width in range(4, 257, 4)
        and dash.block in (16, 32, 64)
        and 0 < dash.local_blocks <= 64
        and dash.sink_blocks < dash.top_k <= CANDIDATES
    ):
        raise damaged(where, "one of the routers' settings is out of range")
    return replace(dash, layers=tuple(dash.layers))
