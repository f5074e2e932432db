"""Plots the tokens/s of DASH and of dense attention against the context's depth, for docs/long-context.md."""

import argparse
import asyncio
import tempfile
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import pyweb
from pyweb.benchmark import measure
from tools.common import synthetic, trial
from tools.common.shapes import SHAPES


async def speeds(pack: Path, attention: str, options: argparse.Namespace) -> list[dict[str, Any]]:
    async with await pyweb.load(pack, device="cpu", attention=attention) as model:
        expected = await trial.sample_logits(model)
    context = max(options.depths) + 2048
    async with await pyweb.load(pack, device="gpu", attention=attention, context=context) as model:
        trial.check_logits(attention, (await trial.checked(model))["logits"], expected)
        results = []
        for depth in options.depths:
            results.append(await measure(model, options.prompt_tokens, options.tokens, depth))
            figures = (f"{phase} {results[-1][f'{phase}_tok_s']:,.0f}" for phase in ("decode", "prefill"))
            print(f"{attention:<6}{depth:>7,}", *figures, flush=True)
        return results


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmarks.depths", description=__doc__)
    parser.add_argument("plot", type=Path, help="the image to write")
    shapes = [name for name, config in SHAPES.items() if config["model_type"] == "qwen3"]
    parser.add_argument("--shape", choices=shapes, default="qwen3-0.6b")
    parser.add_argument("--depths", type=int, nargs="+", default=[1024, 4096, 8192, 16_384, 32_768])
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    options = parser.parse_args()
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    panels = dict(zip(("decode", "prefill"), figure.subplots(1, 2), strict=True))
    with tempfile.TemporaryDirectory() as folder:
        synthetic.write_q4tp_pack(options.shape, Path(folder), routed=True)
        for attention in "dense", "dash":
            results = asyncio.run(speeds(Path(folder), attention, options))
            for phase, axes in panels.items():
                axes.plot(options.depths, [each[f"{phase}_tok_s"] for each in results], marker="o", label=attention)
    for phase, axes in panels.items():
        axes.set(title=f"{options.shape}, {phase}", xlabel="depth", ylabel="tokens/s", ylim=(0, None))
        axes.legend()
    figure.savefig(options.plot)


if __name__ == "__main__":
    main()
