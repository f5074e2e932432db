"""Makes models of real shapes, checks pyweb's logits against the cpu device, and times it beside its peers."""

import argparse
import asyncio
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import pyweb
from pyweb.loader import open_pack
from pyweb.server.runtime import ensure_runtime
from tools.common import chromium, synthetic, trial
from tools.common.shapes import SHAPES
from tools.common.trial import summarize
from tools.peers import embedding, gguf_files, llama_cpp, wllama

DEEP = 16_384
_LONGEST_WARM_UP_SECONDS = 120
_NO_SHADER_CACHE = {"__GL_SHADER_DISK_CACHE": "0", "MESA_SHADER_CACHE_DISABLE": "true"}
RUNNERS = ["native", "Chromium", "Firefox", "llama.cpp", "wllama"]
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


class Case(NamedTuple):
    shape: str
    quant: str
    runner: str
    condition: str = ""


def _cases(shape: str, condition: str, *runners: str) -> list[Case]:
    return [Case(shape, "Q4_0", runner, condition) for runner in runners]


def _beside_llama_cpp(shape: str) -> list[Case]:
    return [*_cases(shape, "no matrix cores", "llama.cpp"), *_cases(shape, "", "llama.cpp", "native", "Chromium")]


_SMALL, _LARGE = "qwen3-0.6b", "qwen3-4b"
CASES = [
    *(case for shape in (_SMALL, _LARGE, "granite-1b-a400m") for case in _beside_llama_cpp(shape)),
    *_cases(_LARGE, "matrix units", "Chromium"),
    *_cases(_SMALL, "deep", "llama.cpp", "native"),
    *(Case(_SMALL, "Q4_0", "native", condition) for condition in ("default limits", "Safari's clearing", "exact")),
    *_cases(_SMALL, "", "Firefox", "wllama"),
    *(case for condition in ("stall", "warmed up") for case in _cases(_SMALL, condition, "Chromium", "Firefox")),
    *(case for shape in (_SMALL, _LARGE) for case in _cases(shape, "batched", "llama.cpp", "native")),
    *(Case(shape, "q4tp", "native") for shape in ("qwen3.5-0.8b", "gemma-3-1b")),
    *(Case(_SMALL, "Q4_0", "native", condition) for condition in ("sampled", "start")),
    *(Case(shape, "Q4_0", "Chromium", "batched") for shape in (_SMALL, _LARGE)),
    # These are for trying the tool without a GPU.
    *_beside_llama_cpp("tiny"),
    *_cases("tiny", "", "Firefox", "wllama"),
    *_cases("tiny", "batched", "llama.cpp", "native"),
    *(Case("tiny", "Q4_0", "native", condition) for condition in ("start", "stall", "Safari's clearing")),
]


class Prepared(NamedTuple):
    source: Path
    logits: list[list[float]]  # from the `cpu` device


def prepare(shape: str, quant: str, folder: Path) -> Prepared:
    source = folder / f"{shape}-{quant}{'' if quant == 'q4tp' else '.gguf'}"
    logits = folder / f"{shape}-{quant}.logits.json"  # It is written last, so it marks a finished model.
    if logits.exists():
        return Prepared(source, json.loads(logits.read_text()))
    if quant == "q4tp":
        shutil.rmtree(source, ignore_errors=True)
        synthetic.write_q4tp_pack(shape, source)
    else:
        gguf_files.write_gguf(shape, quant, source)

    async def on_the_cpu() -> list[list[float]]:
        async with await pyweb.load(source, device="cpu") as model:
            return await trial.sample_logits(model)

    logits.write_text(json.dumps(expected := asyncio.run(on_the_cpu())))
    return Prepared(source, expected)


def first_token_seconds(source: str) -> dict[str, Any]:
    """Times a cached pack's first token from the process's start and from `load`, and wgpu's own start-up."""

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
    return summarize(samples)


