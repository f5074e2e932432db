"""The page in Firefox, which Playwright cannot drive: a script added to the page uses it, and posts what it saw."""

import json
import os
import queue
import shutil
import signal
import subprocess

import pytest
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

import pyweb.sync
from pyweb.host.resources import STATIC
from pyweb.loader import open_pack
from pyweb.results import no_progress
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from tests.browser.harness import PATIENCE_MS, READ_DATABASE, finish
from tests.support import TINY

FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
QUESTION = "Why is the sky blue?"
# The last preference keeps Firefox off the network.
PREFERENCES = ["dom.webgpu.enabled", "gfx.webgpu.ignore-blocklist", "network.dns.disabled"]

VISITOR = """
const element = (id) => document.getElementById(id);
const post = (result) => fetch("result", { method: "POST", body: JSON.stringify(result) });
async function until(condition) {
  while (!condition()) {
    if (!element("problem").hidden) throw new Error(element("problem-text").textContent);
    await new Promise((resolve) => setTimeout(resolve, 50));
  }
}
addEventListener("error", ({ message }) => post({ error: message }));
try {
  await until(() => !element("send").disabled);
  element("box").value = QUESTION;
  element("send").click();
  await until(() => element("log").ariaBusy === "false" && element("problem").hidden);
  const [{ text }] = await (READ_DATABASE)("records");
  const { conversations } = JSON.parse(text);
  const rendered = element("log").querySelectorAll(".content > div > :not(.plain)").length;
  post({ saved: conversations[0].messages[1].content, rendered });
} catch (error) {
  post({ error: error.message });
}
""".replace("QUESTION", json.dumps(QUESTION)).replace("READ_DATABASE", READ_DATABASE)


@pytest.mark.skipif(FIREFOX is None, reason="Firefox is not installed")
def test_firefox_gives_the_native_answer(tmp_path):
    with pyweb.sync.load(TINY / "llama", quant="f16", device="cpu") as model:
        expected = model.generate(QUESTION, temperature=0, max_tokens=8).text
    results = queue.Queue()

    async def receive(request):
        results.put(await request.json())
        return Response()

    page = (STATIC / "index.html").read_text("utf-8") + '<script type="module" src="visitor.js"></script>'
    app = create_app([finish(open_pack(str(TINY / "llama"), "f16", no_progress))])
    app.router.routes[:0] = [
        Route("/visit.html", HTMLResponse(page)),
        Route("/visitor.js", Response(VISITOR, media_type="text/javascript")),
        Route("/result", receive, methods=["POST"]),
    ]
    (tmp_path / "user.js").write_text("".join(f'user_pref("{name}", true);\n' for name in PREFERENCES))
    with hosted(app) as url:
        command = [FIREFOX, "--headless", "--no-remote", "--profile", tmp_path]
        with subprocess.Popen([*command, f"{url}visit.html?temperature=0&max_tokens=8"], process_group=0) as firefox:
            try:
                result = results.get(timeout=PATIENCE_MS / 1000)
            finally:
                os.killpg(firefox.pid, signal.SIGKILL)
    assert result == {"saved": expected, "rendered": 1}
