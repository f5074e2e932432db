import asyncio
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

from pyweb.cli.options import AdapterOption, JsonOption, QuantOption, RevisionOption
from pyweb.cli.terminal import print_json, printable, progress_bars
from pyweb.errors import BadArgument
from pyweb.loader import save_pack
from pyweb.train.corpus import built_in_text, read_corpus


def convert(
    source: Annotated[str, typer.Argument(help="A Hub id, a checkpoint folder or a GGUF file; or a pack to copy.")],
    out: Annotated[Path, typer.Argument(help="The pack's folder: new, empty, or an older pack to replace.")],
    adapter: AdapterOption = None,
    revision: RevisionOption = None,
    quant: QuantOption = "auto",
    calibrate: Annotated[
        bool, typer.Option("--calibrate", help="Make a better q4tp, by running the model on a text. Takes minutes.")
    ] = False,
    text: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Calibrate on this, not the built-in text. May repeat.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a model as a pack, which loads at once and which any web server can serve."""
    from pyweb.train.gptq import GptqCalibrator

    if text and not calibrate:
        raise BadArgument("--text is the text to calibrate on; add --calibrate, or leave it out")
    texts = ([read_corpus(path) for path in text or ()] or [built_in_text()]) if calibrate else []
    with progress_bars() as progress:
        pack = asyncio.run(
            save_pack(
                source, out, quant, progress, partial(GptqCalibrator, texts) if calibrate else None, adapter, revision
            )
        )
    path, size, parameters = pack.folder.location, pack.manifest.size, pack.manifest.parameters
    if as_json:
        print_json({"name": pack.name, "quant": pack.quant, "parameters": parameters, "size": size, "path": path})
    else:
        print(printable(f"Wrote {pack.name} in {pack.quant} ({decimal(size)}) to {path}"))
