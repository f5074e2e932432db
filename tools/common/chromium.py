"""Runs one job in a Chromium that nothing drives, so that timing it needs no Playwright. The page posts its result."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pyweb.server.chromium import FLAGS
from pyweb.server.http import create_app
from pyweb.weights.pack import Pack

_PAGE = '<!doctype html><script>new Worker("job.js", { type: "module" })</script>'
_WORKER = """
import { readSite, startPython } from "./python.js";
let outcome;
try {
  const python = await startPython(await readSite());
  outcome = { json: await python.runPythonAsync(await (await fetch("job.py")).text()) };
} catch (error) {
  outcome = { error: String(error) };
}
await fetch("outcome", { method: "POST", body: JSON.stringify(outcome) });
"""


async def run_python(program: str, packs: Sequence[Pack]) -> Any:
    """The value of `program`'s last expression, a JSON text."""
    app = create_app(packs)
    app.router.routes[:0] = [
        Route("/job.js", Response(_WORKER, media_type="text/javascript")),
        Route("/job.py", Response(program)),
    ]
    return await visit(app, _PAGE)


async def visit(app: Starlette, page: str, headers: Mapping[str, str] | None = None, seconds: float = 300) -> Any:
    """Opens `page` on `app`'s origin in $CHROMIUM, and waits until it posts a `json` text or an `error` to /outcome."""
    outcome: asyncio.Future[dict[str, str]] = asyncio.get_running_loop().create_future()

    async def receive(request: Request) -> Response:
        outcome.set_result(await request.json())
        return Response()

    app.router.routes[:0] = [
        Route("/job.html", Response(page, headers=headers, media_type="text/html")),
        Route("/outcome", receive, methods=["POST"]),
    ]
    server = uvicorn.Server(uvicorn.Config(app, log_level="error"))
    with (
        socket.create_server(("127.0.0.1", 0)) as port,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home,
    ):
        serving = asyncio.create_task(server.serve([port]))
        flags = [
            *FLAGS,
            "--headless",
            "--remote-debugging-port=0",
            f"--user-data-dir={home}",
            *["--no-sandbox"] * (os.geteuid() == 0),
        ]
        command = [os.environ.get("CHROMIUM", "chromium"), *flags, f"http://127.0.0.1:{port.getsockname()[1]}/job.html"]
        browser = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
        try:
            result = await asyncio.wait_for(outcome, seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(browser.pid, signal.SIGKILL)
            browser.wait()
            server.should_exit = True
            await serving
    if "error" in result:
        raise RuntimeError(f"in the browser: {result['error']}")
    return json.loads(result["json"])
