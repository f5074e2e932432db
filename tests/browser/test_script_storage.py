"""What a script's site keeps in the browser, from a static export: the script's files, and its models."""

import json
import re

import pytest
from playwright.sync_api import expect

from pyweb.cli.site_options import build_site
from pyweb.server.chromium import hosted
from pyweb.server.runtime import ensure_runtime
from pyweb.server.site import read_file, site_files
from tests.browser.delivery.host import Host
from tests.browser.harness import PATIENCE_MS, in_thread
from tests.support import DATA, TINY

QUOTA = 10_000_000
SCRIPT = f"""
import os, shutil
import pyweb

MODEL = {str(TINY / "llama")!r}

@pyweb.expose
def run(source: str):
    exec(source, {{"here": pyweb.storage(), "os": os, "shutil": shutil}})
    paths = sorted(pyweb.storage().rglob("*"))
    return {{path.name: path.read_bytes()[:9].decode("latin-1") for path in paths if path.is_file()}}

@pyweb.expose
async def load():
    return (await pyweb.shared(MODEL)).info.family
"""

READ_SAVED = """async (path) => {
  const result = (request) => new Promise((resolve) => (request.onsuccess = () => resolve(request.result)));
  const database = await result(indexedDB.open(`pyweb-files ${location}`));
  const { blob } = await result(database.transaction("files").objectStore("files").get(path));
  database.close();
  return blob.text();
}"""

# Never change this file: it stands for what visitors have saved. A record's `blob` is a list of its bytes.
VERSION_1 = json.loads((DATA / "saved_files_v1.json").read_bytes())
RESTORE = """({ name, version, store, keyPath, records }) => new Promise((resolve) => {
  const opening = indexedDB.open(name.replace("SITE", new URL(".", location)), version);
  opening.onupgradeneeded = () => {
    const files = opening.result.createObjectStore(store, { keyPath });
    for (const each of records) files.put(each.blob ? { ...each, blob: new Blob([Uint8Array.from(each.blob)]) } : each);
  };
  opening.onsuccess = () => resolve(opening.result.close());
})"""


def deploy(host, folder, script):
    site = in_thread(lambda: build_site([str(TINY / "llama")], script=script))
    host.files |= {folder + name: read_file(file) for name, file in site_files(site, ensure_runtime()).items()}


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("app") / "app.py"
    path.write_text(SCRIPT)
    return path


@pytest.fixture(scope="module")
def host(script):
    host = Host()
    for folder in "one/", "two/":
        deploy(host, folder, script)
    with hosted(host.app) as host.url:
        yield host
        host.holding = False


@pytest.fixture(scope="module")
def tab(browser, host):
    # On a busy machine, the service worker would not wait for a new deployment.
    with browser.new_context(service_workers="block") as context:
        context.set_default_timeout(PATIENCE_MS)
        page = context.new_page()
        quota = {"origin": host.url.rstrip("/"), "quotaSize": QUOTA}
        context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
        page.goto(host.url + "one/")
        yield page


def call(page, name, **values):
    script = "([name, values]) => import('./pyweb.js').then(({ call }) => call(name, values)).catch(String)"
    return page.evaluate(script, [name, values])


def run(page, source=""):
    return call(page, "run", source=source)


def test_files_outlast_a_new_deployment_and_two_tabs_keep_each_other_s(tab, host, script):
    run(tab, "(here / 'a/b').mkdir(parents=True); (here / 'a/b/雨').write_text('one'); (here / 'x').write_text('x')")
    script.write_text(SCRIPT.replace("[:9]", "[:10]"))
    deploy(host, "one/", script)
    with tab.context.new_page() as other:
        other.goto(host.url + "one/")
        assert run(other, "(here / 'y').write_text('0123456789')") == {"雨": "one", "x": "x", "y": "0123456789"}
        assert run(tab, "(here / 'x').replace(here / 'a/b/雨')") == {"雨": "x", "y": "012345678"}
        assert run(other, "(here / 'y').unlink()") == {"雨": "x"}
        assert run(tab, "shutil.rmtree(here / 'a'); (here / 'a').write_text('a file')") == {"a": "a file"}
        assert run(other) == {"a": "a file"}


