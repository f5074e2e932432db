"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, NamedTuple

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SOURCES = "A Hub id, a checkpoint folder, a GGUF file, or a pack's folder or URL."
_ADAPTER = "A LoRA adapter's folder or Hub id."


def _as_default_model(context: typer.Context, adapter: str | None) -> str | None:
    """With no --model, the adapter is the source, and finds its own base."""
    if adapter is not None:
        context.default_map = {"model": adapter}
    return adapter


ModelOption = Annotated[str, typer.Option(help=SOURCES)]
AdapterOption = Annotated[str | None, typer.Option(help=_ADAPTER, callback=_as_default_model, is_eager=True)]
RevisionOption = Annotated[str | None, typer.Option(help="The Hub model's commit, tag or branch.")]
QuantOption = Annotated[str, typer.Option(help="auto, q4tp, q8 or f16.")]
DeviceOption = Annotated[str, typer.Option(help="auto, gpu or cpu.")]
ContextOption = Annotated[
    int | None, typer.Option(help="Most tokens in a conversation.", show_default="the model's, at most 8192")
]
AttentionOption = Annotated[str, typer.Option(help="dense, or dash for a pack with routers.")]
KvCacheOption = Annotated[str, typer.Option(help="f16, or q8 for a KV cache of half the size.")]
KvCacheTokensOption = Annotated[
    int | None, typer.Option(help="Most tokens in each native model's KV cache.", show_default="one context")
]
ExactOption = Annotated[bool, typer.Option("--exact", help="Never round activations, though prompts run slower.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


class LoadOptions(NamedTuple):
    """The options above that choose a model and how it runs, under the names of `load`'s parameters."""

    source: str
    adapter: str | None
    revision: str | None
    quant: str
    device: str
    context: int | None
    attention: str
    kv_cache: str
    exact: bool


# `serve` and `export` describe a site with these.
ModelsOption = Annotated[
    list[str] | None, typer.Option("--model", help=f"{SOURCES} May repeat.", show_default=DEFAULT_MODEL)
]
FirstAdapterOption = Annotated[str | None, typer.Option(help=f"{_ADAPTER} It goes with the first --model.")]
AddModelsOption = Annotated[bool, typer.Option(help="Let the chat's visitors add models from the Hub or their disk.")]
ScriptOption = Annotated[Path | None, typer.Option(help="An app, with @pyweb.chat or @pyweb.expose functions.")]
PageOption = Annotated[Path | None, typer.Option(help="An HTML file that calls the script, in place of the form.")]
IncludeOption = Annotated[
    list[Path] | None, typer.Option("--include", help="A folder or file that the script or page needs. May repeat.")
]
PackageOption = Annotated[
    list[str] | None, typer.Option("--package", help="A name, requirement or wheel that the script needs. May repeat.")
]
