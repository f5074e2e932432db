from dataclasses import asdict
from typing import Annotated

import typer
from rich.filesize import decimal

from pyweb.cli.options import JsonOption
from pyweb.cli.terminal import print_json, printable
from pyweb.errors import BadArgument
from pyweb.host.native.files import cache_root
from pyweb.weights import cache

app = typer.Typer(help="See and free what pyweb has stored.", no_args_is_help=True)


@app.command("list")
def list_entries(as_json: JsonOption = False) -> None:
    """List the cached packs and the browser runtime."""
    _show(list(cache.entries()), "stored in", as_json)


@app.command()
def remove(
    names: Annotated[list[str] | None, typer.Argument(help="Models, as listed or as loaded; or `runtime`.")] = None,
    quant: Annotated[str | None, typer.Option(help="Only packs in this quantization.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Empty the cache.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Delete from the cache. A model is converted or downloaded again when it is next loaded."""
    if everything == bool(names):
        raise BadArgument("remove takes either names or --all; give names from `pyweb cache list`, or --all alone")
    entries = [entry for entry in cache.entries() if quant in (None, entry.quant)]
    for name in names or ():
        if not any(cache.is_called(entry, name) for entry in entries):
            what = f"{name!r} in {quant}" if quant else repr(name)
            raise BadArgument(f"the cache holds no {what}; `pyweb cache list` shows what it holds")
    chosen = [entry for entry in entries if not names or any(cache.is_called(entry, name) for name in names)]
    for entry in chosen:
        cache.remove(entry)
    _show(chosen, "removed from", as_json)


def _show(entries: list[cache.CacheEntry], verb: str, as_json: bool) -> None:
    if as_json:
        print_json([asdict(entry) | {"path": str(entry.path)} for entry in entries])
        return
    width = max((len(entry.name) for entry in entries), default=0)
    for entry in entries:
        detail = {"pack": entry.quant, "runtime": entry.path.name, "unfinished": "unfinished"}[entry.kind]
        print(printable(f"{entry.name:<{width}}  {decimal(entry.size):>9}  {detail}".replace("\n", " ")))
    print(printable(f"{decimal(sum(entry.size for entry in entries))} {verb} {cache_root()}"))
