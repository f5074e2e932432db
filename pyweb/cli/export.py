from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from pyweb.cli import options
from pyweb.cli.terminal import notice, progress_bars
from pyweb.tab.address import hub_url


def export(
    out: Annotated[Path, typer.Argument(help="A new or empty folder, or an earlier export.")],
    model: options.ModelsOption = None,
    adapter: options.FirstAdapterOption = None,
    revision: options.RevisionOption = None,
    quant: options.QuantOption = "auto",
    context: options.ContextOption = None,
    attention: options.AttentionOption = "dense",
    kv_cache: options.KvCacheOption = "f16",
    exact: options.ExactOption = False,
    script: options.ScriptOption = None,
    page: options.PageOption = None,
    include: options.IncludeOption = None,
    package: options.PackageOption = None,
    remote_models: Annotated[
        bool, typer.Option("--remote-models", help="Ship no weights: visitors fetch each model from the Hub.")
    ] = False,
    add_models: options.AddModelsOption = True,
) -> None:
    """Write the page, the browser runtime and the models as a static site."""
    from pyweb.cli.site_options import build_site
    from pyweb.server.export import check_replaceable, write_site
    from pyweb.server.runtime import ensure_runtime
    from pyweb.server.site import site_files

    check_replaceable(out)  # A bad folder should fail before any download.
    with progress_bars() as progress:
        site = build_site(
            model,
            quant,
            context,
            script=script,
            page=page,
            includes=include,
            packages=package,
            progress=progress,
            attention=attention,
            adapter=adapter,
            revision=revision,
            kv_cache=kv_cache,
            exact=exact,
            remote=remote_models,
        )
        site = replace(site, add_models=add_models)
        size = write_site(site_files(site, ensure_runtime(progress)), out, progress)
    models = ", ".join(pack.name for pack in site.packs) or "no model"
    models += f", which visitors fetch from {hub_url()}" if remote_models and site.packs else ""
    # Without --bind, http.server prints an address at which browsers offer no WebGPU.
    preview = f'python -m http.server --bind 127.0.0.1 --directory "{out}"'
    notice(f"Wrote {size / 1e6:,.1f} MB, with {models}. Put it on any https host, or try it with: {preview}")
    print(out)
