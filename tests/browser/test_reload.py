"""`serve --reload` as a process, with a page open under the service worker. The page starts no Python."""

import io
import json
import shutil
import subprocess
import zipfile

from playwright.sync_api import expect

from tests.browser.harness import PATIENCE_MS
from tests.cli.support import command
from tests.server.support import wheel, write
from tests.support import ROOT, TINY

SCRIPT = "import pyweb\n@pyweb.expose\ndef hello(): ...\n"
FETCH = "async (path) => [...new Uint8Array(await (await fetch(path)).arrayBuffer())]"


def test_an_open_page_follows_each_edit_and_outlives_a_broken_one(page, tmp_path):
    model = shutil.copytree(TINY / "llama", tmp_path / "model")
    write(tmp_path, {"app.py": SCRIPT, "page.html": "<h1>First</h1>", "data/index.html": "<h1>Data</h1>"})
    metadata = f'# /// script\n# dependencies = ["reader @ {wheel(tmp_path, "reader-1").as_uri()}"]\n# ///\n'
    files = ["--script", tmp_path / "app.py", "--page", tmp_path / "page.html", "--include", tmp_path / "data"]
    serve = command("serve", "--port", "0", "--reload", "--model", model, *files)
    page.set_default_timeout(PATIENCE_MS)

    def save(name, text):
        """Saves by renaming, as many editors do."""
        write(tmp_path, {"draft": text})
        (tmp_path / "draft").replace(tmp_path / name)

    def save_and_follow(name, text):
        with page.expect_event("load"):
            save(name, text)

    def fetch(path):
        return bytes(page.evaluate(FETCH, path))

    with subprocess.Popen(serve, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            page.goto(url := process.stdout.readline().strip())
            assert page.evaluate("import('./storage.js').then((storage) => storage.workOffline())")
            shutil.rmtree(model)  # So it cannot be converted again.

            save_and_follow("page.html", "<h1>Second</h1>")
            assert page.evaluate("navigator.serviceWorker.controller !== null")
            save_and_follow("data/b.txt", "b")
            assert fetch("data/b.txt") == b"b"

            save("app.py", SCRIPT + "def broken(:")
            assert "app.py, line 4: SyntaxError" in next(line for line in process.stderr if line.startswith("error"))
            page.reload()
            expect(page.get_by_role("heading")).to_have_text("Second")

            save_and_follow("app.py", metadata + SCRIPT)
            assert zipfile.ZipFile(io.BytesIO(fetch("app/script.zip"))).read("app.py").decode() == metadata + SCRIPT
            site = json.loads(fetch("site.json"))
            assert (len(site["packs"]), [*site["application"]["packages"]]) == (1, ["app/reader-1-py3-none-any.whl"])
        finally:
            process.terminate()

    page.goto(url + "data")  # With the server gone, the stored site still has a folder's index.
    assert (page.url, page.get_by_role("heading").text_content()) == (url + "data/", "Data")
