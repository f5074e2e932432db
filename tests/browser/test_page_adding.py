"""A site that hosts no weights, and the chat's "Add a model", against a stand-in Hub."""

import base64
import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser.harness import PATIENCE_MS, ChatPage
from tests.browser.scripted import ScriptedPage
from tests.browser.static_host import static_host
from tests.cli.support import MODEL, error_of, pyweb, result_of
from tests.support import TINY
from tests.weights.gguf.writer import from_checkpoint, write_gguf
from tools.common.hub import TOKEN, Hub

DROP = """async (bytes) => {
  const dataTransfer = new DataTransfer();
  dataTransfer.items.add(new File([Uint8Array.fromBase64(bytes)], "own.gguf"));
  document.body.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""
CATCH_NEXT_COMMAND = """() => {
  const { postMessage } = Worker.prototype;
  window.caught = new Promise((resolve) => {
    Worker.prototype.postMessage = function (command, ...rest) {
      if (command.type !== "start") return postMessage.call(this, command, ...rest);
      Worker.prototype.postMessage = postMessage;
      resolve(command);
    };
  });
}"""


@pytest.fixture(scope="module")
def hub():
    with Hub().running() as hub:
        hub.publish("acme/llama", TINY / "llama")
        yield hub


@pytest.fixture(scope="module")
def on_hub(hub, tmp_path_factory):
    return {
        "HF_ENDPOINT": hub.url.rstrip("/"),
        "HF_HOME": str(tmp_path_factory.mktemp("hub")),
        "HF_HUB_CACHE": str(tmp_path_factory.mktemp("hub")),
    }


@pytest.fixture(scope="module")
def site(hub, on_hub, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    done = pyweb("export", folder, "--remote-models", "--model", "acme/llama", "--quant", "f16", environment=on_hub)
    assert done.returncode == 0, done.stderr.decode()
    assert all(asked.range and not asked.range.start for asked in hub.requests if asked.url.startswith(hub.cdn))
    return folder


def test_a_remote_model_is_pinned_waits_for_a_click_and_then_works_offline(page, hub, site):
    (listed,) = json.loads((site / "site.json").read_text("utf-8"))["remote"]
    assert listed["origin"] == {"source": "acme/llama", "revision": hub.branches["acme/llama"], "quant": "f16"}
    assert not list(site.rglob("*.safetensors"))
    hub.publish("acme/llama", TINY / "qwen3")
    hub.requests.clear()
    native = result_of("run", *MODEL, "--device", "cpu", "--temperature", "0", "--max-tokens", "4", "Hello")
    with static_host(site) as url:
        chat = ChatPage(page, f"{url}?temperature=0&max_tokens=4")
        expect(agree := page.get_by_role("button", name="Download")).to_be_visible()
        assert not hub.requests
        agree.click()
        assert chat.wait_until_ready().ask("Hello")["token_ids"] == native["token_ids"]
        assert page.evaluate("import('./storage.js').then((storage) => storage.workOffline())")
    hub.requests.clear()
    page.reload()
    assert chat.wait_until_ready().events("ready")[0]["info"]["name"] == "acme/llama"
    assert not hub.requests


def test_a_link_only_suggests_a_model_and_added_models_stay_on_the_menu(page, hub, site, tmp_path):
    commit = hub.publish("acme/gated", TINY / "qwen2")
    hub.gated.add("acme/gated")
    hub.requests.clear()
    with static_host(site) as url:
        chat = ChatPage(page, f"{url}?model=acme/gated")
        dialog = page.get_by_role("dialog", name="Add a model")
        expect(dialog.get_by_label("Hub id or URL")).to_have_value("acme/gated")
        expect(page.get_by_text("Waiting for your consent")).to_be_attached()
        assert not hub.requests
        dialog.get_by_label("Hub token").fill(TOKEN)
        chat.button("Look it up").click()
        expect(dialog).to_contain_text(re.compile(r"acme/gated is \d+ kB"), timeout=PATIENCE_MS)
        assert not any(asked.range and asked.range.start for asked in hub.requests)
        # Looking it up took the token to the Hub already, so the load is caught before it starts another Python.
        page.evaluate(CATCH_NEXT_COMMAND)
        dialog.get_by_role("button", name="Download").click()
        command = page.evaluate("caught")
        assert [command[key] for key in ("url", "revision", "token")] == ["acme/gated", commit, TOKEN]
        assert TOKEN not in page.evaluate("JSON.stringify([localStorage, sessionStorage, location.href])")

        file = write_gguf(tmp_path / "own.gguf", *from_checkpoint(TINY / "llama"))
        page.evaluate(DROP, base64.b64encode(file.read_bytes()).decode())
        chat.button("Open it").click(timeout=PATIENCE_MS)
        assert chat.wait_until_ready().events("ready")[-1]["info"]["name"] == "own.gguf"
        chat = ScriptedPage(page, url).loading()
        assert chat.commands("start")[0]["url"].startswith("https://converted.invalid/")
        names = [
            text.split(" (")[0] for text in page.get_by_label("Model", exact=True).locator("option").all_inner_texts()
        ]
        assert names == ["llama", "own.gguf"]


def test_an_owner_can_turn_adding_off(page, tmp_path):
    assert pyweb("export", tmp_path, *MODEL, "--no-add-models").returncode == 0
    with static_host(tmp_path) as url:
        chat = ScriptedPage(page, f"{url}?model=acme/llama")
        chat.ready()
        page.evaluate(DROP, "")
        expect(chat.button("Add a model")).to_be_hidden()
        expect(page.get_by_role("dialog")).to_be_hidden()


def test_only_hub_models_can_be_remote(tmp_path):
    assert "--remote-models takes Hub ids" in error_of("export", tmp_path, *MODEL, "--remote-models")
