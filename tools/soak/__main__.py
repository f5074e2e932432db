"""Sends many mixed requests, cancelling at random, and checks the answers and the memory in use."""

import argparse
import asyncio
import os
from collections.abc import Iterator
from pathlib import Path

from pyweb.loader import open_pack
from tools.soak import traffic

TINY = Path(__file__).parents[2] / "tests" / "data" / "tiny"
ROUNDS = 5


def resident_megabytes(process: int, itself: bool = True) -> float:
    """The resident memory of a process's descendants, and by default its own. Linux only."""
    folder = Path(f"/proc/{process}")
    own = int((folder / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6
    children = [int(child) for file in folder.glob("task/*/children") for child in file.read_text().split()]
    return own * itself + sum(map(resident_megabytes, children))


def show(figures: dict[str, float]) -> dict[str, float]:
    print(*(f"{name} {value:,.0f}" for name, value in figures.items()), sep="; ", flush=True)
    return figures


async def natively(sources: list[str], cases: list[object], requests: int, device: str) -> list[dict[str, float]]:
    soak, rounds = await traffic.Soak.start(sources, cases, device), []
    for _ in range(ROUNDS):
        rounds.append(show(await soak.run(requests // ROUNDS) | {"resident MB": resident_megabytes(os.getpid())}))
    await soak.close()
    return rounds


def in_chromium(sources: list[str], cases: list[object], requests: int) -> Iterator[dict[str, float]]:
    # These need Playwright and the server's packages, which a native run does without.
    from pyweb.server.chromium import blank_page, hosted
    from pyweb.server.http import create_app
    from tools.common.driven_python import Python

    app = create_app([asyncio.run(open_pack(source)) for source in sources])
    start = f"{Path(traffic.__file__).read_text()}\nsoak, result = await Soak.start(MODELS, cases), None"
    with hosted(app) as url, blank_page() as page:
        python, devtools = Python(page, url), page.context.new_cdp_session(page)
        python.run(start, cases=cases)
        for _ in range(ROUNDS):
            figures = python.run("result = await soak.run(requests)", requests=requests // ROUNDS)
            devtools.send("HeapProfiler.collectGarbage")
            figures["wasm heap kB"] = page.evaluate("pyodide._module.HEAPU8.length") / 1e3
            figures["JavaScript heap kB"] = devtools.send("Runtime.getHeapUsage")["usedSize"] / 1e3
            yield show(figures | {"resident MB": resident_megabytes(os.getpid(), itself=False)})


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.soak", description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--browser", action="store_true")
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="for a native run")
    options = parser.parse_args()
    sources = [str(TINY / name) for name in traffic.MODELS]
    cases = asyncio.run(traffic.fresh_answers(sources))
    if options.browser:
        traffic.check([*in_chromium(sources, cases, options.requests)])
    else:
        traffic.check(asyncio.run(natively(sources, cases, options.requests, options.device)))


if __name__ == "__main__":
    main()
