from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import pyweb.sync
from pyweb.cli import options
from pyweb.cli.lines import naming_lines, read_lines
from pyweb.cli.terminal import as_typed, print_json, printable, progress_bars
from pyweb.model import DEFAULT_RERANKER


def rerank(
    query: Annotated[str, typer.Argument(help="What to look for.")],
    file: Annotated[Path | None, typer.Argument(help="A document on each line. Without it, piped input.")] = None,
    model: options.ModelOption = DEFAULT_RERANKER,
    adapter: options.AdapterOption = None,
    revision: options.RevisionOption = None,
    quant: options.QuantOption = "auto",
    device: options.DeviceOption = "auto",
    context: options.ContextOption = None,
    kv_cache: options.KvCacheOption = "f16",
    exact: options.ExactOption = False,
    top: Annotated[int | None, typer.Option(min=1, help="Print only this many lines.")] = None,
    truncate: Annotated[bool, typer.Option(help="Cut a pair that is too long for the model, or refuse it.")] = True,
    as_json: options.JsonOption = False,
) -> None:
    """Print the lines of a text with their scores for a query, the best first."""
    query, lines = as_typed(query, "the query"), read_lines(file)
    chosen = options.LoadOptions(model, adapter, revision, quant, device, context, "dense", kv_cache, exact)
    with (
        progress_bars() as progress,
        pyweb.sync.load(**chosen._asdict(), progress=progress) as loaded,
        naming_lines(lines),
    ):
        progress("rerank", 0, len(lines))  # The bar shows while the lines are checked, too.
        scores = loaded.rerank(query, lines.values(), progress, truncate=truncate)
    numbers = list(lines)
    ranked = [(numbers[index], scores[index]) for index in np.argsort(-scores, kind="stable")[:top]]
    if as_json:
        results = [{"line": number, "score": float(score), "text": lines[number]} for number, score in ranked]
        print_json({"results": results, "device": loaded.info.device})
    else:
        for number, score in ranked:
            print(f"{score!s}\t{printable(lines[number])}")
