"""`pyweb embed`"""

import sys
from pathlib import Path
from typing import Annotated

import typer

import pyweb.sync
from pyweb.cli import options
from pyweb.cli.terminal import print_json, progress_bars
from pyweb.text.files import decode_text, read_text

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed(
    file: Annotated[Path | None, typer.Argument(help="A text on each line. Without it, piped input.")] = None,
    model: options.ModelOption = DEFAULT_MODEL,
    quant: options.QuantOption = "auto",
    device: options.DeviceOption = "auto",
    context: options.ContextOption = None,
    attention: options.AttentionOption = "dense",
    kind: Annotated[str, typer.Option(help="document or query: picks the model's own prompt.")] = "document",
    prefix: Annotated[str | None, typer.Option(help="Put this before each text, in place of that prompt.")] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut texts that are too long for the model.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Print a vector for each line of text that is not blank."""
    if file is None and (sys.stdin is None or sys.stdin.isatty()):
        raise pyweb.BadArgument("there is nothing to embed; name a file, or pipe in a text on each line")
    content = read_text(file) if file else decode_text(sys.stdin.buffer.read(), "the piped input")
    texts = [line for line in content.split("\n") if line.strip()]
    if not texts:
        raise pyweb.BadArgument("the input has only blank lines; give a text on each line")
    with progress_bars() as progress:
        loaded = pyweb.sync.load(
            model, quant=quant, device=device, context=context, attention=attention, progress=progress
        )
    with loaded:
        vectors = loaded.embed(texts, kind=kind, prefix=prefix, truncate=truncate)
    if as_json:
        print_json({"texts": texts, "embeddings": vectors.tolist(), "device": loaded.info.device})
    else:
        for vector in vectors:
            print(" ".join(map(str, vector)))
