"""`pyweb convert`"""

import asyncio
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from pyweb.cli.options import JsonOption, QuantOption
from pyweb.cli.terminal import print_json, printable, progress_bars
from pyweb.sources import save_pack


def convert(
    source: Annotated[str, typer.Argument(help="A Hub id or a checkpoint folder; or a pack, to copy it.")],
    out: Annotated[Path, typer.Argument(help="The pack's folder: new, empty, or an older pack to replace.")],
    quant: QuantOption = "auto",
    as_json: JsonOption = False,
) -> None:
    """Write a model as a pack, which loads at once and which any web server can serve."""
    with progress_bars() as progress:
        pack = asyncio.run(save_pack(source, out, quant, progress))
    path, size, parameters = pack.folder.location, pack.manifest.size, pack.manifest.parameters
    if as_json:
        print_json({"name": pack.name, "quant": pack.quant, "parameters": parameters, "size": size, "path": path})
    else:
        print(printable(f"Wrote {pack.name} in {pack.quant} ({decimal(size)}) to {path}"))
