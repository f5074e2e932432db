import asyncio
import dataclasses
import signal
from pathlib import Path
from typing import Annotated

import typer

from pyweb.cli.options import JsonOption
from pyweb.cli.terminal import notice, print_json, printable, progress_bars
from pyweb.train.corpus import read_corpus
from pyweb.train.dash.fit import Report, default_texts, fit_routers
from pyweb.train.dash.install import pack_folder


def fit_router(
    pack: Annotated[Path, typer.Argument(help="A pack's folder, as `pyweb convert` writes it.")],
    text: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Fit on this long text, not Python's library. May repeat.")
    ] = None,
    dense_layers: Annotated[
        int | None, typer.Option(help="How many layers stay dense, worst router first.", show_default="a tenth")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Give a pack the routers that DASH attention needs. If it is interrupted, run it again to carry on."""
    folder = pack_folder(pack)
    texts = [read_corpus(path) for path in text or ()] or default_texts()

    async def fit() -> Report:
        # asyncio's own handler would hold Ctrl-C back until the next `await`, which comes after the last layer.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with progress_bars() as progress:
            return await fit_routers(folder, texts, progress=progress, dense_layers=dense_layers)

    try:
        report = asyncio.run(fit())
    except KeyboardInterrupt:
        notice("Interrupted. The pack is whole, and the same command carries on from the last finished layer.")
        raise
    if as_json:
        print_json(dataclasses.asdict(report))
        return
    routers = len(report.layers) - len(report.dense_layers)
    print(printable(f"Fitted {routers} router(s) on {report.fitted_tokens:,} tokens, in {report.path}"))
    print(f"On held-out text, at positions {report.first:,} to {report.length:,}:")
    print(f"{'attention captured by':<28}{'router':>8}{'window':>8}{'oracle':>8}")
    for name, each in report.layers.items():
        remark = "  stays dense" if name in report.dense_layers else ""
        print(f"{name:<28}{each.router:>8.1%}{each.window:>8.1%}{each.oracle:>8.1%}{remark}")
    print(f"KL from dense   {report.kl:.4f}")
    print(f"same top token  {report.top_token_agreement:.1%}")
