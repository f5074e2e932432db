"""Draws the results of `python -m tools.peers --json FILE`."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

BARS = {
    ("native", ""): ("pyweb, native", "#2563eb"),
    ("Chromium", ""): ("pyweb, Chromium", "#60a5fa"),
    ("Firefox", ""): ("pyweb, Firefox", "#bfdbfe"),
    ("llama.cpp", ""): ("llama.cpp", "#57534e"),
    ("llama.cpp", "no matrix cores"): ("llama.cpp, no matrix cores", "#a8a29e"),
    ("wllama", ""): ("wllama, Chromium", "#d97706"),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.peers.plot", description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("image", type=Path)
    options = parser.parse_args()
    results = [each for each in json.loads(options.results.read_text()) if each["quant"] == "Q4_0"]
    figure = Figure(figsize=(9, 4), layout="constrained")
    figure.suptitle("Tokens/s from the same Q4_0 file")
    for shape, row in zip(("qwen3-0.6b", "qwen3-4b"), figure.subplots(2, 2, sharey="row"), strict=True):
        found = {(each["runner"], each["condition"]): each for each in results if each["shape"] == shape}
        shown = [key for key in reversed(BARS) if key in found]
        labels, colors = zip(*map(BARS.get, shown), strict=True)
        for phase, axes in zip(("decode", "prefill"), row, strict=True):
            bars = axes.barh(labels, [found[key][f"{phase}_tok_s"] for key in shown], color=colors)
            axes.bar_label(bars, fmt="{:,.0f}", padding=3)
            axes.set(title=f"{shape}, {phase}", xticks=[], xmargin=0.15, frame_on=False)
            axes.tick_params(left=False)
    figure.savefig(options.image)


if __name__ == "__main__":
    main()
