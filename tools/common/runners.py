"""Runs one benchmark on a real model, natively and in the browser that $CHROMIUM names."""

import argparse
import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import pyweb
from pyweb.loader import open_pack
from tools.common.chromium import run_python

RUNNERS = ["native", "browser"]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", required=True, help="a pack's folder")
    parser.add_argument("--runners", nargs="+", choices=RUNNERS, default=RUNNERS)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu", help="for the native run")
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=300, help="how long to wait for the browser")


def run(job: Callable[..., Awaitable[None]], options: argparse.Namespace, *arguments: Any) -> None:
    """Calls `job(model, *arguments)`. Its source is sent to the browser, so it may use no global but `pyweb`."""
    pack = asyncio.run(open_pack(options.model))

    async def natively() -> None:
        async with await pyweb.load(pack.folder.location, device=options.device) as model:
            print(f"Natively, on {model.info.adapter}", flush=True)
            await job(model, *arguments)

    if "native" in options.runners:
        asyncio.run(natively())
    if "browser" in options.runners:
        program = [
            "import pyweb",
            inspect.getsource(job),
            f"model = await pyweb.load({pack.name!r})",
            "print('In the browser, on', model.info.adapter)",
            f"await {job.__name__}(model, *{arguments!r})",
            "'null'",
        ]
        run_python("\n".join(program), [pack], options.seconds)
