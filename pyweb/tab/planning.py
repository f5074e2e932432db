"""Decides what a tab will make of a model. It needs no browser, so `export --remote-models` decides the same."""

from typing import Any

from pyweb.errors import LoadError, Unsupported
from pyweb.host.protocols import Folder
from pyweb.models import wanted_tensors
from pyweb.tab.address import HubModel
from pyweb.weights.checkpoint import is_adapter
from pyweb.weights.convert import Conversion
from pyweb.weights.gguf.convert import GgufConversion
from pyweb.weights.manifest import MANIFEST, Manifest
from pyweb.weights.pack import TOKENIZER, Pack
from pyweb.weights.plan import Plan
from pyweb.weights.repository import Repository, check_not_gguf
from pyweb.weights.source import QUANTS, check_quant


class NotFound(LoadError):
    """There is no model of that name."""


class PlannedPack(Pack):
    """A pack that is not made yet, and of which only the settings can be read."""

    def __init__(self, plan: Plan, folder: Folder, model: HubModel | None) -> None:
        """`folder` is where it will be stored. The revision of `model` must be a commit."""
        self._settings = {name: data for name, data in plan.files.items() if name != TOKENIZER}
        super().__init__(folder, Manifest(plan.name, plan.quant, {}, plan.tensors, []), self._settings)
        self._plan, self._model = plan, model

    @property
    def size(self) -> int:
        """The bytes of the original weights, since those are what is fetched."""
        return sum(source.size for source in self._plan.sources.values())

    @property
    def listing(self) -> dict[str, Any]:
        """What a page knows of it. `origin` has the arguments with which `load` makes it, if it is from the Hub."""
        model, quant = self._model, self.quant if self.quant in QUANTS else "auto"
        origin = model and {"source": model.name, "revision": model.revision, "quant": quant}
        kind = {"embeds": self.pooling is not None, "transcribes": self.transcribes}
        sizes = {"size": self.size, "kept": self.manifest.size}
        return {"name": self.name, "url": self.folder.location, **sizes, "origin": origin, **kind}


def checked_conversion(repository: Repository, gguf: str | None, name: str, quant: str) -> Conversion | GgufConversion:
    if gguf:
        repacking = GgufConversion(repository, gguf, name, wanted_tensors)
        check_quant(quant, repacking.quant, name)
        return repacking
    if is_adapter(repository):
        cause = f"{name} has a LoRA adapter, which a browser does not merge"
        raise Unsupported(f"{cause}; make a pack of it with `pyweb convert`, and load that")
    check_not_gguf(repository, f"{name}:FILE" if "/" in name else "the only file")
    if "config.json" not in repository.files:
        raise NotFound(f"{repository.name} has no config.json or {MANIFEST}; give a checkpoint, a GGUF file or a pack")
    return Conversion(repository, quant, wanted_tensors, downloads=False)


def plan_of(conversion: Conversion | GgufConversion, name: str) -> Plan:
    # Comparing a stored output head with the token table would mean fetching both twice.
    plan = conversion.plan(compare_head=False) if isinstance(conversion, Conversion) else conversion.plan()
    return plan._replace(name=name)
