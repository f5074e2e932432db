"""Makes a model of a real shape, checks pyweb's logits against the cpu device, and times it beside llama.cpp."""

import argparse
import asyncio
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import pyweb
from pyweb.sources import open_pack
from tools.peers import chromium, llama_cpp, synthetic, trial

TOLERANCE = 5e-3


def show(name: str, result: dict[str, Any], expected: np.ndarray) -> None:
    line = f"{name:<28}"
    for phase in "prefill", "decode":
        low, high = result[f"{phase}_tok_s_range"]
        line += f" {phase} {result[f'{phase}_tok_s']:8.0f} ({low:.0f} to {high:.0f})"
    error = np.abs(result["logits"] - expected).max() / np.abs(expected).max() if "logits" in result else None
    print(line, "" if error is None else f"error {error:.1e}", result["adapter"], flush=True)
    if error is not None and not error <= TOLERANCE:
        raise SystemExit(f"{name}: the logits differ from the cpu device's")


async def compare(options: argparse.Namespace, folder: Path) -> None:
    pack, gguf = folder / f"{options.shape}-q4tp", folder / f"{options.shape}-q4_0.gguf"
    synthetic.write_q4tp_pack(options.shape, pack)
    synthetic.write_gguf(options.shape, gguf)
    async with await pyweb.load(pack, device="cpu") as model:
        expected = np.array(await trial.some_logits(model))

    sizes = options.prompt_tokens, options.tokens, options.depth
    if "native" in options.runners:
        show("pyweb q4tp, native", await trial.trial(str(pack), *sizes), expected)
    if "chromium" in options.runners:
        program = f"{Path(trial.__file__).read_text()}\nimport json\njson.dumps(await trial({pack.name!r}, *{sizes}))"
        show("pyweb q4tp, Chromium", await chromium.run_python(program, [await open_pack(pack)]), expected)
    if "llama.cpp" in options.runners:
        show("llama.cpp Q4_0", llama_cpp.measure(gguf, *sizes), expected)


def main() -> None:
    runners = ["native", "chromium", "llama.cpp"]
    parser = argparse.ArgumentParser("python -m tools.peers", description=__doc__)
    parser.add_argument("shape", choices=synthetic.SHAPES)
    parser.add_argument("--runners", nargs="+", choices=runners, default=runners)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--depth", type=int, default=0)
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(compare(parser.parse_args(), Path(folder)))


main()
