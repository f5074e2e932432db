"""Resolves a source to a pack in a tab: one that the browser has stored, or one that will be converted as it loads."""

from pyweb import host
from pyweb.errors import BadArgument, LoadError
from pyweb.host.browser.model_files import absolute_url
from pyweb.tab import sources
from pyweb.tab.address import CONVERTED, HubModel, converted_location, hub_model
from pyweb.tab.pack import ConvertingPack
from pyweb.tab.planning import NotFound, checked_conversion, plan_of
from pyweb.tab.repository import PackFolder, TabRepository
from pyweb.tab.site import SiteModels, find_pack, site_models
from pyweb.tab.store import StoredConversion
from pyweb.weights.checkpoint import INDEX, has_weights
from pyweb.weights.convert import TEXT_FILES
from pyweb.weights.manifest import MANIFEST
from pyweb.weights.pack import TOKENIZER, Pack
from pyweb.weights.source import Origin, is_url


async def open_named(origin: Origin, quant: str) -> Pack:
    """Tries the site's own models, those converted here, a pack at that address, and last a model to convert."""
    if (source := str(origin.source)).startswith(CONVERTED):
        return await Pack.open(StoredConversion(source))
    site = SiteModels({}, {}) if is_url(source) else await site_models()
    if url := site.packs.get(str(origin)):
        return await Pack.open(host.open_folder(url))
    if origin.adapter not in (None, origin.source):
        cause = f"this site has no pack of {origin}, and a browser does not merge adapters"
        raise LoadError(f"{cause}; give `serve` or `export` the same --model, --adapter and --revision")
    revision = origin.revision
    if remote := site.remote.get(str(origin)):
        source, revision, quant = remote.source, remote.revision, remote.quant if quant == "auto" else quant
    model = hub_model(source, revision)
    if revision and not model:
        raise BadArgument(f"a revision picks a commit on the Hub, and {source} is not there; leave it out")
    # As natively, a Hub model that was converted once is used without asking the Hub.
    if model and (store := await StoredConversion.newest(model.name, model.revision, quant)):
        return await Pack.open(store)
    if not remote and (folder := await find_pack(source, revision, model)):
        return await Pack.open(folder)
    try:
        if model:
            return await _open(await sources.on_hub(model), model.gguf, model.name, quant, model.name, model)
        return await _open_url(absolute_url(source).rstrip("/"), quant)
    except NotFound as error:
        offer = f", or load one of this site's: {', '.join(site.names)}" if site.names else ""
        raise LoadError(f"{error}{offer}") from None


async def _open_url(url: str, quant: str) -> Pack:
    try:
        repository, gguf = await sources.at_url(url)
    except sources.NoAnswer:
        if store := await StoredConversion.newest(url, "", quant):
            return await Pack.open(store)
        raise
    return await _open(repository, gguf, gguf or repository.name.rpartition("/")[2], quant, url)


async def open_picked(choice: object, quant: str) -> Pack:
    repository, gguf = await sources.picked(choice)
    # Two checkpoints from one archive may have the same sizes and times, and differ only in their folders' names.
    key = f"{repository.name}/{repository.revision}"
    return await _open(repository, gguf, gguf or repository.name, quant, key)


async def _open(
    repository: TabRepository, gguf: str | None, name: str, quant: str, key: str, model: HubModel | None = None
) -> Pack:
    """Reads the config and the headers, and no weights. `key` names all versions of the model in the storage."""
    if not gguf and MANIFEST in repository.files and not has_weights(repository):
        return await Pack.open(PackFolder(repository))
    if not gguf:
        await repository.prefetch((*TEXT_FILES, INDEX))
    conversion = await repository.run(lambda: checked_conversion(repository, gguf, name, quant))
    store = StoredConversion(converted_location(key, repository.revision, conversion.quant, conversion.converter))
    await store.mark_for({model.revision, repository.revision} if model else {""}, {quant, conversion.quant})
    if await store.is_whole():
        return await Pack.open(store)
    plan = await repository.run(lambda: plan_of(conversion, name))
    tokenizer = await repository.whole_tokenizer(plan.files.pop(TOKENIZER))
    pinned = model and model._replace(revision=repository.revision)
    return ConvertingPack(plan, store, pinned, repository, tokenizer)
