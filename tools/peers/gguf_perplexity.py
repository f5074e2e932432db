"""Quantizes a real GGUF file with llama.cpp, and prints each result's perplexity in llama.cpp and in pyweb.

    python -m tools.peers.gguf_perplexity model-F16.gguf Q2_K Q3_K_M IQ4_NL IQ4_XS

llama.cpp's programs must be on the path (conda-forge has them). It fails if any two are more than 1% apart.
"""

import argparse
import asyncio
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pyweb.sync
from pyweb.train.corpus import Windows
from pyweb.train.evaluation import evaluate
from tools.common.manual import MANUAL

WINDOW, TOLERANCE = 512, 0.01


def run(*command: object) -> str:
    return subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT, text=True, errors="replace")


def llama_cpp_perplexity(file: Path, windows: int) -> float:
    text = file.with_name("manual.txt")
    text.write_text(MANUAL, encoding="utf-8")
    options = "-c", WINDOW, "-b", WINDOW, "--chunks", windows, "--no-escape", "--no-warmup", "-t", 1
    return float(re.findall(r"PPL = ([\d.]+)", run("llama-perplexity", "-m", file, "-f", text, *options))[-1])


async def pyweb_perplexity(file: Path, windows: int) -> float:
    """Scores each window's second half, as llama-perplexity does."""
    async with await pyweb.load(file, device="cpu") as model:
        text = Windows(model.tokenizer, MANUAL, WINDOW)
        return (await evaluate(model, None, [text[i] for i in range(windows)], slice(WINDOW // 2, -1))).perplexity


def compare(original: Path, kind: str, windows: int) -> bool:
    with tempfile.TemporaryDirectory() as os.environ["PYWEB_CACHE"]:
        file = Path(os.environ["PYWEB_CACHE"], "model.gguf")
        run("llama-quantize", original, file, kind, 1)
        theirs, ours = llama_cpp_perplexity(file, windows), asyncio.run(pyweb_perplexity(file, windows))
        with pyweb.sync.load(file, device="gpu") as model:
            size, gpu_bytes = file.stat().st_size, model.info.gpu_bytes
    print(f"| {kind} | {theirs:.3f} | {ours:.3f} | {size / 1e6:,.0f} MB | {gpu_bytes / size:.2f} |", flush=True)
    return abs(ours / theirs - 1) <= TOLERANCE


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m tools.peers.gguf_perplexity", description=__doc__.partition("\n")[0])
    parser.add_argument("file", type=Path, help="in F16, BF16 or F32")
    parser.add_argument("kinds", nargs="+", metavar="TYPE", help="as llama-quantize names them")
    parser.add_argument("--windows", type=int, default=1)
    arguments = parser.parse_args()
    print("| file | llama.cpp's perplexity | pyweb's | file size | GPU bytes over file size |")
    results = [compare(arguments.file, kind, arguments.windows) for kind in arguments.kinds]
    raise SystemExit(not all(results))
