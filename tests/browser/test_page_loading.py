"""What the page asks and refuses before it starts Python."""

import json
import re

import pytest
from playwright.sync_api import expect

from pyweb.loader import open_pack
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from pyweb.weights.manifest import VERSION
from tests.browser.harness import PATIENCE_MS, ChatPage, finish
from tests.browser.scripted import ScriptedPage, pretend_packs_are_large
from tests.support import TINY


def test_a_large_download_waits_for_consent_and_shows_its_pace(page, url):
    pretend_packs_are_large(page, 600e6)
    page.route(re.compile(r"/packs/.*(?<!manifest\.json)$"), lambda route: None)  # Only the test reports progress.
    page.clock.install(time=0)
    page.clock.pause_at(1)
    chat = ScriptedPage(page, url)
    agree = page.get_by_role("button", name=re.compile("Download 60[01] MB"))
    expect(agree).to_be_visible()
    assert chat.commands("start") == []
    assert [request.url.rsplit("/")[-1] for request in chat.requests if "/packs/" in request.url] == ["manifest.json"]

    agree.click()
    chat.loading().emit("progress", stage="download", done=100e6, total=600e6)
    page.clock.run_for(2000)
    chat.emit("progress", stage="download", done=140e6, total=600e6)
    expect(page.get_by_text("140 MB of 600 MB · 20 MB/s · 23 s left")).to_be_visible()

    chat.emit("error", name="LoadError", text="Cannot load a shard")
    assert chat.wait_for_error() == "Cannot load a shard"
    expect(chat.send).to_be_disabled()
    chat.button("Try again").click()
    agree.click()
    chat.ready()


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("Object.defineProperty(window, 'isSecureContext', { value: false })", "https"),
        ("delete Navigator.prototype.gpu", "no WebGPU"),
        ("GPU.prototype.requestAdapter = async () => null", "no GPU"),
    ],
)
def test_a_browser_that_cannot_run_a_model_says_so_before_any_download(page, url, script, cause):
    page.add_init_script(script)
    chat = ChatPage(page, url)
    assert cause in chat.wait_for_error()
    expect(chat.send).to_be_disabled()
    assert page.workers == []
    assert not [request for request in chat.requests if "/runtime/" in request.url or "/packs/" in request.url]


def test_the_weights_download_while_python_s_worker_is_busy(page, url):
    page.add_init_script("window.Worker = class extends EventTarget { postMessage() {} }")
    ChatPage(page, url)
    expect(page.get_by_role("progressbar", name="Download the model")).to_have_js_property(
        "value", 1, timeout=PATIENCE_MS
    )


def test_a_newer_pack_is_an_error_that_says_to_upgrade(page, url):
    page.route("**/manifest.json", lambda route: route.fulfill(json={"format": "pyweb-pack", "version": VERSION + 1}))
    assert f"reads up to {VERSION}; upgrade" in ChatPage(page, url).wait_for_error()
    assert page.workers == []


@pytest.mark.parametrize(
    ("script", "warning"),
    [
        ("Object.defineProperty(navigator, 'deviceMemory', { value: 0.5 })", "needs 30[01] MB of memory"),
        ("navigator.storage.estimate = async () => ({ quota: 250e6, usage: 50e6 })", "room for only 200 MB"),
    ],
)
def test_a_model_that_is_unlikely_to_fit_waits_with_a_warning_and_a_smaller_one_is_offered(page, script, warning):
    packs = [finish(open_pack(TINY / family, quant)) for family, quant in (("qwen3", "f16"), ("llama", "q8"))]
    page.add_init_script(script)
    pretend_packs_are_large(page, 300e6, times=1)
    with hosted(create_app(packs)) as url:
        chat = ScriptedPage(page, url)
        expect(page.get_by_role("region", name="Download this model?")).to_contain_text(re.compile(warning))
        assert chat.commands("start") == []
        page.get_by_role("button", name=re.compile(r"Use llama \(.*\) instead")).click()
        chat.ready()
        assert "/llama" in chat.commands("start")[0]["url"]


def test_a_smaller_model_that_is_stored_is_offered_though_there_is_no_room_left(page):
    packs = [finish(open_pack(TINY / family, quant)) for family, quant in (("qwen3", "f16"), ("llama", "q8"))]
    page.add_init_script("navigator.storage.estimate = async () => ({ quota: 1, usage: 1 })")
    with hosted(create_app(packs)) as url:
        ScriptedPage(page, url)
        consent = page.get_by_role("region", name="Download this model?")
        expect(consent).to_contain_text("room for only")
        expect(consent).not_to_contain_text("is kept")
        expect(page.locator("#use-smaller")).to_be_hidden()
        page.evaluate("delete navigator.storage.estimate")
        page.evaluate("import('./storage.js').then((storage) => storage.prefetchPack('packs/llama/'))")
        page.reload()
        expect(page.get_by_role("button", name=re.compile(r"Use llama \(.*\) instead"))).to_be_visible()

        # A script's page asks too, however small its models are.
        ask = "async (site) => (await import('./pyweb-device.js')).scriptDownload(site)"
        listed = page.request.get(url + "site.json").json()["packs"]
        assert "room for only" in page.evaluate(ask, {"packs": listed})["warning"]
        assert page.evaluate(ask, {"packs": listed[1:]}) is None


@pytest.mark.parametrize(("size", "kept", "warns"), [(400e6, 100e6, False), (100e6, 400e6, True)])
def test_a_script_s_model_from_the_hub_needs_room_for_its_pack_and_not_for_its_download(page, url, size, kept, warns):
    page.add_init_script("navigator.storage.estimate = async () => ({ quota: 200e6, usage: 0 })")
    ScriptedPage(page, url)
    ask = "async (model) => (await import('./pyweb-device.js')).scriptDownload({ packs: [], remote: [model] })"
    asked = page.evaluate(ask, {"url": url + "converted/", "size": size, "kept": kept})
    assert bool(asked) == warns
    assert not warns or (asked["missing"] == size and "room for only 200 MB" in asked["warning"])


def test_check_this_device_gives_a_report_though_no_model_has_loaded(page, url):
    pretend_packs_are_large(page, 600e6)
    ChatPage(page, url).button("Check this device").click()
    report = page.get_by_label("Report", exact=True)
    expect(report).to_be_visible(timeout=PATIENCE_MS)
    found = json.loads(report.text_content())
    assert found["checks"]["products of q8"].startswith("right") and "Chrome" in found["browser"]
    expect(page.get_by_text("This GPU's results are right.")).to_be_visible()
