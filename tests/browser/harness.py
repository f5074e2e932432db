"""Real servers on loopback, and a handle on the chat page."""

import asyncio
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from playwright.sync_api import expect

from tests.support import ROOT

# Only a hung test waits this long; a software adapter on a busy machine may need a good part of it.
PATIENCE_MS = 600_000

RECORD_WORKER_EVENTS = """
window.workerEvents = [];
window.Worker = class extends Worker {
  constructor(...parameters) {
    super(...parameters);
    this.addEventListener("message", ({ data }) => window.workerEvents.push(data));
  }
};
"""

# Reads one of the database's stores. Adding nothing waits its turn behind the writes that the page has begun.
READ_DATABASE = """async (store) => {
  await (await import(new URL("chat/archive.js", location).href)).add([]);
  const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
  const database = await result(indexedDB.open("pyweb-conversations"));
  return result(database.transaction(store).objectStore(store).getAll()).finally(() => database.close());
}"""


def manual_example(marker, page="apps.md"):
    """The one block of a page of the docs that has `marker` in it."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (ROOT / "docs" / page).read_text("utf-8"), re.S | re.M)
    (found,) = [block for block in blocks if marker in block]
    return found


def in_thread(work):
    """Calls `work` where it may use `asyncio.run`, since Playwright keeps a loop running on this thread."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


def finish(coroutine):
    return in_thread(lambda: asyncio.run(coroutine))


def python(folder, *arguments):
    """Runs Python in a folder, and gives what it prints."""
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done.stdout.decode()


@contextmanager
def serving(*arguments, python=sys.executable, cwd=ROOT):
    """Runs `pyweb serve`, and gives the URL that it prints."""
    command = [python, "-m", "pyweb", "serve", "--port", "0", *arguments]
    with (
        tempfile.TemporaryFile("w+") as notices,
        subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, stderr=notices, text=True) as process,
    ):
        try:
            url = process.stdout.readline().strip()
            notices.seek(0)
            assert url, notices.read()
            yield url
        finally:
            process.terminate()


class ChatPage:
    """Drives the chat page by ARIA roles and labels, as a visitor would."""

    def __init__(self, page, url):
        self.page = page
        self.requests = []
        self.box = page.get_by_label("Message")
        self.send = page.get_by_role("button", name="Send")
        self.stop = page.get_by_role("button", name="Stop")
        self.log = page.get_by_role("log")
        self.alert = page.get_by_role("alert")
        self.status = page.get_by_role("status")
        page.context.on("request", lambda request: self.requests.append(request))
        page.add_init_script(RECORD_WORKER_EVENTS)
        page.emulate_media(reduced_motion="reduce")  # Without a GPU, a moving progress bar takes half a core.
        page.goto(url)

    def wait_until_ready(self):
        ready = self.send.and_(self.page.locator(":enabled"))
        expect(ready.or_(self.alert).first).to_be_visible(timeout=PATIENCE_MS)
        assert not self.alert.is_visible(), self.alert.text_content()
        return self

    def wait_for_error(self):
        expect(self.alert).to_be_visible(timeout=PATIENCE_MS)
        return self.alert.text_content()

    def submit(self, text):
        self.box.fill(text)
        self.send.click()

    def ask(self, text):
        """The finished reply, as Python reported it to the page."""
        self.submit(text)
        self.wait_until_ready()
        return self.events("reply")[-1]["reply"]

    def new_chat(self):
        self.page.get_by_role("button", name="New chat").click()

    def turns(self):
        """The questions and answers as they are shown, Markdown rendered."""
        return [text.strip() for text in self.log.locator(".content").all_inner_texts()]

    def records(self):
        """The text of each conversation in the database, by its id."""
        return {record["id"]: record["text"] for record in self.page.evaluate(READ_DATABASE, "records")}

    def saved(self):
        """The open conversation's messages as they are stored."""
        stored = self.records()[self.page.evaluate("location.hash.slice(1)")]
        return json.loads(stored)["conversations"][0]["messages"]

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def events(self, kind):
        return self.page.evaluate("kind => workerEvents.filter((event) => event.type === kind)", kind)

    def in_worker(self, script):
        return [worker for worker in self.page.workers if "/markdown/" not in worker.url][-1].evaluate(script)