def test_files_that_version_1_saved_open_whole_and_another_site_s_stay_apart(tab, host):
    run(tab, "(here / 'of the other site').touch()")
    with tab.context.new_page() as page:
        page.goto(host.url + "two/site.json")
        page.evaluate(RESTORE, VERSION_1)
        page.goto(host.url + "two/")
        assert run(page) == {"雨.txt": "rain\r\n", "link": "rain\r\n", "bytes": "\x00\xff\x80", "nothing": ""}
        facts = "(here / 'empty').is_dir(), os.readlink(here / 'link'), (here / 'bytes').stat().st_mtime"
        assert "(True, 'notes/雨.txt', 1700000000.0)" in run(page, f"raise ValueError({facts})")


def test_a_full_quota_is_an_error_and_the_earlier_files_stay_whole(tab):
    before = run(tab, "(here / 'kept').write_text('whole')")
    error = run(tab, f"(here / 'kept').write_bytes(os.urandom({2 * QUOTA})); (here / 'new').write_text('new')")
    assert re.match("OSError: no change was saved .*storage is full", str(error))
    assert run(tab) == before


def test_a_file_that_the_script_keeps_open_is_still_saved_after_a_full_quota(tab):
    run(tab, "os.log = open(here / 'log', 'ab', 0); os.log.write(b'1')")
    assert "storage is full" in run(tab, f"os.log.write(os.urandom({2 * QUOTA}))")
    assert run(tab, "os.log.write(b'2'); os.log.close()")["log"] == "12"


def test_of_two_writes_in_one_millisecond_the_later_is_saved(tab):
    run(tab, "import js; os.now, now = js.Date.now, js.Date.now(); js.Date.now = js.Number.bind(None, now)")
    for text in "12":
        run(tab, f"(here / 'twice').write_text('{text}')")
    run(tab, "import js; js.Date.now = os.now")
    assert tab.evaluate(READ_SAVED, "/twice") == "2"


def test_the_form_shows_every_line_of_an_error(tab):
    form = tab.get_by_role("form", name="Run")
    form.get_by_label("Source").fill(r"raise ValueError('one\ntwo')")
    form.get_by_label("Source").press("Enter")
    assert form.get_by_role("alert").inner_text().startswith("ValueError: one\ntwo")


def test_offline_a_model_that_was_never_fetched_says_that_it_needs_a_connection(tab):
    tab.context.route("**/packs/**", lambda route: route.abort())
    assert "is not stored in this browser yet, so it needs a connection" in call(tab, "load")
    tab.context.unroute_all()


def test_stop_ends_a_model_s_download_and_it_can_start_again(tab, host):
    form = tab.get_by_role("form", name="Load")
    host.holding = True
    with tab.context.expect_event("request", lambda request: request.url.endswith(".safetensors")):
        form.get_by_role("button", name="Run").click()
    expect(tab.get_by_role("status")).to_contain_text("Loading")
    with tab.context.expect_event("requestfailed", lambda request: request.url.endswith(".safetensors")):
        form.get_by_role("button", name="Stop").click()
    expect(tab.get_by_role("status")).to_be_empty(timeout=PATIENCE_MS)
    host.holding = False
    assert call(tab, "load") == "llama"


def test_the_visitor_sees_the_size_and_clears_it_even_while_python_starts(tab):
    run(tab, "shutil.rmtree(here); here.mkdir(); (here / 'a').write_bytes(bytes(12_000))")
    notice = tab.get_by_text("This app has saved 1 file (12 kB).")
    expect(notice).to_be_visible()
    with tab.expect_worker():
        tab.reload()
    tab.once("dialog", lambda dialog: dialog.accept())
    tab.get_by_role("button", name="Clear saved files").click()
    expect(notice).to_be_hidden()
    expect(tab.get_by_role("form", name="Run")).to_be_visible(timeout=PATIENCE_MS)
    assert run(tab) == {}
