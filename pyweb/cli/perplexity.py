import asyncio
import dataclasses
from contextlib import AsyncExitStack
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

import pyweb
from pyweb.cli import options
from pyweb.cli.terminal import print_json, printable, progress_bars
from pyweb.train.corpus import read_corpus
from pyweb.train.evaluation import measure

_WINDOW = 512


def perplexity(
    file: Annotated[Path, typer.Argument(help="A text file.")],
    model: options.ModelOption = options.DEFAULT_MODEL,
    against: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model to compare with. A checkpoint is loaded at f16.")
    ] = None,
    adapter: options.AdapterOption = None,
    revision: options.RevisionOption = None,
    quant: options.QuantOption = "auto",
    device: options.DeviceOption = "auto",
    context: Annotated[int | None, typer.Option(help="Tokens in each window.", show_default=str(_WINDOW))] = None,
    attention: options.AttentionOption = "dense",
    kv_cache: options.KvCacheOption = "f16",
    exact: Annotated[bool, typer.Option(help="--no-exact lets the GPU round the tested model's activations.")] = True,
    max_tokens: Annotated[int | None, typer.Option(min=2, help="Read only this many tokens of the text.")] = None,
    as_json: options.JsonOption = False,
) -> None:
    """Measure how well a model predicts a text, and how far it is from another model."""
    text = read_corpus(file)

    async def evaluate() -> dict[str, Any]:
        async with AsyncExitStack() as stack:
            progress = stack.enter_context(progress_bars())
            load = partial(pyweb.load, context=context, exact=True, progress=progress)
            tested = await load(
                model,
                adapter=adapter,
                revision=revision,
                quant=quant,
                device=device,
                attention=attention,
                kv_cache=kv_cache,
                exact=exact,
            )
            await stack.enter_async_context(tested)
            if not exact:
                await tested._engine.tune()  # A GPU that has not been timed rounds nothing.
            window, reference = min(context or _WINDOW, tested.info.context), None
            if against is not None:
                try:
                    reference = await load(against, quant="f16", device=tested.info.device)
                except pyweb.BadArgument:  # A pack or GGUF file has a fixed quant. Other errors recur on the retry.
                    reference = await load(against, device=tested.info.device)
                await stack.enter_async_context(reference)
                window = min(window, reference.info.context)
            quality = await measure(tested, text, window, reference, max_tokens, progress)
            return dataclasses.asdict(quality) | {
                "context": window,
                "quant": tested.info.quantization,
                "against_quant": reference and reference.info.quantization,
            }

    result = asyncio.run(evaluate())
    if as_json:
        print_json(result)
        return
    print(printable(f"{model} in {result['quant']}: {result['tokens']:,} tokens, in windows of {result['context']:,}"))
    print(f"perplexity      {result['perplexity']:.3f}")
    if against is not None:
        print(printable(f"against {against} in {result['against_quant']}"))
        print(f"KL              {result['kl']:.4f}")
        print(f"same top token  {result['top_token_agreement']:.1%}")
