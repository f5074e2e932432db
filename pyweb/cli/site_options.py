"""Builds the site that the flags of `serve`, `export` and `bench --browser` describe, and loads its models."""

import asyncio
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pyweb.cli.options import DEFAULT_MODEL
from pyweb.cli.terminal import notice
from pyweb.errors import BadArgument
from pyweb.loader import build_network, check_options, open_pack
from pyweb.results import Progress, no_progress
from pyweb.server.bundle import read_application
from pyweb.server.site import Site
from pyweb.weights.pack import Pack
from pyweb.weights.source import Origin, is_url

if TYPE_CHECKING:
    from pyweb.server.openai.runner import Runner


def build_site(
    sources: Sequence[str | Path] | None,
    quant: str = "auto",
    context: int | None = None,
    *,
    script: Path | None = None,
    page: Path | None = None,
    includes: Sequence[Path] | None = None,
    packages: Sequence[str | Path] | None = None,
    progress: Progress = no_progress,
    attention: str = "dense",
    api: bool = False,
    opened: dict[Origin, Pack] | None = None,
    adapter: str | Path | None = None,
    revision: str | None = None,
    kv_cache: str = "f16",
    exact: bool = False,
    remote: bool = False,
) -> Site:
    """Checks the flags and the developer's files before any download. With `api`, the models also run natively.

    `opened` keeps the packs by source, so that the next call with it does not look for them again.
    `adapter` and `revision` go with the first source. With `remote`, the site only names its models.
    """
    opened = {} if opened is None else opened
    context = check_options(context, attention, kv_cache=kv_cache)

    def open_packs(default: list[str]) -> dict[Origin, Pack]:
        named = sources or ([adapter] if adapter else default)
        if revision and not named:
            raise BadArgument("--revision goes with a --model, and this site has none; name one")
        origins = [Origin(source) if i else Origin(source, adapter, revision) for i, source in enumerate(named)]
        if remote:
            from pyweb.server.remote import remote_model  # The Hub's client is slow to import.

            opened.update({origin: remote_model(origin, quant) for origin in origins})
        return _open_packs(origins, quant, context, attention, kv_cache, progress, opened)

    if script is None:
        for flag, value in ("--page", page), ("--include", includes), ("--package", packages):
            if value:
                raise BadArgument(f"{flag} belongs to a script; name one with --script")
        served = list(open_packs([DEFAULT_MODEL]).values())
        if not api and not any(pack.generates for pack in served):  # Not an error: other sites may load these packs.
            kind = "A speech model" if served[0].transcribes else "An embedding model or a reranker"
            notice(f"{kind} cannot chat; add a --model that can, or call it from a --script.")
        return Site(served, context, attention=attention, kv_cache=kv_cache, exact=exact)

    given = {
        "context": context is not None,
        "attention": attention != "dense",
        "kv_cache": kv_cache != "f16",
        "exact": exact,
    }
    if not api and (name := next(filter(given.get, given), None)):
        raise BadArgument(f"--{name.replace('_', '-')} is for the chat; in a script, pass {name}= to pyweb.load")
    application = read_application(script, page, includes or (), packages or (), progress)
    if application.packages:
        notice(f"Packages: {', '.join(f'{each.name} {each.version}' for each in application.packages)}.")
    mentioned = application.script.mentions
    packs = open_packs([DEFAULT_MODEL] if mentioned(DEFAULT_MODEL) else [])
    # A source may be a private path, so the site lists it as an alias only if the script, which is public, has it too.
    public = [origin for origin in packs if all(mentioned(str(part)) for part in origin if part)]
    aliases = {str(origin): packs[origin] for origin in public if str(origin) != packs[origin].name}
    names = [*(origin.source for origin in public), *(pack.name for pack in packs.values())]
    for name in application.script.loaded_models():
        if name not in names and not is_url(name):
            notice(f"{script.name} loads {name}, which is not on this site; add --model {name} unless it is hosted.")
    return Site(list(packs.values()), None, application, aliases)


def load_for_api(
    runner: "Runner",
    packs: Sequence[Pack],
    device: str,
    context: int | None,
    attention: str,
    kv_cache: str,
    kv_cache_tokens: int | None,
    exact: bool,
    progress: Progress,
) -> None:
    for pack in packs:
        own = _load_options(pack, packs, context, attention, kv_cache)
        runner.load(pack, device, *own, progress, kv_cache_tokens, exact)


def _load_options(
    pack: Pack, packs: Iterable[Pack], context: int | None, attention: str, kv_cache: str
) -> tuple[int | None, str, str]:
    """Returns a pack's context, attention and KV cache. If a chat model is served, the others get the defaults."""
    beside_a_chat = not pack.generates and any(other.generates for other in packs)
    return (None, "dense", "f16") if beside_a_chat else (context, attention, kv_cache)


def _open_packs(
    origins: Sequence[Origin],
    quant: str,
    context: int | None,
    attention: str,
    kv_cache: str,
    progress: Progress,
    opened: dict[Origin, Pack],
) -> dict[Origin, Pack]:
    for origin in origins:
        if origin not in opened:
            opened[origin] = asyncio.run(open_pack(origin.source, quant, progress, origin.adapter, origin.revision))
    packs = {origin: opened[origin] for origin in origins}
    for pack in packs.values():
        # Building the network raises now for a context or config that would otherwise fail in the visitor's tab.
        build_network(pack, *_load_options(pack, packs.values(), context, attention, kv_cache))
    return packs
