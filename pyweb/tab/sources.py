"""Lists a model's files on the Hub, under a URL or among those that the visitor picked, and explains their errors."""

import os
from collections.abc import Iterable, Mapping
from functools import partial
from hashlib import sha256
from urllib.parse import quote, unquote, urlsplit

from pyweb.errors import BadArgument, LoadError
from pyweb.host.browser import model_files
from pyweb.host.browser.model_files import HttpError, ModelFile
from pyweb.tab.address import HubModel, hub_url, read_listing
from pyweb.tab.planning import NotFound
from pyweb.tab.repository import TabRepository, together
from pyweb.weights.checkpoint import INDEX, SINGLE
from pyweb.weights.convert import TEXT_FILES
from pyweb.weights.manifest import MANIFEST
from pyweb.weights.parsing import MAX_BYTES, check_size, is_inner_path, json_object
from pyweb.weights.repository import ADAPTER_CONFIG, DENSE_WEIGHTS, gguf_parts

_MOST_WEIGHT_FILES = 1000
"""Under a plain URL there is no listing, so each file costs a request of its own."""
_SET_TOKEN = 'give a token (in Python, as os.environ["HF_TOKEN"])'


class NoAnswer(LoadError):
    """The network or the server failed, so a stored conversion may stand in."""


async def on_hub(model: HubModel) -> TabRepository:
    """The revision is looked up once, and every file is then asked for by its commit."""
    token = os.environ.get("HF_TOKEN", "").strip() or None
    if token and not (token.isascii() and token.isprintable()):
        raise BadArgument("HF_TOKEN has characters that no token has; copy it again")
    explain = partial(_hub_error, model, token is not None)
    try:
        listing = await model_files.download(model.listing_url, MAX_BYTES, token)
    except HttpError as error:
        raise explain(error) from None
    commit, sizes = read_listing(listing.read(), hub_url())
    url = model._replace(revision=commit).file_url
    files = {name: ModelFile(url(name), size, token=token) for name, size in sizes.items()}
    return TabRepository(model.repository, commit, files, explain)


async def at_url(address: str) -> tuple[TabRepository, str | None]:
    """A checkpoint's folder, or a GGUF file and its name. With no listing, each file that may be there is tried."""
    url = urlsplit(address)
    folder, _, last = url.path.rpartition("/")
    gguf = unquote(last) if last.lower().endswith(".gguf") else None
    folder = folder if gguf else url.path.rstrip("/")
    name = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{folder}"  # A query may hold a signature.

    async def found(names: Iterable[str]) -> dict[str, ModelFile]:
        if len(names := list(names)) > _MOST_WEIGHT_FILES:
            raise LoadError(f"{name} has its weights in over {_MOST_WEIGHT_FILES:,} files; save it in fewer")
        urls = [url._replace(path=f"{folder}/{quote(each)}", fragment="").geturl() for each in names]
        files = await together(map(model_files.describe, urls))
        return {each: file for each, file in zip(names, files, strict=True) if file}

    try:
        usual = (*TEXT_FILES, MANIFEST, ADAPTER_CONFIG, SINGLE, INDEX, *DENSE_WEIGHTS.values())
        files = await found(gguf_parts(gguf) if gguf else usual)
        if INDEX in files and SINGLE not in files:
            check_size(files[INDEX].size, where := f"{name}/{INDEX}")
            homes = json_object((await files[INDEX].read()).read(), where).get("weight_map")
            files |= await found(sorted({*filter(is_inner_path, homes.values())}) if isinstance(homes, dict) else ())
    except HttpError as error:
        raise _host_error(error) from None
    if gguf and not files:
        raise NotFound(f"there is no file {name}/{gguf}, or its host refuses HEAD requests; check the address")
    if unmarked := next((each for each, file in files.items() if not file.version), None):
        cause = (
            f"{name}/{unmarked} comes with no ETag or Last-Modified, so a change during the download would go unseen"
        )
        raise LoadError(f"{cause}; have its host send one, or download the model and open it from the disk")
    return TabRepository(name, _fingerprint(files), files, _host_error), gguf


async def picked(choice: object) -> tuple[TabRepository, str | None]:
    """The visitor's files, and the name of the GGUF file if they are one model of that kind."""
    folder, files = await model_files.picked_files(choice)
    models = sorted({gguf_parts(name)[0] for name in files if name.lower().endswith(".gguf")})
    if len(files) == 1 and not (only := next(iter(files))).endswith((".safetensors", ".json")):
        models = [only]  # Some programs store GGUF files under a hash.
    gguf = models[0] if len(models) == 1 and "config.json" not in files else None
    return TabRepository(folder or "your files", _fingerprint(files), files, _disk_error), gguf


def _fingerprint(files: Mapping[str, ModelFile]) -> str:
    """Stands in for a commit, where there is none."""
    versions = sorted((name, file.size, file.version) for name, file in files.items())
    return sha256(repr(versions).encode()).hexdigest()[:40]


def _hub_error(model: HubModel, has_token: bool, error: HttpError) -> LoadError:
    name, page = model.repository, f"{hub_url()}/{model.repository}"
    if error.code == "GatedRepo":
        way = "with the account that your token belongs to" if has_token else f"and {_SET_TOKEN}"
        return LoadError(f"{name} is gated; accept its terms at {page} {way}")
    if error.code == "RevisionNotFound":
        return LoadError(f"{name} has no such revision; name a commit, tag or branch that {page} lists")
    if error.url == model.listing_url and error.status in (401, 404):
        if has_token and error.code != "RepoNotFound":
            return LoadError(f"{hub_url()} refused your token for {name}; correct it")
        # The Hub answers alike for a private and a missing model, so as not to reveal private names.
        return NotFound(f"{name} is not a model on the Hub; check the spelling or, if it is private, {_SET_TOKEN}")
    if error.status == 429:
        return NoAnswer(
            f"the Hub has limited this network's requests; wait five minutes, and the load of {name} resumes"
        )
    if error.code == "Unreachable":
        return NoAnswer(f"{name} is not stored in this browser yet, and {hub_url()} is out of reach; go online")
    return _host_error(error)


def _host_error(error: HttpError) -> LoadError:
    url, from_disk = error.url.partition("?")[0], "or download the model and open it from the disk"
    match error.code:
        case "Unreachable":  # A browser does not tell a page which of the two it was.
            cause = f"{url} is out of reach, or its host does not let other sites read it (CORS)"
            return NoAnswer(f"{cause}; check the network, have it send Access-Control-Allow-Origin, {from_disk}")
        case "NoRanges":
            return LoadError(f"the host of {url} does not serve ranges of a file; use one that does, {from_disk}")
        case "Changed":
            return LoadError(f"{url} changed during the download; load it again")
    kind = LoadError if 400 <= error.status < 500 and error.status != 429 else NoAnswer
    return kind(f"cannot load {url}: {error.reason}; check the address and the server, then try again")


def _disk_error(error: HttpError) -> LoadError:
    return LoadError(f"cannot read {error.url}, which may have changed since it was picked; pick it again")
