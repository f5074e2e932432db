"""The page and its Python, in Chromium, against `pyweb serve` with tiny models. Other test_page_*.py have the rest."""

import json
import re
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect

import pyweb
from pyweb.benchmark import Trial
from pyweb.cli.bench import measure_in_page
from pyweb.host.resources import STATIC
from pyweb.loader import open_pack
from pyweb.results import no_progress
from tests.browser.harness import PATIENCE_MS, ChatPage, finish, serving
from tests.browser.scripted import pretend_packs_are_large
from tests.support import TINY
from tests.text.overstepping import OVERSTEPPING

GREEDY = "?temperature=0&max_tokens=8&utm_source=ignored"
CONTEXT = 512
QUESTIONS = ["Why is the sky blue?", "And the sea?"]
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


def pack_folder(family, quant):
    return finish(open_pack(str(TINY / family), quant, no_progress)).folder.location


def contents(chat):
    return [message["content"] for message in chat.saved()]


def start_script(chat, source):
    chat.page.get_by_role("tab", name="Python").click()
    chat.page.get_by_label("Script").fill(source)
    chat.button("Run").click()
    return chat.page.get_by_label("Output")


def output_of(chat, source):
    output = start_script(chat, source)
    expect(output).to_have_attribute("aria-busy", "false", timeout=PATIENCE_MS)
    return output.inner_text()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Serves the tiny Llama under a name that is markup, then an embedding model and a Qwen."""
    folder = tmp_path_factory.mktemp("page") / "pack"
    shutil.copytree(pack_folder("llama", "f16"), folder)
    manifest = Path(folder, "manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text("utf-8")) | {"name": MARKUP}))
    packs = [folder, pack_folder("qwen3_embedding", "f16"), pack_folder("qwen3", "q4tp")]
    with serving(*(f"--model={pack}" for pack in packs), "--context", str(CONTEXT)) as url:
        yield url


@pytest.fixture(scope="module")
def loaded(browser, url):
    with browser.new_context() as context:
        page = context.new_page()
        pretend_packs_are_large(page, 600e6, times=1)
        chat = ChatPage(page, url + GREEDY)
        agree = page.get_by_role("button", name="Download 600 MB")
        expect(agree).to_be_visible(timeout=PATIENCE_MS)
        expect(chat.send).to_be_disabled()
        assert not page.workers
        agree.click()
        yield chat.wait_until_ready()


@pytest.fixture
def chat(loaded):
    loaded.new_chat()
    return loaded


def test_a_conversation_equals_the_native_one(chat):
    expected = native_replies(TINY / "llama", "f16", QUESTIONS, temperature=0, max_tokens=8)
    replies = [chat.ask(question) for question in QUESTIONS]

    assert [reply["token_ids"] for reply in replies] == [reply.token_ids for reply in expected]
    assert len(replies[0]["token_ids"]) == 8
    assert contents(chat) == [QUESTIONS[0], expected[0].text, QUESTIONS[1], expected[1].text]
    assert replies[1]["usage"]["prompt_tokens"] == expected[1].usage.prompt_tokens
    assert replies[1]["usage"]["cached_tokens"] >= replies[0]["usage"]["prompt_tokens"]
    expect(chat.page.get_by_role("contentinfo")).to_contain_text(chat.events("ready")[0]["info"]["adapter"])


def test_loading_went_through_every_stage(chat):
    finished = {event["stage"] for event in chat.events("progress") if event["done"] == event["total"] > 0}
    assert finished == {"runtime", "python", "weights", "compile"}  # The page itself downloads the model.


def test_pythons_files_are_counted_as_they_come_and_fetched_once(chat):
    reports = [event for event in chat.events("progress") if event["stage"] == "runtime"]
    assert any(0 < event["done"] < event["total"] for event in reports)
    own = [request.url for request in chat.requests if not request.service_worker]
    assert [sum(url.endswith(name) for url in own) for name in (".wasm", "python_stdlib.zip")] == [1, 1]


def test_the_server_only_sends_files_and_nothing_comes_from_elsewhere(chat, url):
    assert any(request.url.endswith(".safetensors") for request in chat.requests)
    assert all(request.method == "GET" and request.url.startswith(url) for request in chat.requests)
    assert not chat.page.evaluate("crossOriginIsolated")
    assert chat.page.evaluate("import('./storage.js').then((storage) => storage.workOffline())")
    chat.requests.clear()
    chat.ask("Hello")
    assert chat.requests == []


def test_an_over_long_message_is_an_error_and_returns_to_the_box(chat):
    chat.ask("Hello")
    before, long = contents(chat), "雨" * CONTEXT
    chat.submit(long)
    assert str(CONTEXT) in chat.wait_for_error()
    expect(chat.box).to_have_value(long)
    assert contents(chat) == before
    assert chat.ask("Hello again")["token_ids"]


def test_a_full_context_drops_the_oldest_turn_and_says_so(chat):
    half = "雨" * (CONTEXT // 6)
    first = chat.ask(half)
    assert first["usage"]["prompt_tokens"] > CONTEXT / 2
    assert chat.ask(half)["token_ids"] == first["token_ids"]
    expect(chat.log.get_by_text("the oldest turn was dropped")).to_have_count(1)
    assert len(chat.turns()) == 4


def test_stop_ends_an_answer(chat):
    def set_max_tokens(text):
        chat.button("Settings").click()
        chat.page.get_by_label("Max tokens").fill(text)
        chat.button("Done").click()

    set_max_tokens("")
    # Clicked from inside the page, since a tiny model might finish before Playwright could.
    chat.page.evaluate("""() => new MutationObserver((_, observer) => {
        observer.disconnect();
        [...document.querySelectorAll("button")].find((button) => button.textContent === "Stop").click();
    }).observe(document.querySelector("#speed"), { childList: true })""")
    reply = chat.ask(QUESTIONS[0])
    assert reply["finish_reason"] == "cancelled"
    assert contents(chat)[1] == reply["text"] != ""
    expect(chat.status).to_contain_text("Stopped")
    set_max_tokens("8")
    chat.new_chat()
    (fresh,) = native_replies(TINY / "llama", "f16", QUESTIONS[:1], temperature=0, max_tokens=8)
    assert chat.ask(QUESTIONS[0])["token_ids"] == fresh.token_ids


def test_a_template_that_oversteps_is_stopped_in_the_browser_too(chat):
    source = f"""from pyweb.text.chat import ChatTemplate
