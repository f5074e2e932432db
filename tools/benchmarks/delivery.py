"""Measures the page's download size, start-up time and memory, for docs/serving.md."""

import argparse
import asyncio
import http.client
import json
import re
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import urlopen

from playwright.sync_api import Page, sync_playwright
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pyweb.loader import open_pack
from pyweb.server.chromium import PATIENCE_MS, check_in, chromium_flags, find_chromium, hosted
from pyweb.server.http import create_app
from pyweb.server.pins import NUMPY
from pyweb.server.runtime import ensure_runtime, fetch_runtime
from pyweb.server.site import Site
from pyweb.weights.pack import Pack

TINY = str(Path(__file__).parents[2] / "tests" / "data" / "tiny" / "llama")
CLIENTS = 50
CROWD_SECONDS = 120

_LOAD = """async (url) => {
  const { readSite, startPython } = await import("./python.js");
  const { prefetchPack } = await import("./storage.js");
  const [python] = await Promise.all([readSite().then(startPython), prefetchPack(url)]);
  await python.runPythonAsync(`import pyweb; model = await pyweb.load("${url}")`);
  return python._module.HEAPU8.length;
}"""
_START_OURS = """async () => {
  const start = performance.now();
  const { readSite, startPython } = await import("./python.js");
  (await startPython(await readSite())).runPython("import numpy, pyweb; pyweb.load");
  return (performance.now() - start) / 1000;
}"""
_START_BARE = """async (numpy) => {
  const start = performance.now();
  const python = await (await import("./pyodide.mjs")).loadPyodide();
  await python.loadPackage(new URL(numpy, location).href);
  python.runPython("import numpy");
  return (performance.now() - start) / 1000;
}"""


def transferred(pack: Pack, runtime: Path) -> str:
    """Counts the bytes that the server sends for `serve --check`'s visit, with the offline copy but not the model."""
    app, sent = create_app([pack], runtime), 0

    async def counting(scope: Scope, receive: Receive, send: Send) -> None:
        async def count(message: Message) -> None:
            nonlocal sent
            sent += 0 if scope.get("path", "").startswith("/packs/") else len(message.get("body", b""))
            await send(message)

        await app(scope, receive, count)

    with _returning_visitor() as page:
        page.set_default_timeout(PATIENCE_MS)
        list(check_in(page, counting, Site([pack])))
    return f"{sent / 1e6:.1f} MB transferred besides the model"


def heap(pack: Pack, runtime: Path) -> str:
    """A wasm heap never shrinks, so its size after a load is its peak."""
    with hosted(_with_blank_page(create_app([pack], runtime))) as url, _returning_visitor() as page:
        page.goto(url + "blank")
        size = page.evaluate(_LOAD, json.load(urlopen(url + "site.json"))["packs"][0]["url"])
    return f"{size / 2**20:.0f} MiB of wasm heap for {pack.name} ({pack.size / 1e6:,.0f} MB)"


def start(runtime: Path, runs: int) -> str:
    """Times warm starts of pyweb and of a bare Pyodide. They alternate, so that a busy machine slows both alike."""
    (numpy,) = NUMPY.files
    with (
        hosted(_with_blank_page(create_app([], runtime))) as ours,
        hosted(_with_blank_page(StaticFiles(directory=fetch_runtime()))) as bare,
        _returning_visitor() as page,
    ):
        page.goto(ours + "blank")
        assert page.evaluate("import('./storage.js').then((storage) => storage.workOffline())")

        def visit(url: str, script: str) -> float:
            page.goto(url + "blank")
            return float(page.evaluate(script, numpy))

        pairs = [(visit(ours, _START_OURS), visit(bare, _START_BARE)) for _ in range(runs + 1)][1:]
    ratios = sorted(mine / theirs for mine, theirs in pairs)
    mine, theirs = map(statistics.median, zip(*pairs, strict=True))
    return (
        f"Python ready in {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f}) times "
        f"a bare Pyodide with NumPy: {mine:.1f} s against {theirs:.1f} s"
    )


def crowd(pack: Pack) -> str:
    """Measures how far many simultaneous first visits raise the peak resident memory of `pyweb serve`. Linux only."""
    command = [sys.executable, "-m", "pyweb", "serve", "--port", "0", "--model", pack.folder.location]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            url = server.stdout.readline().strip()
            site = json.load(urlopen(url + "site.json"))
            shard = max(pack.manifest.files, key=lambda name: pack.manifest.files[name].size)
            paths = [path for path in site["files"] if path.endswith((".wasm", ".whl"))]
            paths.append(site["packs"][0]["url"] + shard)
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak that start-up left.
            before = _peak_bytes(server.pid)
            together = threading.Barrier(CLIENTS, timeout=CROWD_SECONDS)
            with ThreadPoolExecutor(CLIENTS) as pool:
                received = sum(pool.map(lambda _: _fetch_all(url, paths, together), range(CLIENTS)))
            grown = _peak_bytes(server.pid) - before
        finally:
            server.terminate()
    return f"{grown / 1e6:.0f} MB added to the server by {CLIENTS} clients, who received {received / 1e6:,.0f} MB"


def _fetch_all(url: str, paths: Sequence[str], together: threading.Barrier) -> int:
    received = 0
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=CROWD_SECONDS)) as connection:
        for path in paths:
            connection.request("GET", "/" + path, headers={"Accept-Encoding": "gzip"})
            response = connection.getresponse()
            assert response.status == 200, path
            # Nobody reads until every answer has begun and filled its socket: slow clients cost a server the most.
            together.wait()
            time.sleep(0.5)
            while piece := response.read(1 << 20):
                received += len(piece)
    return received


def _peak_bytes(process: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())[0]) * 1024


def _with_blank_page(app: ASGIApp) -> Starlette:
    return Starlette(routes=[Route("/blank", HTMLResponse("<!doctype html>")), Mount("/", app)])


@contextmanager
def _returning_visitor() -> Iterator[Page]:
    """A page in a Chromium whose profile is on disk, so that it caches as a real visitor's does."""
    with (
        tempfile.TemporaryDirectory() as profile,
        sync_playwright() as playwright,
        playwright.chromium.launch_persistent_context(
            profile, executable_path=find_chromium(), args=chromium_flags()
        ) as browser,
    ):
        yield browser.new_page()


def main() -> None:
    benchmarks = ["transfer", "heap", "start", "crowd"]
    parser = argparse.ArgumentParser("python -m tools.benchmarks.delivery", description=__doc__)
    parser.add_argument("--only", action="append", choices=benchmarks)
    parser.add_argument("--model", action="append", help="for `heap`, each one; for `crowd`, the last")
    parser.add_argument("--runs", type=int, default=7, help="for `start`")
    options = parser.parse_args()
    chosen = options.only or benchmarks
    tiny, *given = [asyncio.run(open_pack(source)) for source in [TINY, *(options.model or [])]]
    runtime = ensure_runtime()
    print(f"Runtime {runtime.name}", flush=True)
    if "transfer" in chosen:
        print(transferred(tiny, runtime), flush=True)
    for pack in [tiny, *given] if "heap" in chosen else []:
        print(heap(pack, runtime), flush=True)
    if "start" in chosen:
        print(start(runtime, options.runs), flush=True)
    if "crowd" in chosen:
        print(crowd([tiny, *given][-1]), flush=True)


if __name__ == "__main__":
    main()
