"""A visitor of a site that the first release exported, when the site is exported again with this one."""

import io
import json
import os
import subprocess
import sys
import tarfile

import pytest
from playwright.sync_api import expect

from tests.browser.harness import PATIENCE_MS, ChatPage
from tests.browser.scripted import ScriptedPage
from tests.browser.static_host import static_host
from tests.support import ROOT, TINY

RELEASE = "7a63908"
GREEDY = "?temperature=0&max_tokens=4"
WORK_OFFLINE = "import('./storage.js').then((storage) => storage.workOffline())"


def export(source, site, model):
    command = [sys.executable, "-m", "pyweb", "export", site, "--model", model, "--quant=f16"]
    done = subprocess.run(command, cwd=source, env=os.environ | {"PYTHONPATH": str(source)}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def stored_the_old_way(page):
    entries = page.evaluate("({ ...localStorage })")
    return {key.removeprefix("pyweb.conversation."): text for key, text in entries.items()}


def test_chats_and_the_stored_model_outlast_the_upgrade_while_an_old_tab_goes_on(page, tmp_path):
    archive = subprocess.run(["git", "archive", RELEASE, "pyweb", "shaders", "static"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.fail(f"git cannot read commit {RELEASE}; in a shallow clone, run `git fetch --unshallow`", pytrace=False)
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extraction_filter = getattr(tarfile, "data_filter", None)
        files.extractall(tmp_path / "release")
    public = tmp_path / "public"
    export(tmp_path / "release", public / "site", TINY / "llama")

    with static_host(public) as url:
        old = ChatPage(page, f"{url}site/{GREEDY}").wait_until_ready()
        first = old.ask("Hello")
        old.new_chat()
        old.ask("Goodbye")
        assert page.evaluate(WORK_OFFLINE)
        with page.expect_download() as download:
            old.button("Export all").click()
        before = stored_the_old_way(page)
        assert [json.loads(text)["version"] for text in before.values()] == [1, 1]

        export(ROOT, public / "site", TINY / "llama")
        new = ChatPage(page.context.new_page(), page.url).wait_until_ready()
        assert new.page.evaluate("navigator.serviceWorker.controller !== null")
        assert not [request.url for request in new.requests if request.url.endswith(".safetensors")]
        assert (new.records(), stored_the_old_way(new.page)) == (before, {})
        assert new.turns() == old.turns()

        old.ask("One more thing")
        new.page.wait_for_function("() => localStorage.length")
        new.page.evaluate("dispatchEvent(new Event('focus'))")
        expect(new.log).to_contain_text("One more thing", timeout=PATIENCE_MS)
        assert (new.turns(), new.records().keys()) == (old.turns(), before.keys())
        new.new_chat()
        assert new.ask("Hello")["token_ids"] == first["token_ids"]
        new.page.locator("#import-file").set_input_files(download.value.path())
        expect(new.status).to_have_text("Imported 1 chat")  # "Goodbye" as it was before it went on

        # Another site of the origin lists the old chats, as it would have before, and none of the new ones.
        (public / "neighbour").symlink_to("site")
        ScriptedPage(page.context.new_page(), f"{url}neighbour/").ready().expect_titles("Goodbye", "Hello")
