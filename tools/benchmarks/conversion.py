"""Times a tab's first token from a checkpoint and from a GGUF file, beside their packs, for docs/browser-models.md.

The models have a real shape and random weights, and come from a stand-in Hub on loopback. Each visit has a new profile.
"""

import argparse
import asyncio
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from pyweb.loader import save_pack
from pyweb.weights.pack import Pack
from tools.common.chromium import run_python
from tools.common.hub import Hub
from tools.common.shapes import SHAPES
from tools.common.synthetic import write_checkpoint
from tools.peers.gguf_files import write_gguf

_VISIT = """
import json, os, time, js, pyodide_js, pyweb
from pyweb.host.browser.device import BrowserDevice

os.environ["HF_ENDPOINT"] = HUB
buffers, gpu_peak, allocate, free = {}, 0, BrowserDevice.allocate, BrowserDevice.free

def counted(device, size):
    global gpu_peak
    buffers[buffer := allocate(device, size)] = size
    gpu_peak = max(gpu_peak, sum(buffers.values()))
    return buffer

BrowserDevice.allocate, BrowserDevice.free = counted, lambda device, buffer: (buffers.pop(buffer), free(device, buffer))

async def visit():
    started, fetched = time.perf_counter(), {}
    progress = lambda stage, done, total: fetched.update({stage: total})
    async with await pyweb.load(SOURCE, context=512, progress=progress) as model:
        await model.generate("WHY IS THE SKY BLUE", raw=True, max_tokens=1)
        figures = {"seconds": time.perf_counter() - started, "bytes": fetched["weights"], "gpu": gpu_peak}
        figures["heap"] = pyodide_js._module.HEAPU8.length  # It never shrinks, so this is its peak.
        figures["adapter"] = model.info.adapter
        return figures | {"logits": (await model.logits(range(8), last=1))[0, :2000].tolist()}

json.dumps([await visit(), await visit()])
"""


def compare(label: str, source: str, pack: Pack, hub: Hub, runs: int, browser: str | None) -> None:
    def visit(name: str) -> list[dict[str, Any]]:
        return run_python(f"HUB, SOURCE = {hub.url!r}, {name!r}\n{_VISIT}", [pack], seconds=1800, browser=browser)

    visit(pack.name)  # This fills the system's file cache and the driver's shader cache.
    visits = [(visit(pack.name), visit(source)) for _ in range(runs)]
    per_byte = []
    for kind, own in zip(("its pack", label), zip(*visits, strict=True), strict=True):
        first, again = (statistics.median(each[index]["seconds"] for each in own) for index in (0, 1))
        heap, gpu, size = (max(each[0][name] for each in own) for name in ("heap", "gpu", "bytes"))
        per_byte.append(first / size)
        print(
            f"{kind}: {size / 1e6:,.0f} MB; first token after {first:.2f} s, and {again:.2f} s when loaded again; "
            f"peak wasm heap {heap >> 20} MiB; peak of GPU buffers {gpu / 1e6:,.0f} MB"
        )
    native, converted = (np.array(each[0]["logits"]) for each in visits[0])
    print(
        f"{label}: {per_byte[1] / per_byte[0]:.2f} times its pack's time for each byte; logits within "
        f"{np.abs(converted - native).max() / np.abs(native).max():.1e} of the pack's largest; "
        f"on {visits[0][0][0]['adapter']}\n",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.benchmarks.conversion", description=__doc__)
    shapes = [name for name, config in SHAPES.items() if config["model_type"] == "qwen3"]
    parser.add_argument("--shape", choices=shapes, default="qwen3-0.6b")
    parser.add_argument("--only", choices=["checkpoint", "gguf"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--browser", help="a program to run in place of Chromium")
    arguments = parser.parse_args()
    for kind in [arguments.only] if arguments.only else ["checkpoint", "gguf"]:
        with tempfile.TemporaryDirectory() as scratch, Hub().running() as hub:
            (original := Path(scratch, "original")).mkdir()
            hub.publish("acme/model", original)
            if kind == "gguf":
                write_gguf(arguments.shape, "Q4_K_M", path := original / "model.gguf")
                label, source = "the Q4_K_M file", "acme/model:model.gguf"
            else:
                write_checkpoint(arguments.shape, path := original)
                label, source = "the bf16 checkpoint", "acme/model"
            pack = asyncio.run(save_pack(path, Path(scratch, "pack")))
            compare(label, source, pack, hub, arguments.runs, arguments.browser)


if __name__ == "__main__":
    main()
