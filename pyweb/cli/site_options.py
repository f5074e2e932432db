"""The options that `serve` and `export` share, and the site that they describe."""

import asyncio
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from pyweb.cli.options import DEFAULT_MODEL
from pyweb.cli.terminal import notice
from pyweb.errors import BadArgument
from pyweb.loader import build_network, check_options, open_pack
from pyweb.results import Progress, no_progress
from pyweb.server.bundle import read_application
from pyweb.server.site import Site
from pyweb.weights.pack import Pack
from pyweb.weights.source import is_url

ModelsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--model",
        help="A Hub id, a checkpoint folder, a GGUF file, or a pack's folder or URL. Repeat it for more.",
        show_default=DEFAULT_MODEL,
    ),
]
ScriptOption = Annotated[
    Path | None, typer.Option(help="A Python file whose @pyweb.expose functions take the chat's place.")
]
PageOption = Annotated[Path | None, typer.Option(help="An HTML file that calls the script, in place of the form.")]
IncludeOption = Annotated[
    list[Path] | None, typer.Option("--include", help="A folder or file that the script or page needs. Repeatable.")
]
PackageOption = Annotated[
    list[Path] | None, typer.Option("--package", help="A pure Python wheel that the script needs. Repeatable.")
]


def build_site(
    sources: Sequence[str] | None,
    quant: str = "auto",
    context: int | None = None,
    script: Path | None = None,
    page: Path | None = None,
    includes: Sequence[Path] | None = None,
    packages: Sequence[Path] | None = None,
    progress: Progress = no_progress,
    attention: str = "dense",
    api: bool = False,
) -> Site:
    """The developer's own files are checked first, before any download. `api` says that the packs also run natively."""
    context = check_options(context, attention)
    if script is None:
        if given := [
            flag for flag, value in (("--page", page), ("--include", includes), ("--package", packages)) if value
        ]:
            raise BadArgument(f"{given[0]} belongs to a script; name one with --script.")
        offered = list(_open_packs(sources or [DEFAULT_MODEL], quant, context, attention, progress).values())
        if not api and all(pack.pooling for pack in offered):  # No error, since other sites may load the packs.
            notice("An embedding model cannot chat; add a --model that can, or call it from a --script.")
        return Site(offered, context, attention=attention)

    if not api and (name := "context" if context is not None else "attention" if attention != "dense" else None):
        raise BadArgument(f"--{name} is for the chat; in a script, pass {name}= to pyweb.load.")
    application = read_application(script, page, includes or (), packages or ())
    mentioned = application.script.mentions
    packs = _open_packs(
        sources or ([DEFAULT_MODEL] if mentioned(DEFAULT_MODEL) else []), quant, context, attention, progress
    )
    # A source may be a private path, so it is listed only if the script, which is public, spells it out anyway.
    aliases = {source: pack for source, pack in packs.items() if source != pack.name and mentioned(source)}
    names = [*aliases, *(pack.name for pack in packs.values())]
    for name in application.script.loaded_models():
        if name not in names and not is_url(name):
            notice(f"{script.name} loads {name}, which is not on this site; add --model {name} unless it is hosted.")
    return Site(list(packs.values()), None, application, aliases)


def load_options(pack: Pack, packs: Iterable[Pack], context: int | None, attention: str) -> tuple[int | None, str]:
    """Beside a chat model, an embedding model keeps its own attention and its often far shorter context."""
    return (None, "dense") if pack.pooling and not all(other.pooling for other in packs) else (context, attention)


def _open_packs(
    sources: Sequence[str], quant: str, context: int | None, attention: str, progress: Progress
) -> dict[str, Pack]:
    packs = {source: asyncio.run(open_pack(source, quant, progress)) for source in dict.fromkeys(sources)}
    for pack in packs.values():
        # A context or config that the page would refuse is better heard of here.
        build_network(pack, *load_options(pack, packs.values(), context, attention))
    return packs
