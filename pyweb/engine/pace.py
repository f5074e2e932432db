"""How far the decode loop runs ahead of the tokens that it has read."""

import time

from pyweb.graph import Workspace
from pyweb.ops.sample import RING

_SHORTEST_LEAD = 0.012


class Pace:
    """Work in flight must outlast a readback, or the GPU idles; but all of it is wasted when the answer stops."""

    def __init__(self, batches_in_flight: int, readback_seconds: float) -> None:
        self.batches_in_flight = batches_in_flight
        self.steps_a_batch = 1
        self._lead = max(3 * readback_seconds, _SHORTEST_LEAD)

    @classmethod
    async def measure(cls, workspace: Workspace) -> "Pace":
        """A readback takes 0.1 ms natively and 100 ms in Firefox."""
        readbacks = []
        for _ in range(2):
            started = time.perf_counter()
            await workspace.settle()
            readbacks.append(time.perf_counter() - started)
        # Where the CPU does the work, nothing would overlap.
        return cls(3 if workspace.device.capabilities.kind == "hardware" else 1, min(readbacks))

    def observe(self, steps: int, seconds: float) -> None:
        """A batch came back `seconds` after it was sent, when `steps` were in flight, its own included."""
        fitting = round(self._lead / self.batches_in_flight * steps / max(seconds, 1e-6))
        self.steps_a_batch = max(1, min(fitting, 2 * self.steps_a_batch, RING))
