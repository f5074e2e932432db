"""`pyweb bench`"""

import asyncio
from typing import Annotated, Any

import typer

import pyweb
from pyweb.benchmark import measure, profile
from pyweb.cli import options
from pyweb.cli.terminal import print_json, printable, progress_bars
from pyweb.models import DEFAULT_CONTEXT


def bench(
    model: options.ModelOption = options.DEFAULT_MODEL,
    quant: options.QuantOption = "auto",
    device: options.DeviceOption = "auto",
    context: options.ContextOption = None,
    attention: options.AttentionOption = "dense",
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens to prefill.")] = 512,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens to decode.")] = 128,
    depth: Annotated[int, typer.Option(min=0, help="Tokens already in the cache.")] = 0,
    runs: Annotated[int, typer.Option(min=1, max=100, help="Timed runs, after one to warm up.")] = 3,
    by_kernel: Annotated[bool, typer.Option("--profile", help="Also time each kernel of a decode step.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Measure prefill and decode speed."""
    needed = depth + max(prompt_tokens + 1, tokens + 2)
    if context is None and needed > DEFAULT_CONTEXT:
        context = needed

    async def timed() -> dict[str, Any]:
        with progress_bars() as progress:
            loaded = await pyweb.load(
                model, quant=quant, device=device, context=context, attention=attention, progress=progress
            )
        async with loaded:
            if needed > loaded.info.context:
                raise pyweb.ContextOverflow(
                    f"this benchmark needs {needed} tokens and the context holds {loaded.info.context}; "
                    "lower --prompt-tokens, --tokens or --depth"
                )
            kernels = {"profile": await profile(loaded, depth + tokens // 2)} if by_kernel else {}
            return await measure(loaded, prompt_tokens, tokens, depth, runs) | kernels

    result = asyncio.run(timed())
    if as_json:
        print_json(result)
        return
    print(printable(f"{model} on {result['adapter']}"))
    for phase, count in (("prefill", prompt_tokens), ("decode", tokens)):
        median, (slowest, fastest) = result[f"{phase}_tok_s"], result[f"{phase}_tok_s_range"]
        print(f"{phase:<8}{count:>6} tokens {median:>10,.1f} a second ({slowest:,.1f} to {fastest:,.1f})")
    if result["device"] == "gpu":
        print(f"{result['dispatches_per_token']} dispatches a token, {result['gpu_bytes'] / 1e6:,.0f} MB on the GPU")
    if by_kernel:
        print(f"\n{'kernel':<36}{'dispatches':>10}{'ms a token':>12}{'GB/s':>10}{'share':>8}")
        for row in result["profile"]:
            timing = f"{row['seconds'] * 1e3:>12.3f}{row['bytes_per_second'] / 1e9:>10,.1f}{row['share']:>8.1%}"
            print(f"{row['kernel']:<36}{row['dispatches']:>10}{timing}")
