"""The options that several commands share."""

from typing import Annotated

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"

ModelOption = Annotated[
    str, typer.Option(help="A Hub id, a checkpoint folder, a GGUF file, or a pack's folder or URL.")
]
QuantOption = Annotated[str, typer.Option(help="auto, q4tp, q8 or f16.")]
DeviceOption = Annotated[str, typer.Option(help="auto, gpu or cpu.")]
ContextOption = Annotated[
    int | None, typer.Option(help="Most tokens in a conversation.", show_default="the model's, at most 8192")
]
AttentionOption = Annotated[str, typer.Option(help="dense, or dash for a pack with routers.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
