"""The options that `serve` and `export` share, and the site that they describe."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from pyweb import models
from pyweb.cli.options import DEFAULT_MODEL
from pyweb.results import Progress, no_progress
from pyweb.server.site import Site
from pyweb.settings import whole_number
from pyweb.sources import open_pack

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
) -> Site:
    context = None if context is None else whole_number("context", context, least=2)
    packs = [asyncio.run(open_pack(source, quant, progress)) for source in dict.fromkeys(sources or [DEFAULT_MODEL])]
    for pack in packs:
        # A context or config that the page would refuse is better heard of here.
        models.build(pack.config, context, embeds=pack.pooling is not None)
    return Site(packs, context)
