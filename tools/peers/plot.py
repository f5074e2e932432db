"""Draws the results of `python -m tools.peers --json FILE`. Run it with `python -m tools.peers.plot FILE OUT.svg`."""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

BARS = {
    ("native", ""): ("pyweb, native", "#2563eb"),
    ("Chromium", ""): ("pyweb, Chromium", "#60a5fa"),
    ("llama.cpp", ""): ("llama.cpp", "#57534e"),
    ("llama.cpp", "no matrix cores"): ("llama.cpp, no matrix cores", "#a8a29e"),
    ("wllama", ""): ("wllama, Chromium", "#d97706"),
}


def plot(results_path: str, out: str) -> None:
    results = [each for each in json.loads(Path(results_path).read_text()) if each["quant"] == "Q4_0"]
    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle("Tokens a second from the same Q4_0 file")
    for shape, row in zip(("qwen3-0.6b", "qwen3-4b"), figure.subplots(2, 2, sharey="row"), strict=True):
        found = {(each["runner"], each["condition"]): each for each in results if each["shape"] == shape}
        shown = [key for key in reversed(BARS) if key in found]
        labels, colors = zip(*map(BARS.get, shown), strict=True)
        for phase, axes in zip(("decode", "prefill"), row, strict=True):
            bars = axes.barh(labels, [found[key][f"{phase}_tok_s"] for key in shown], color=colors)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.set(title=f"{shape}, {phase}", xticks=[], xmargin=0.15, frame_on=False)
            axes.tick_params(left=False)
    figure.savefig(out)


if __name__ == "__main__":
    plot(*sys.argv[1:])
