"""Makes models of real shapes, checks pyweb's logits against the cpu device, and times it beside its peers."""

import argparse
import asyncio
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import pyweb
from pyweb.loader import open_pack
from pyweb.server.runtime import ensure_runtime
from tools.common import chromium, synthetic, trial
from tools.common.shapes import SHAPES
from tools.peers import embedding, gguf_files, llama_cpp, wllama
from tools.peers.cases import CASES, DEEP, Case

RUNNERS = ["native", "Chromium", "llama.cpp", "wllama"]
_FIRST_TOKEN = """
import sys, time, pyweb.sync
print(time.time())
pyweb.sync.load(sys.argv[1], device="gpu").generate("Why is the sky blue?", raw=True, max_tokens=1)
print(time.time())
"""
_BARE_WGPU = """
import time, wgpu
device = wgpu.gpu.request_adapter_sync().request_device_sync()
module = device.create_shader_module(code="@compute @workgroup_size(1) fn main() {}")
device.create_compute_pipeline(layout="auto", compute={"module": module})
print(time.time())
"""


class Prepared(NamedTuple):
    source: Path
    logits: np.ndarray


def prepare(shape: str, quant: str, folder: Path) -> Prepared:
    source = folder / f"{shape}-{quant}{'' if quant == 'q4tp' else '.gguf'}"
    if quant == "q4tp":
        synthetic.write_q4tp_pack(shape, source)
    else:
        gguf_files.write_gguf(shape, quant, source)

    async def on_the_cpu() -> np.ndarray:
        async with await pyweb.load(source, device="cpu") as model:
            return np.array(await trial.some_logits(model))

    return Prepared(source, asyncio.run(on_the_cpu()))


def first_token_seconds(source: str) -> dict[str, Any]:
    """In a new process with the pack cached: from its start, and from calling `load`. Also wgpu's own start."""

    def seconds(program: str) -> list[float]:
        started = time.time()
        output = subprocess.run([sys.executable, "-c", program, source], capture_output=True, check=True).stdout
        return [float(moment) - started for moment in output.split()]

    runs = [seconds(_FIRST_TOKEN) for _ in range(4)][1:]
    samples = {
        "from_process_s": [answered for _, answered in runs],
        "from_load_s": [answered - called for called, answered in runs],
        "bare_wgpu_s": [seconds(_BARE_WGPU)[0] for _ in range(3)],
    }
    medians = {name: statistics.median(values) for name, values in samples.items()}
    return medians | {f"{name}_range": [min(values), max(values)] for name, values in samples.items()}


async def run(case: Case, model: Prepared, options: argparse.Namespace) -> dict[str, Any]:
    sizes = {"prompt_tokens": options.prompt_tokens, "tokens": options.tokens}
    if case.runner == "wllama":
        return await wllama.measure(options.wllama, model.source, **sizes)
    sizes["depth"] = DEEP if case.condition == "deep" else 0
    if case.runner == "llama.cpp":
        return llama_cpp.measure(model.source, **sizes, matrix_cores=case.condition != "no matrix cores")
    pack = await open_pack(model.source)
    if case.condition == "start":
        return first_token_seconds(pack.folder.location)

    arguments = sizes, case.condition != "default limits", case.condition == "sampled"
    if case.runner == "native":
        result = await trial.trial(pack.folder.location, *arguments)
    else:
        program = (
            f"{Path(trial.__file__).read_text()}\nimport json\njson.dumps(await trial({pack.name!r}, *{arguments}))"
        )
        result = await chromium.run_python(program, [pack])
    error = trial.check_logits(str(case), result.pop("logits"), model.logits)
    return result | {"error": error, "weight_bytes": pack.size}


def compare(options: argparse.Namespace, folder: Path) -> None:
    results: list[dict[str, Any]] = []

    def report(case: Case, result: dict[str, Any]) -> None:
        results.append(case._asdict() | result)
        figures = [name for name in result if f"{name}_range" in result]
        spans = [
            "{} {:,.5g} ({:,.5g} to {:,.5g})".format(name, result[name], *result[f"{name}_range"]) for name in figures
        ]
        print(f"{' '.join(case):<48}", *spans, flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))

    cases = [case for case in CASES if case.shape in options.shapes and case.runner in options.runners]
    # Each model is made in a process of its own, and all before any timing begins.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        models = {key: pool.submit(prepare, *key, folder) for key in dict.fromkeys(case[:2] for case in cases)}
    if "minilm" in options.shapes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # which takes CUDA away with it
            for quant, runner, result in pool.submit(embedding.measure, folder / "minilm").result():
                report(Case("minilm", quant, runner), result)
    for case in cases:
        report(case, asyncio.run(run(case, models[case[:2]].result(), options)))


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.peers", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[shape for shape in SHAPES if shape != "tiny"])
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    parser.add_argument("--wllama", type=Path, help="the unpacked npm package @wllama/wllama")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--jobs", type=int, default=1, help="models to make at once; a 4B one takes 20 GB")
    parser.add_argument("--json", type=Path, help="where to write all results, with each kernel's time")
    options = parser.parse_args()
    if "wllama" in options.runners and options.wllama is None:
        parser.error("give --wllama, or leave wllama out of --runners")
    with tempfile.TemporaryDirectory() as folder:
        runtime = ensure_runtime().parent if "Chromium" in options.runners else None
        os.environ["PYWEB_CACHE"] = folder  # the models' packs should not stay in the user's cache
        if runtime:
            Path(folder, runtime.name).symlink_to(runtime)
        compare(options, Path(folder))
