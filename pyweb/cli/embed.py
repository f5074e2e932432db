import json
from pathlib import Path
from typing import Annotated

import typer

import pyweb.sync
from pyweb.cli import options
from pyweb.cli.lines import naming_lines, read_lines
from pyweb.cli.terminal import as_typed, progress_bars
from pyweb.weights.formats import Floats

_DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def embed(
    file: Annotated[Path | None, typer.Argument(help="A text on each line. Without it, piped input.")] = None,
    model: options.ModelOption = _DEFAULT_MODEL,
    adapter: options.AdapterOption = None,
    revision: options.RevisionOption = None,
    quant: options.QuantOption = "auto",
    device: options.DeviceOption = "auto",
    context: options.ContextOption = None,
    attention: options.AttentionOption = "dense",
    kv_cache: options.KvCacheOption = "f16",
    exact: options.ExactOption = False,
    kind: Annotated[str, typer.Option(help="document or query: picks the model's own prompt.")] = "document",
    prefix: Annotated[str | None, typer.Option(help="Put this before each text, in place of that prompt.")] = None,
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut texts that are too long for the model.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Print a vector for each line of text that is not blank."""
    prefix = prefix and as_typed(prefix, "--prefix")
    lines = read_lines(file)
    chosen = options.LoadOptions(model, adapter, revision, quant, device, context, attention, kv_cache, exact)
    with progress_bars() as progress, pyweb.sync.load(**chosen._asdict(), progress=progress) as loaded:
        progress("embed", 0, len(lines))  # The bar shows while the lines are checked, too.
        with naming_lines(lines):
            vectors = loaded.embed(lines.values(), progress, kind=kind, prefix=prefix, truncate=truncate)
    if as_json:
        _print_json(list(lines.values()), vectors, loaded.info.device)
    else:
        for vector in vectors:
            print(" ".join(map(str, vector)))


def _print_json(texts: list[str], vectors: Floats, device: str) -> None:
    """Prints one vector at a time, since all of them as Python floats would take eight times their memory."""
    print(f'{{"texts": {json.dumps(texts)}, "embeddings": [', end="")
    for index, vector in enumerate(vectors):
        print(", " * bool(index) + json.dumps(vector.tolist()), end="")
    print(f'], "device": {json.dumps(device)}}}')
