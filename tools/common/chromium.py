"""Runs one job in a headless Chromium without Playwright. The page posts its result back to the server."""

import json
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from pyweb.server.chromium import FLAGS, hosted
from pyweb.server.http import create_app
from pyweb.weights.pack import Pack

_PAGE = '<!doctype html><script>new Worker("job.js", { type: "module" })</script>'
_WORKER = """
import { readSite, startPython } from "./python.js";
let outcome;
let printed = Promise.resolve();
try {
  const python = await startPython(await readSite());
  python.setStdout({ batched: (body) => (printed = printed.then(() => fetch("printed", { method: "POST", body }))) });
  outcome = { json: await python.runPythonAsync(await (await fetch("job.py")).text()) };
} catch (error) {
  outcome = { error: String(error) };
}
await printed;
await fetch("outcome", { method: "POST", body: JSON.stringify(outcome) });
"""


def run_python(program: str, packs: Sequence[Pack], seconds: float = 300, browser: str | None = None) -> Any:
    """Runs `program` in Pyodide, in a worker. Its last expression must be a JSON string, which is returned parsed.

    What it prints is printed here, line by line.
    """

    async def show(request: Request) -> Response:
        print((await request.body()).decode(), flush=True)
        return Response()

    app = create_app(packs)
    app.router.routes[:0] = [
        Route("/job.js", Response(_WORKER, media_type="text/javascript")),
        Route("/job.py", Response(program)),
        Route("/printed", show, methods=["POST"]),
    ]
    return visit(app, _PAGE, seconds=seconds, browser=browser)


def visit(
    app: Starlette,
    page: str,
    headers: Mapping[str, str] | None = None,
    seconds: float = 300,
    browser: str | None = None,
) -> Any:
    """Serves the HTML `page` beside `app`, and waits until it posts `{json}` or `{error}` to /outcome.

    `browser` is a program to run in place of Chromium. It gets the page's URL as its last argument.
    """
    outcome: Future[dict[str, str]] = Future()

    async def receive(request: Request) -> Response:
        outcome.set_result(await request.json())
        return Response()

    app.router.routes[:0] = [
        Route("/job.html", Response(page, headers=headers, media_type="text/html")),
        Route("/outcome", receive, methods=["POST"]),
    ]
    with hosted(app) as url, tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        flags = [*FLAGS, "--headless", "--remote-debugging-port=0", f"--user-data-dir={profile}"]
        if os.geteuid() == 0:
            flags.append("--no-sandbox")
        command = [browser or os.environ.get("CHROMIUM", "chromium"), *flags, url + "job.html"]
        process = subprocess.Popen(command, stderr=subprocess.DEVNULL, start_new_session=True)
        try:
            result = outcome.result(seconds)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    if "error" in result:
        raise RuntimeError(f"in the browser: {result['error']}")
    return json.loads(result["json"])
