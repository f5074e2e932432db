"""Builds the site that the flags of `serve`, `export` and `bench --browser` describe."""

import asyncio
from collections.abc import Iterable, Sequence
from pathlib import Path

from pyweb.cli.options import DEFAULT_MODEL
from pyweb.cli.terminal import notice
from pyweb.errors import BadArgument
from pyweb.loader import build_network, check_options, open_pack
from pyweb.results import Progress, no_progress
from pyweb.server.bundle import read_application
from pyweb.server.site import Site
from pyweb.weights.pack import Pack
from pyweb.weights.source import is_url


def build_site(
    sources: Sequence[str] | None,
    quant: str = "auto",
    context: int | None = None,
    script: Path | None = None,
    page: Path | None = None,
    includes: Sequence[Path] | None = None,
    packages: Sequence[str | Path] | None = None,
    progress: Progress = no_progress,
    attention: str = "dense",
    api: bool = False,
    opened: dict[str, Pack] | None = None,
) -> Site:
    """Checks the flags and the developer's files before any download. With `api`, the models also run natively.

    `opened` keeps the packs by source, so that the next call with it does not look for them again.
    """
    opened = {} if opened is None else opened
    context = check_options(context, attention)
    if script is None:
        for flag, value in ("--page", page), ("--include", includes), ("--package", packages):
            if value:
                raise BadArgument(f"{flag} belongs to a script; name one with --script")
        served = list(_open_packs(sources or [DEFAULT_MODEL], quant, context, attention, progress, opened).values())
        if not api and all(pack.pooling for pack in served):  # Not an error: other sites may load these packs.
            notice("An embedding model or a reranker cannot chat; add a --model that can, or call it from a --script.")
        return Site(served, context, attention=attention)

    if not api and (name := "context" if context is not None else "attention" if attention != "dense" else None):
        raise BadArgument(f"--{name} is for the chat; in a script, pass {name}= to pyweb.load")
    application = read_application(script, page, includes or (), packages or (), progress)
    if application.packages:
        notice(f"Packages: {', '.join(f'{each.name} {each.version}' for each in application.packages)}.")
    mentioned = application.script.mentions
    sources = sources or ([DEFAULT_MODEL] if mentioned(DEFAULT_MODEL) else [])
    packs = _open_packs(sources, quant, context, attention, progress, opened)
    # A source may be a private path, so the site lists it as an alias only if the script, which is public, has it too.
    aliases = {source: pack for source, pack in packs.items() if source != pack.name and mentioned(source)}
    names = [*aliases, *(pack.name for pack in packs.values())]
    for name in application.script.loaded_models():
        if name not in names and not is_url(name):
            notice(f"{script.name} loads {name}, which is not on this site; add --model {name} unless it is hosted.")
    return Site(list(packs.values()), None, application, aliases)


def load_options(pack: Pack, packs: Iterable[Pack], context: int | None, attention: str) -> tuple[int | None, str]:
    """Returns a pack's context and attention. If a chat model is served, those flags do not apply to embedders."""
    return (None, "dense") if pack.pooling and not all(other.pooling for other in packs) else (context, attention)


def _open_packs(
    sources: Sequence[str], quant: str, context: int | None, attention: str, progress: Progress, opened: dict[str, Pack]
) -> dict[str, Pack]:
    for source in sources:
        if source not in opened:
            opened[source] = asyncio.run(open_pack(source, quant, progress))
    packs = {source: opened[source] for source in sources}
    for pack in packs.values():
        # Building the network raises now for a context or config that would otherwise fail in the visitor's tab.
        build_network(pack, *load_options(pack, packs.values(), context, attention))
    return packs