import pyweb
for template, cause in {OVERSTEPPING!r}:
    try:
        ChatTemplate(template, {{}}).render([])
    except pyweb.Unsupported as error:
        print(cause in str(error))
"""
    assert output_of(chat, source).split() == ["True", "True"]


def test_a_script_awaits_the_loaded_model_and_loads_a_pack_by_its_name(chat):
    (expected,) = native_replies(TINY / "llama", "f16", ["Hello"], temperature=0, max_tokens=4)
    source = f"""import pyweb
print((await model.generate("Hello", temperature=0, max_tokens=4)).token_ids)
async with await pyweb.load({MARKUP!r}, context=64) as other:
    print(other.info.name, other.info.context, other.info.device)
1 / 0"""
    lines = [line for line in output_of(chat, source).splitlines() if line]
    assert lines[:2] == [str(expected.token_ids), f"{MARKUP} 64 gpu"]
    assert lines[3:5] == ['  File "<script>", line 5, in <module>', "    1 / 0"]
    assert lines[-1] == "ZeroDivisionError: division by zero"
    assert chat.page.locator("main img").count() == 0


def test_every_example_runs(chat):
    chat.page.get_by_role("tab", name="Python").click()
    files = chat.page.get_by_label("Example").locator("option").evaluate_all("all => all.map((each) => each.value)")
    assert sorted(files) == sorted(path.name for path in (STATIC / "chat" / "examples").glob("*.py"))
    for file in files:
        # Fewer tokens, since a software adapter is slow.
        source = re.sub(r"max_tokens=\d+", "max_tokens=3", (STATIC / "chat" / "examples" / file).read_text("utf-8"))
        source = re.sub(r"EMBEDDER = .*", 'EMBEDDER = "qwen3_embedding"', source)  # the one that this site has
        output = output_of(chat, source)
        assert output and "--model" not in output
        expect(chat.status).to_have_text("The script finished")


def test_stop_ends_a_script(chat):
    output = start_script(chat, "import asyncio\nprint('waiting')\nawait asyncio.Event().wait()")
    expect(output).to_have_text("waiting", timeout=PATIENCE_MS)
    chat.stop.click()
    expect(chat.status).to_have_text("The script was stopped", timeout=PATIENCE_MS)


def test_the_benchmark_charts_every_kernel(chat):
    with pytest.raises(pyweb.Error, match=f"needs {CONTEXT + 1} tokens"):
        measure_in_page(chat.page, Trial(CONTEXT, 4, 0, 1, by_kernel=False))
    chat.button("Dismiss").click()
    result = measure_in_page(chat.page, Trial(8, 4, 0, 1, by_kernel=True))
    chart = chat.page.get_by_role("table", name="Where a decoded token's time goes")
    assert chart.get_by_role("rowheader").all_text_contents() == [row["kernel"] for row in result["profile"]]
    assert sum(row["dispatches"] for row in result["profile"]) == result["dispatches_per_token"]
    widths = chart.locator(".bar").evaluate_all("bars => bars.map((bar) => parseFloat(bar.style.width) / 100)")
    assert widths == pytest.approx(
        [row["share"] / result["profile"][0]["share"] for row in result["profile"]], abs=1e-4
    )


def test_a_lost_device_is_an_error_and_the_conversation_goes_on_from_the_cache(chat):
    expected = native_replies(TINY / "llama", "f16", QUESTIONS, temperature=0, max_tokens=8)
    chat.ask(QUESTIONS[0])
    chat.in_worker(LOSE_DEVICE)
    chat.requests.clear()
    chat.submit(QUESTIONS[1])
    assert "lost" in chat.wait_for_error()

    chat.send.click(timeout=PATIENCE_MS)
    chat.wait_until_ready()
    assert contents(chat) == [QUESTIONS[0], expected[0].text, QUESTIONS[1], expected[1].text]
    assert not [request for request in chat.requests if request.url.endswith(".safetensors")]


def test_choosing_another_model_and_deleting_what_is_stored(chat):
    (expected,) = native_replies(TINY / "qwen3", "q4tp", QUESTIONS[:1], temperature=0, max_tokens=8)
    picker = chat.page.get_by_label("Model", exact=True)
    assert [text.split(" (")[0] for text in picker.locator("option").all_text_contents()] == [MARKUP, "qwen3"]
    picker.select_option(index=1)
    assert chat.wait_until_ready().ask(QUESTIONS[0])["token_ids"] == expected.token_ids != []

    chat.button("Storage").click()
    dialog = chat.page.get_by_role("dialog")
    rows = dialog.get_by_role("listitem").filter(has_not_text="qwen3_embedding")  # which an example may have stored
    expect(rows).to_have_count(2)
    rows.filter(has_text=MARKUP).get_by_role("button").click()
    expect(rows).to_have_text([re.compile(r"qwen3[\d.]+ [kM]B")])
    chat.button("Delete all models").click()
    expect(dialog).to_contain_text("No model is stored")
    chat.button("Done").click()
    assert len(contents(chat)) == 2


@pytest.mark.parametrize("name", ["numpy-", "pyodide.asm.wasm"])
def test_a_missing_runtime_file_is_shown(page, url, name):
    page.context.route(f"**/{name}*", lambda route: route.fulfill(status=404))
    assert name in ChatPage(page, url).wait_for_error()
