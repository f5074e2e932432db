"""The page with a stand-in for its worker, so that a test says what the model does and no Python has to boot."""

import json

from playwright.sync_api import expect

from pyweb.loader import open_pack
from pyweb.results import no_progress
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from tests.browser.harness import ChatPage, finish
from tests.support import TINY

INFO = {"name": "llama", "quantization": "q8", "context": 8192, "adapter": "Test GPU"}
USAGE = {"completion_tokens": 21, "prefill_seconds": 0.25, "decode_seconds": 0.5}

STAND_IN = """
window.commands = [];
const RealWorker = Worker;
window.Worker = class extends EventTarget {
  constructor(url, options) {
    super();
    if (String(url).includes("/markdown/")) return new RealWorker(url, options);
  }
  postMessage(command) {
    window.worker = this;
    commands.push(structuredClone(command));
  }
  terminate() {
    commands.push({ type: "terminate" });
  }
};
ServiceWorkerContainer.prototype.getRegistration = () => new Promise(() => {});
"""


def tiny_site():
    return hosted(create_app([finish(open_pack(str(TINY / "llama"), "f16", no_progress))]))


class ScriptedPage(ChatPage):
    def __init__(self, page, url):
        page.add_init_script(STAND_IN)
        super().__init__(page, url)

    def commands(self, kind):
        return self.page.evaluate("kind => commands.filter((command) => command.type === kind)", kind)

    def emit(self, event, **fields):
        self.page.evaluate("data => worker.onmessage({ data })", {"type": event, **fields})

    def loading(self):
        expect(self.page.get_by_role("region", name="Loading")).to_be_visible()
        return self

    def ready(self, **info):
        self.loading().emit("ready", info=INFO | info)
        return self.wait_until_ready()

    def write(self, text, kind="text", tokens=1):
        self.emit("piece", kind=kind, text=text, tokens=tokens)

    def end(self, finish_reason="stop"):
        self.emit("reply", reply={"finish_reason": finish_reason, "usage": USAGE})

    def exchange(self, question, answer):
        self.submit(question)
        self.write(answer)
        self.end()

    def prompt(self):
        return [message["content"] for message in self.commands("answer")[-1]["messages"]]

    def reload(self):
        self.page.reload()
        return self.ready()


def pretend_packs_are_large(page, size, times=None):
    """Manifests list a further file, which no worker may try to fetch."""

    def enlarge(route):
        manifest = route.fetch().json()
        manifest["files"]["large"] = {"size": size, "sha256": "0" * 64}
        route.fulfill(body=json.dumps(manifest))

    page.route("**/manifest.json", enlarge, times=times)
