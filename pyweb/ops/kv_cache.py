"""One layer's keys and values, in half precision."""

from dataclasses import dataclass, field

import numpy as np

from pyweb.graph import Tensor, Workspace, ceil_div
from pyweb.ops.heads import Heads
from pyweb.step import PAGE


@dataclass(eq=False)
class KvCache:
    heads: Heads
    context: int
    parts: dict[range, Tensor] = field(default_factory=dict)
    """`[page, KV head, key or value, slot, channel]` for a range of KV heads: pages first, so growing is one copy."""

    def grow(self, workspace: Workspace, slots: int) -> None:
        """Makes room for `slots` slots, keeping what is stored."""
        device, width = workspace.device, self.heads.octets * 8
        # The split is the one that the full context needs, so that it never changes.
        head_bytes = ceil_div(self.context, PAGE) * 2 * PAGE * width * 2
        together = max(1, device.capabilities.binding_bytes // head_bytes)
        # NumPy has no fast f16, so the cpu device keeps f32 values that were rounded to it.
        dtype = np.float32 if device.capabilities.kind == "cpu" else np.float16
        for first in range(0, self.heads.kv, together):
            kv_heads = range(first, min(first + together, self.heads.kv))
            larger = Tensor((ceil_div(slots, PAGE), len(kv_heads), 2, PAGE, width), dtype)
            self.parts[kv_heads] = workspace.enlarge(self.parts.get(kv_heads), larger)
