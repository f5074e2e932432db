"""Describes a Hub model for a site that names it and does not host it. Only its settings and headers are fetched."""

from collections.abc import Sequence

import numpy as np

from pyweb import host
from pyweb.errors import BadArgument
from pyweb.host.protocols import Blob
from pyweb.results import Progress, no_progress
from pyweb.tab.address import HubModel, converted_location
from pyweb.tab.planning import PlannedPack, checked_conversion, plan_of
from pyweb.weights.gguf.blocks import Bytes
from pyweb.weights.hub import HubRepository
from pyweb.weights.source import Origin, hub_gguf, is_hub_id


class _WithoutWeights(HubRepository):
    def fetch(self, names: Sequence[str], progress: Progress = no_progress) -> None:
        pass

    def read(self, name: str) -> Blob:
        super().fetch([name])
        return super().read(name)

    def read_range(self, name: str, start: int, stop: int) -> Bytes:
        return np.frombuffer(self.download_range(name, start, stop), np.uint8)


def remote_model(origin: Origin, quant: str) -> PlannedPack:
    """Refuses now whatever a visitor's tab would refuse, and pins the commit."""
    name = str(origin.source)
    if origin.adapter or not (hub_gguf(name) or is_hub_id(name)):
        cause = f"--remote-models takes Hub ids and owner/repo:file.gguf with no adapter, and not {origin}"
        raise BadArgument(f"{cause}; put that model on the Hub, or leave the flag out")
    repository_id, gguf = hub_gguf(name) or (name, None)
    repository = _WithoutWeights(repository_id, origin.revision)
    if repository.needs_login:
        raise BadArgument(
            f"{repository_id} is gated or private, so visitors cannot fetch it; leave --remote-models out"
        )
    conversion = checked_conversion(repository, gguf, name, quant)
    location = converted_location(name, repository.revision, conversion.quant, conversion.converter)
    model = HubModel(repository_id, gguf, repository.revision)
    return PlannedPack(plan_of(conversion, name), host.open_folder(location), model)
