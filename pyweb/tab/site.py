"""Finds the models that a site lists in its site.json, and packs at a URL."""

from contextlib import suppress
from typing import NamedTuple

from pyweb import host
from pyweb.errors import LoadError
from pyweb.host.protocols import Folder
from pyweb.tab.address import HubModel
from pyweb.weights.manifest import MANIFEST, is_manifest
from pyweb.weights.parsing import json_object


class RemoteModel(NamedTuple):
    """A model that a site names and does not host."""

    source: str
    revision: str
    quant: str


class SiteModels(NamedTuple):
    packs: dict[str, str]
    """The URL of each, by name."""
    remote: dict[str, RemoteModel]

    @property
    def names(self) -> list[str]:
        return [*self.packs, *self.remote]


async def site_models() -> SiteModels:
    """A page that pyweb does not serve has none."""
    try:
        listed = json_object((await host.open_folder(".").fetch("site.json")).read(), "site.json")
        return SiteModels(
            {name: pack["url"] for pack in listed["packs"] for name in (pack["name"], *pack.get("aliases", ()))},
            {
                name: RemoteModel(**model["origin"])
                for model in listed.get("remote", ())
                for name in (model["name"], *model.get("aliases", ()))
            },
        )
    except (LoadError, AttributeError, KeyError, TypeError):
        return SiteModels({}, {})


async def find_pack(source: str, revision: str | None, model: HubModel | None) -> Folder | None:
    """The pack at this URL, or in this repository of the Hub. `owner/model` could be a relative URL too."""
    if model and model.gguf:
        return None
    locations = [*([] if revision else [source]), *([model.file_url("")] if model else [])]
    for folder in map(host.open_folder, dict.fromkeys(locations)):
        with suppress(LoadError):
            if is_manifest((await folder.fetch(MANIFEST)).read()):
                return folder
    return None
