import asyncio
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import typer

import pyweb
from pyweb.benchmark import Trial
from pyweb.cli import options
from pyweb.cli.terminal import print_json, printable, progress_bars
from pyweb.models import DEFAULT_CONTEXT
from pyweb.nn.step import MAX_SEQUENCES

if TYPE_CHECKING:
    from playwright.sync_api import Locator, Page


def bench(
    model: options.ModelOption = options.DEFAULT_MODEL,
    adapter: options.AdapterOption = None,
    revision: options.RevisionOption = None,
    quant: options.QuantOption = "auto",
    device: options.DeviceOption = "auto",
    context: options.ContextOption = None,
    attention: options.AttentionOption = "dense",
    kv_cache: options.KvCacheOption = "f16",
    exact: options.ExactOption = False,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="Tokens to prefill.")] = 512,
    tokens: Annotated[int, typer.Option(min=1, help="Tokens to decode.")] = 128,
    depth: Annotated[int, typer.Option(min=0, help="Tokens already in the KV cache.")] = 0,
    streams: Annotated[int, typer.Option(min=1, max=MAX_SEQUENCES, help="Replies to decode at once.")] = 1,
    runs: Annotated[int, typer.Option(min=1, max=100, help="Timed runs, after a warm-up.")] = 3,
    profile: Annotated[bool, typer.Option("--profile", help="Also time each kernel of a decode step.")] = False,
    browser: Annotated[bool, typer.Option("--browser", help="Measure in Chromium, through the page.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    """Measure prefill and decode speed."""
    trial = Trial(prompt_tokens, tokens, depth, runs, profile, streams)
    if context is None and trial.context > DEFAULT_CONTEXT:
        context = trial.context
    chosen = options.LoadOptions(model, adapter, revision, quant, device, context, attention, kv_cache, exact)

    async def natively() -> dict[str, Any]:
        budget = max(trial.kv_cache_tokens, context or DEFAULT_CONTEXT) if streams > 1 else None
        with progress_bars() as progress:
            loaded = await pyweb.load(**chosen._asdict(), kv_cache_tokens=budget, progress=progress)
        async with loaded:
            return await trial.run(loaded)

    if browser and device not in ("auto", "gpu"):
        raise pyweb.BadArgument("the page runs on the GPU; leave out --device")
    result = _in_browser(trial, chosen) if browser else asyncio.run(natively())
    if as_json:
        print_json(result)
        return
    print(printable(f"{model} on {result['adapter']}"))
    for phase, count in (("prefill", prompt_tokens), ("decode", tokens)):
        median, (slowest, fastest) = result[f"{phase}_tok_s"], result[f"{phase}_tok_s_range"]
        summed = f", summed over {streams} streams" if phase == "decode" and streams > 1 else ""
        print(f"{phase:<8}{count:>6} tokens {median:>10,.1f} a second ({slowest:,.1f} to {fastest:,.1f}){summed}")
    if result["device"] == "gpu":
        print(f"{result['dispatches_per_token']} dispatches a token, {result['gpu_bytes'] / 1e6:,.0f} MB on the GPU")
    if profile:
        print(f"\n{'kernel':<36}{'dispatches':>10}{'ms a token':>12}{'GB/s':>10}{'share':>8}")
        for row in result["profile"]:
            timing = f"{row['seconds'] * 1e3:>12.3f}{row['bytes_per_second'] / 1e9:>10,.1f}{row['share']:>8.1%}"
            print(f"{row['kernel']:<36}{row['dispatches']:>10}{timing}")


def _in_browser(trial: Trial, chosen: options.LoadOptions) -> dict[str, Any]:
    from pyweb.cli.site_options import build_site
    from pyweb.server.chromium import find_chromium, open_in_chromium
    from pyweb.server.http import create_app
    from pyweb.server.runtime import ensure_runtime

    find_chromium()
    with progress_bars() as progress:
        model, adapter, revision, quant, _, context, attention, kv_cache, exact = chosen
        site = build_site(
            [model],
            quant,
            context,
            progress=progress,
            attention=attention,
            adapter=adapter,
            revision=revision,
            kv_cache=kv_cache,
            exact=exact,
        )
        app = create_app(site, ensure_runtime(progress))
    with open_in_chromium(app) as page:
        return measure_in_page(page, trial)


def measure_in_page(page: "Page", trial: Trial) -> dict[str, Any]:
    """Runs the trial in the page's Benchmark tab, as a visitor would, and returns the figures that it shows."""
    problem = page.get_by_role("alert")

    def wait_for(wanted: "Locator") -> None:
        wanted.or_(problem).first.wait_for()
        if problem.count():
            raise pyweb.Error(problem.inner_text())

    page.get_by_role("tab", name="Benchmark").click()
    start = page.get_by_role("button", name="Measure", disabled=False)
    consent = page.get_by_role("button", name="Download")
    wait_for(start.or_(consent))
    if consent.count():
        consent.click()
        wait_for(start)
    for name, value in asdict(trial).items():
        field = page.locator(f"#trial [name={name}]")
        if isinstance(value, bool):
            field.set_checked(value)
        else:
            field.fill(str(value))
    start.click()
    wait_for(page.locator("#results:visible"))
    result: dict[str, Any] = json.loads(page.locator("#results-json").text_content() or "")
    return result
