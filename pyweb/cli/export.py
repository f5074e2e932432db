"""`pyweb export`: the site that `serve` sends, as a folder for any static host."""

from pathlib import Path
from typing import Annotated

import typer

from pyweb.cli.options import AttentionOption, ContextOption, QuantOption
from pyweb.cli.site_options import IncludeOption, ModelsOption, PackageOption, PageOption, ScriptOption, build_site
from pyweb.cli.terminal import notice, progress_bars
from pyweb.server.export import check_replaceable, write_site
from pyweb.server.runtime import ensure_runtime
from pyweb.server.site import site_files


def export(
    out: Annotated[Path, typer.Argument(help="A new or empty folder, or an earlier export.")],
    model: ModelsOption = None,
    quant: QuantOption = "auto",
    context: ContextOption = None,
    attention: AttentionOption = "dense",
    script: ScriptOption = None,
    page: PageOption = None,
    include: IncludeOption = None,
    package: PackageOption = None,
) -> None:
    """Write the page, the browser runtime and the models as a static site."""
    check_replaceable(out)  # before any download
    with progress_bars() as progress:
        site = build_site(model, quant, context, script, page, include, package, progress, attention)
        size = write_site(site_files(site, ensure_runtime(progress)), out, progress)
    models = ", ".join(pack.name for pack in site.packs) or "no model"
    notice(
        f"Wrote {size / 1e6:,.1f} MB, with {models}. Put it on any https host, or try it with python -m http.server."
    )
    print(out)
