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
BECOME_SCRIPT = """async (features) => {
  Object.assign((await import("./chat/session.js")).features, features);
  document.body.dataset.mode = "script";
}"""
# Until `window.full` is cleared, every write ends as it does in a browser whose quota is used up.
FILL_STORAGE = """
window.full = true;
{
  const { put } = IDBObjectStore.prototype;
  IDBObjectStore.prototype.put = function (value) {
    const request = put.call(this, value);
    if (window.full) request.addEventListener("success", () => this.transaction.abort());
    return request;
  };
}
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

    def ready_as_script(self, **features):
        """Does to the page what session.js does when a script's function is to answer."""
        features = {"title": "Ask my files", "about": "", "script": True, "attachments": True} | features
        self.loading().page.evaluate(BECOME_SCRIPT, features)
        return self.ready(name=features["title"])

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

    def another_tab(self):
        self.records()
        return ScriptedPage(self.page.context.new_page(), self.page.url).ready()

    def link(self, title):
        return self.page.get_by_role("navigation").get_by_role("link", name=title, exact=True)

    def expect_titles(self, *titles):
        expect(self.page.locator("#chats a")).to_have_text(list(titles))

    def expect_turns(self, *turns):
        expect(self.log.locator(".content")).to_have_text(list(turns))

    def delete(self, title):
        row = self.page.get_by_role("listitem").filter(has=self.page.get_by_role("link", name=title, exact=True))
        self.page.once("dialog", lambda dialog: dialog.accept())
        row.get_by_role("button", name="Delete").press("Enter")

    def download(self, button):
        with self.page.expect_download() as download:
            button.press("Enter")
        return download.value

    def exported(self, button=None):
        return self.download(button or self.button("Export all")).path().read_text("utf-8")

    def import_file(self, content):
        with self.page.expect_file_chooser() as chooser:
            self.button("Import").click()
        data = content.encode() if isinstance(content, str) else content
        chooser.value.set_files({"name": "chats.json", "mimeType": "application/json", "buffer": data})


def pretend_packs_are_large(page, size, times=None):
    """Manifests list a further file, which no worker may try to fetch."""

    def enlarge(route):
        manifest = route.fetch().json()
        manifest["files"]["large"] = {"size": size, "sha256": "0" * 64}
        route.fulfill(body=json.dumps(manifest))

    page.route("**/manifest.json", enlarge, times=times)
