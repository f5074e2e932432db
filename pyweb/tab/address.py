"""Where a tab looks for a model that is named by a Hub id or a URL."""

import os
import re
from hashlib import sha256
from typing import NamedTuple
from urllib.parse import quote, unquote

from pyweb.errors import BadArgument, LoadError
from pyweb.weights.parsing import is_count, is_inner_path, json_object
from pyweb.weights.source import hub_gguf, is_hub_id

HUB = "https://huggingface.co"
CONVERTED = "https://converted.invalid/"
"""The browser stores files by URL. Converted models are under this one, which is never fetched."""
_HUB_PATH = re.compile(r"([^/]+/[^/]+)(?:/(?:resolve|blob|tree)/([^/]+)(?:/(.+?))?)?/?")


def hub_url() -> str:
    """As natively, the variable `HF_ENDPOINT` names a mirror."""
    return (os.environ.get("HF_ENDPOINT") or HUB).rstrip("/")


def converted_prefix(source: str) -> str:
    return f"{CONVERTED}{sha256(source.encode()).hexdigest()[:16]}/"


def converted_location(source: str, version: str, quant: str, converter: str) -> str:
    return f"{converted_prefix(source)}{version}-{quant}-{converter}/"


class HubModel(NamedTuple):
    repository: str
    gguf: str | None
    revision: str

    @property
    def name(self) -> str:
        return self.repository + (f":{self.gguf}" if self.gguf else "")

    @property
    def listing_url(self) -> str:
        return f"{hub_url()}/api/models/{self.repository}/revision/{quote(self.revision, safe='')}?blobs=true"

    def file_url(self, file: str) -> str:
        return f"{hub_url()}/{self.repository}/resolve/{quote(self.revision, safe='')}/{quote(file)}"


def hub_model(source: str, revision: str | None) -> HubModel | None:
    """Reads a Hub id, `owner/repo:file.gguf`, or the URL of either on the Hub. Any other source gives None."""
    if source.startswith(prefix := f"{hub_url()}/"):
        path = re.split("[?#]", source.removeprefix(prefix))[0]
        if not (match := _HUB_PATH.fullmatch(path)):
            return None
        repository, own, file = (unquote(part or "") for part in match.groups())
        if file and not file.endswith(".gguf"):
            return None  # A folder inside a repository is treated like a folder at any other URL.
        if own and not is_inner_path(own):
            return None
        if revision and own and revision != own:
            raise BadArgument(f"{source} names the revision {own!r:.60} itself; leave the other one out")
        source, revision = repository + (f":{file}" if file else ""), revision or own
    if parts := hub_gguf(source):
        return HubModel(*parts, revision or "main")
    return HubModel(source, None, revision or "main") if is_hub_id(source) and not source.endswith(".gguf") else None


def read_listing(data: bytes, where: str) -> tuple[str, dict[str, int]]:
    """The commit, and the size of each of its files, from the Hub's answer at `listing_url`."""
    match json_object(data, where):
        case {"sha": str(commit), "siblings": [*siblings]} if re.fullmatch("[0-9a-f]{40}", commit):
            sizes = {}
            for sibling in siblings:
                match sibling:
                    case {"rfilename": str(name), "size": size} if is_count(size):
                        sizes[name] = size
            if len(sizes) == len(siblings):
                return commit, sizes
    raise LoadError(f"{where} did not answer as the Hub does; check any proxy, or sign in to the network")
