"""The chat page, in Chromium, against `pyweb serve` with a tiny model."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import pyweb
from pyweb.results import no_progress
from pyweb.sources import open_pack
from tests.browser.harness import PATIENCE_MS, TINY, ChatPage, finish, serving

GREEDY = "?temperature=0&max_tokens=8&utm_source=ignored"
CONTEXT = 512
MARKUP = "<img src=x onerror='window.ran=1'>"

# Takes the page's GPU away at its next use, as a driver's reset would.
LOSE_DEVICE = """() => {
  const createCommandEncoder = GPUDevice.prototype.createCommandEncoder;
  GPUDevice.prototype.createCommandEncoder = function (...parameters) {
    this.destroy();
    return createCommandEncoder.apply(this, parameters);
  };
}"""


def native_replies(source, quant, questions, **settings):
    """One conversation on the cpu device."""

    async def converse():
        messages, replies = [], []
        async with await pyweb.load(str(source), quant=quant, device="cpu") as model:
            for question in questions:
                messages.append({"role": "user", "content": question})
                replies.append(await model.generate(messages, **settings))
                messages.append(replies[-1].message)
        return replies

    return finish(converse())


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Serves the tiny Llama under a name that is markup."""
    folder = tmp_path_factory.mktemp("page") / "pack"
    shutil.copytree(finish(open_pack(str(TINY / "llama"), "f16", no_progress)).folder.location, folder)
    manifest = Path(folder, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"name": MARKUP}))
    with serving("--model", str(folder), "--context", str(CONTEXT)) as url:
        yield url


@pytest.fixture(scope="module")
def loaded(browser, url):
    with browser.new_context() as context:
        yield ChatPage(context.new_page(), url + GREEDY).wait_until_ready()


@pytest.fixture
def chat(loaded):
    loaded.new_chat()
    return loaded


def test_a_conversation_equals_the_native_one(chat):
    questions = ["Why is the sky blue?", "And the sea?"]
    expected = native_replies(TINY / "llama", "f16", questions, temperature=0, max_tokens=8)
    replies = [chat.ask(question) for question in questions]

    assert [reply["token_ids"] for reply in replies] == [reply.token_ids for reply in expected]
    assert len(replies[0]["token_ids"]) == 8
    assert chat.turns() == [questions[0], expected[0].text, questions[1], expected[1].text]
    assert replies[1]["usage"]["prompt_tokens"] == expected[1].usage.prompt_tokens
    assert replies[1]["usage"]["cached_tokens"] >= replies[0]["usage"]["prompt_tokens"]


def test_the_server_only_sends_files_and_nothing_comes_from_elsewhere(chat, url):
    assert any(request.url.endswith(".safetensors") for request in chat.requests)
    assert all(request.method == "GET" and request.url.startswith(url) for request in chat.requests)
    assert not chat.page.evaluate("crossOriginIsolated")
    chat.requests.clear()
    chat.ask("Hello")
    assert chat.requests == []


def test_markup_stays_text(chat):
    chat.ask(MARKUP)
    assert chat.turns()[0] == MARKUP
    expect(chat.page.get_by_role("banner")).to_contain_text(MARKUP)
    assert chat.page.locator("img").count() == 0


def test_python_in_the_page_loads_a_pack_by_its_name(chat):
    code = f"""
import pyweb
async with await pyweb.load({MARKUP!r}, context=64) as model:
    info = model.info
f"{{info.family}} {{info.context}} {{info.device}}"
"""
    assert chat.in_worker(f"pyodide.runPythonAsync({json.dumps(code)})") == "llama 64 gpu"


def test_enter_sends_but_not_with_shift_or_an_empty_box(chat):
    chat.box.press("Enter")
    chat.box.press_sequentially("one")
    chat.box.press("Shift+Enter")
    chat.box.press_sequentially("two")
    assert chat.turns() == []
    chat.box.press("Enter")
    chat.wait_until_ready()
    assert chat.turns()[0] == "one\ntwo"
    expect(chat.box).to_have_value("")


def test_an_over_long_message_is_an_error_and_returns_to_the_box(chat):
    chat.ask("Hello")
    before, long = chat.turns(), "雨" * CONTEXT
    chat.submit(long)
    assert str(CONTEXT) in chat.wait_for_error()
    expect(chat.box).to_have_value(long)
    assert chat.turns() == before
    assert chat.ask("Hello again")["token_ids"]


def test_a_lost_device_is_an_error_and_the_conversation_goes_on(chat):
    questions = ["Why is the sky blue?", "And the sea?"]
    expected = native_replies(TINY / "llama", "f16", questions, temperature=0, max_tokens=8)
    chat.ask(questions[0])
    chat.in_worker(LOSE_DEVICE)
    chat.submit(questions[1])
    assert "lost" in chat.wait_for_error()

    chat.send.click(timeout=PATIENCE_MS)
    chat.wait_until_ready()
    assert chat.turns() == [questions[0], expected[0].text, questions[1], expected[1].text]


def test_send_waits_for_the_model_and_stop_ends_an_answer(page, url):
    chat = ChatPage(page, url + "?temperature=0")
    expect(chat.send).to_be_disabled()
    expect(chat.stop).to_be_hidden()
    chat.wait_until_ready()

    # Clicked from inside the page, since a tiny model might finish before Playwright could.
    page.evaluate("""() => new MutationObserver((_, observer) => {
        if (!workerEvents.some((event) => event.type === "piece")) return;
        observer.disconnect();
        [...document.querySelectorAll("button")].find((button) => button.textContent === "Stop").click();
    }).observe(document.querySelector("[role=log]"), { childList: true, subtree: true })""")
    reply = chat.ask("Why is the sky blue?")
    assert reply["finish_reason"] == "cancelled"
    assert chat.turns()[1] == reply["text"] != ""
    expect(chat.status).to_contain_text("Stopped")


def test_another_family_and_weight_format_equal_the_native_answer(page):
    (expected,) = native_replies(TINY / "qwen3", "q4tp", ["Why is the sky blue?"], temperature=0, max_tokens=8)
    with serving("--model", str(TINY / "qwen3"), "--quant", "q4tp") as url:
        reply = ChatPage(page, url + GREEDY).wait_until_ready().ask("Why is the sky blue?")
    assert reply["token_ids"] == expected.token_ids != []


def test_a_web_page_in_place_of_a_shard_is_shown_and_can_be_tried_again(page, url):
    page.context.route("**/*.safetensors", lambda route: route.fulfill(content_type="text/html", body="<html>"))
    chat = ChatPage(page, url + GREEDY)
    assert f"{url}packs/" in chat.wait_for_error()
    expect(chat.send).to_be_disabled()

    page.context.unroute_all()
    page.get_by_role("button", name="Try again").click()
    assert chat.wait_until_ready().ask("Hello")["token_ids"]


def test_a_missing_runtime_file_is_shown(page, url):
    page.context.route("**/numpy-*.whl", lambda route: route.fulfill(status=404))
    assert "numpy-" in ChatPage(page, url).wait_for_error()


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