async def run(case: Case, model: Prepared, options: argparse.Namespace) -> dict[str, Any]:
    sizes = {"prompt_tokens": options.prompt_tokens, "tokens": options.tokens}
    if case.runner == "wllama":
        return wllama.measure(options.wllama, model.source, **sizes)
    sizes["depth"] = DEEP if case.condition == "deep" else 0
    batches = options.streams, options.tokens, options.batched_runs
    if case.runner == "llama.cpp" and case.condition == "batched":
        return llama_cpp.measure_batched(model.source, *batches)
    if case.runner == "llama.cpp":
        return llama_cpp.measure(model.source, **sizes, matrix_cores=case.condition != "no matrix cores")
    pack = await open_pack(model.source)
    if case.condition == "start":
        return first_token_seconds(pack.folder.location)

    job, arguments = trial.trial, (sizes, case.condition)
    if case.condition == "batched":
        job, arguments = trial.batched_trial, batches
    if case.condition in ("stall", "warmed up"):
        job, arguments = trial.stall_trial, (options.idle if case.condition == "stall" else _LONGEST_WARM_UP_SECONDS,)
    if case.runner == "native":
        result = await job(pack.folder.location, *arguments)
    else:
        call = f"import json\njson.dumps(await {job.__name__}({pack.name!r}, *{arguments}))"
        browser = os.environ["FIREFOX"] if case.runner == "Firefox" else None
        with patch.dict(os.environ, _NO_SHADER_CACHE if job is trial.stall_trial else {}):
            result = chromium.run_python(Path(trial.__file__).read_text() + call, [pack], browser=browser)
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
        singles = {name: value for name, value in result.items() if isinstance(value, bool | float)}
        spans += [f"{name} {value:.3g}" for name, value in singles.items() if name not in figures]
        print(f"{' '.join(case):<48}", *spans, flush=True)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))

    cases = [case for case in CASES if case.shape in options.shapes and case.runner in options.runners]
    cases = [case for case in cases if case.quant in options.quants and (case.condition or "plain") in options.rows]
    # Each model is made in a process of its own, and all before any timing begins.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        models = {key: pool.submit(prepare, *key, folder) for key in dict.fromkeys(case[:2] for case in cases)}
    if "minilm" in options.shapes:  # A separate process frees torch's GPU memory when it ends.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for quant, runner, result in pool.submit(embedding.measure, folder / "minilm").result():
                report(Case("minilm", quant, runner), result)
    failed = []
    for case in cases:
        try:
            report(case, asyncio.run(run(case, models[case[:2]].result(), options)))
        except (Exception, SystemExit) as error:  # The other rows are still worth having.
            print(f"{' '.join(case):<48} failed: {error!r:.2000}", flush=True)
            failed.append(" ".join(case))
    if failed:
        raise SystemExit(f"these rows failed: {', '.join(failed)}")


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.peers", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=[shape for shape in SHAPES if shape != "tiny"])
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    quants, rows = sorted({case.quant for case in CASES}), sorted({case.condition or "plain" for case in CASES})
    parser.add_argument("--quants", nargs="+", choices=quants, default=quants)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--streams", nargs="+", type=int, default=[8, 32], help="the sequences of the batched rows")
    parser.add_argument("--batched-runs", type=int, default=3, help="timed runs of the batched rows")
    parser.add_argument("--idle", type=float, default=5, help="the seconds from loading to the stall rows' prompts")
    parser.add_argument("--folder", type=Path, help="where to keep the models for the next run")
    parser.add_argument("--wllama", type=Path, help="the unpacked npm package @wllama/wllama")
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--jobs", type=int, default=1, help="models to make at once; a 4B one takes 20 GB")
    parser.add_argument("--json", type=Path, help="where to write all results, with each kernel's time")
    options = parser.parse_args()
    if "wllama" in options.runners and "plain" in options.rows and options.wllama is None:
        parser.error("give --wllama, or leave wllama out of --runners")
    if "Firefox" in options.runners and "FIREFOX" not in os.environ:
        parser.error(
            "set $FIREFOX to a program that opens its last argument in Firefox, or leave Firefox out of --runners"
        )
    with tempfile.TemporaryDirectory() as temporary:
        (folder := Path(options.folder or temporary).resolve()).mkdir(parents=True, exist_ok=True)
        runtime = ensure_runtime().parent if {"Chromium", "Firefox"} & {*options.runners} else None
        os.environ["PYWEB_CACHE"] = str(folder)  # The synthetic packs must not stay in the user's cache.
        if runtime and not (folder / runtime.name).exists():
            (folder / runtime.name).symlink_to(runtime)
        compare(options, folder)
