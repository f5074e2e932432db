"""A developer's own script, page, data and wheel, on the real server and so under its content security policy."""

import io
import math
import wave

import pytest
from playwright.sync_api import expect

from pyweb.server.wheels import build_wheel
from tests.browser.harness import PATIENCE_MS, serving

SCRIPT = '''
import asyncio
import itertools
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import greeting
import helper
import pyweb

if TYPE_CHECKING:
    from nowhere import Name

await asyncio.sleep(0)
closed = asyncio.Queue()

@pyweb.expose
def greet(name: Name):
    return f"{greeting.WORD}{helper.COMMA} {name}{Path('data/end of line.html').read_text()}"

@pyweb.expose
def show(text: str, count: int = 2, ratio: float = 1, loud: bool = True, size: Literal["s", "m"] = "m",
         limit: int | None = None, tags: list[str] = ["x"], extra: dict | None = None):
    """Shows <b>what</b> it was given."""
    return repr([text, count, ratio, loud, size, limit, tags, extra])

@pyweb.expose
async def spell(word: str):
    for letter in word:
        yield letter
    if word == "oops":
        1 / 0

@pyweb.expose
def forever():
    try:
        yield from itertools.count()
    finally:
        closed.put_nowait("closed")

@pyweb.expose
async def next_closing():
    return await closed.get()

@pyweb.expose
def give(source: str, number: int = 3**35, value: object = None):
    return eval(source)

@pyweb.expose
def read(files: list[pyweb.File], data: bytes | None = None):
    return [{"name": file.name, "type": file.type, "text": file.text(), "data": repr(data)} for file in files]

@pyweb.expose
async def report():
    pyweb.progress("<b>Reading</b>", 1, 4)
    yield pyweb.Markdown("Some **bo")
    await closed.get()
    yield pyweb.Markdown("ld** <i>words</i>")

@pyweb.expose
def spin():
    pyweb.progress("Spinning")
    while True:
        pass

if __name__ == "__main__":
    raise SystemExit("only natively")
'''

# This page embeds the generated forms, so that their tests need not start a second Pyodide.
PAGE = """<!doctype html>
<link rel="stylesheet" href="data/look.css">
<style>h1 { color: rgb(1, 2, 3) }</style>
<h1 style="margin: 7px">Café</h1>
<button onclick="this.textContent = 'a &amp; b'">Press</button>
<script type="module">
  import * as pyweb from "./pyweb.js";
  import { functionForm } from "./app/form.js";
  window.pyweb = pyweb;
  const said = await pyweb.call("greet", { name: "雨" }).catch(String);
  document.body.append(Object.assign(document.createElement("output"), { textContent: said }));
  document.body.append(...(await pyweb.start()).functions.map(functionForm));
</script>
"""


@pytest.fixture(scope="module")
def own(browser, tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    (folder / "data").mkdir()
    files = {
        "app.py": SCRIPT,
        "mine.html": PAGE.replace("\n", "\r\n"),
        "helper.py": "COMMA = ','",
        "greeting.py": "WORD = 'Hello'",
        "data/end of line.html": "<html>!",
        "data/look.css": "h1 { padding: 5px }",
    }
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())
    wheel = build_wheel("greeting", "1.0", {"greeting/__init__.py": folder / "greeting.py"})
    (folder / wheel.filename).write_bytes(wheel.content)
    flags = [("script", "app.py"), ("page", "mine.html"), ("package", wheel.filename)]
    flags += [("include", "data"), ("include", "helper.py")]
    with serving(*(f"--{flag}={folder / name}" for flag, name in flags)) as url, browser.new_context() as context:
        page = context.new_page()
        page.goto(url)
        expect(page.locator("output")).to_be_visible(timeout=PATIENCE_MS)
        yield page


def run(form):
    form.get_by_role("button", name="Run").click()
    expect(form.get_by_role("button", name="Run")).to_be_enabled(timeout=PATIENCE_MS)
    return form.get_by_role("log").text_content()


def test_an_inline_module_calls_a_script_that_uses_its_wheel_and_includes(own):
    expect(own.locator("output")).to_have_text("Hello, 雨<html>!")


def test_the_pages_styles_and_handlers_work_but_no_script_that_is_not_in_it(own):
    for name, value in {"color": "rgb(1, 2, 3)", "margin-top": "7px", "padding-top": "5px"}.items():
        expect(own.get_by_role("heading", name="Café")).to_have_css(name, value)
    own.get_by_role("button", name="Press").click()
    expect(own.get_by_role("button", name="a & b")).to_be_visible()
    assert not own.evaluate("""() => {
        document.body.append(Object.assign(document.createElement("script"), { textContent: "window.ran = true" }));
        return window.ran;
    }""")


def test_a_function_that_yields_is_streamed_or_joined(own):
    assert own.evaluate("Array.fromAsync(pyweb.stream('spell', { word: 'a🌍' }))") == ["a", "🌍"]
    assert own.evaluate("pyweb.call('spell', { word: 'a🌍' })") == "a🌍"


def test_leaving_a_stream_early_ends_the_function(own):
    own.evaluate("async () => { for await (const number of pyweb.stream('forever')) if (number === 2) break; }")
    assert own.evaluate("pyweb.call('next_closing')") == "closed"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("'Path'", "BadArgument: app.py exposes no 'Path'; call greet, show"),
        ("'greet', { name: 1 }", "BadArgument: name must be a string, not 1"),
        ("'greet', 'you'", "TypeError: Give a name and an object of arguments"),
        ("'greet', { name: '' }, { signal: AbortSignal.abort() }", "AbortError"),
    ],
)
def test_a_wrong_call_is_rejected_with_its_cause(own, call, message):
    assert own.evaluate(f"pyweb.call({call}).catch(String)").startswith(message)


def test_a_form_gives_each_parameter_its_type_and_shows_text_as_text(own):
    form = own.get_by_role("form", name="Show")
    expect(form).to_contain_text("Shows <b>what</b> it was given.")
    form.get_by_label("Text").fill("<img src=x>")
    assert run(form) == repr(["<img src=x>", 2, 1.0, True, "m", None, ["x"], None])
    assert form.locator("img, b").count() == 0
    expect(form.get_by_label("Tags")).to_have_value("x")

    for label, text in {"Count": "0", "Ratio": "0.25", "Limit": "7", "Tags": "a\n\nb", "Extra": '{"k": [1]}'}.items():
        form.get_by_label(label).fill(text)
    form.get_by_label("Loud").uncheck()
    form.get_by_label("Size").select_option(label="s")
    assert run(form) == repr(["<img src=x>", 0, 0.25, False, "s", 7, ["a", "b"], {"k": [1]}])

    form.get_by_label("Extra").fill("{")
    assert run(form) == ""
    expect(form.get_by_role("alert")).to_contain_text("Extra is not JSON")


def test_in_safari_a_field_grows_and_the_enter_that_confirms_japanese_does_not_send(own):
    found = own.evaluate("""async () => {
      const { field } = await import("./app/fields.js");
      const { supports } = CSS;
      CSS.supports = () => false;
      const form = document.body.appendChild(document.createElement("form"));
      form.append(field({ name: "text", kind: "text" }).row);
      CSS.supports = supports;
      const box = form.querySelector("textarea");
      box.style.fieldSizing = "fixed";
      let sent = 0;
      form.requestSubmit = () => sent++;
      for (const keyCode of [229, 13]) box.dispatchEvent(new KeyboardEvent("keydown", { key: "Enter", keyCode }));
      box.value = "line\\n".repeat(8);
      box.dispatchEvent(new Event("input"));
      const hidden = box.scrollHeight - box.clientHeight;
      form.remove();
      return { sent, hidden };
    }""")
    assert found == {"sent": 1, "hidden": 0}


def test_a_form_keeps_what_came_before_an_error_and_names_its_line(own):
    form = own.get_by_role("form", name="Spell")
    form.get_by_label("Word").fill("oops")
    assert run(form) == "oops"
    line = SCRIPT.splitlines().index("        1 / 0") + 1
    expect(form.get_by_role("alert")).to_have_text(f"ZeroDivisionError: division by zero (app.py, line {line})")

    form.get_by_label("Word").fill("fine")
    assert run(form) == "fine"
    expect(form.get_by_role("alert")).to_be_hidden()


def test_stop_ends_a_function_whose_output_is_on_the_page_already(own):
    form = own.get_by_role("form", name="Forever")
    form.get_by_role("button", name="Run").click()
    expect(form.get_by_role("log")).to_contain_text("0 1 2", timeout=PATIENCE_MS)
    own.keyboard.press("Enter")  # The focus has moved to Stop.
    expect(form.get_by_role("button", name="Run")).to_be_focused(timeout=PATIENCE_MS)
    assert own.evaluate("pyweb.call('next_closing')") == "closed"


def give(own, source, **fields):
    form = own.get_by_role("form", name="Give")
    for label, text in {"Source": source, **fields}.items():
        form.get_by_label(label).fill(text)
    return run(form), form.get_by_role("log")


def test_numbers_keep_their_digits_and_dicts_their_order_both_ways(own):
    assert give(own, "number")[0] == f"{3**35}\n"
    assert give(own, "number", Number="1234567890123456789")[0] == "1234567890123456789\n"
    assert give(own, "__import__('math').factorial(171)")[0] == f"{math.factorial(171)}\n"
    assert give(own, "10**5000")[0] == "1" + "0" * 5000 + "\n"
    assert give(own, "repr(value)", Value='{"9": 9007199254740993, "1": 1}')[0] == "{'9': 9007199254740993, '1': 1}"
    call = "pyweb.call('give', { source: '[number + 1, 2, float(\"nan\"), -1e999]', number: 2n ** 64n })"
    assert own.evaluate(f"{call}.then((all) => all.map((each) => `${{typeof each}} ${{each}}`))") == [
        f"bigint {2**64 + 1}",
        *("number 2", "number NaN", "number -Infinity"),
    ]
    assert own.evaluate("pyweb.call('give', { source: 'repr(value)', value: [NaN, Infinity] })") == "[None, inf]"


def test_files_and_typed_arrays_go_as_bytes_and_come_back(own):
    value = "[new File(['a'], 'a.txt'), new Uint8Array([0, 1, 2]).subarray(1), Uint16Array.of(258).buffer]"
    sent = own.evaluate(f"pyweb.call('give', {{ source: 'repr(value)', value: {value} }})")
    assert sent == repr([b"a", b"\x01\x02", b"\x02\x01"])
    assert own.evaluate("""async () => {
        const [file, data] = await pyweb.call("give", { source: "pyweb.File('a.csv', 'é'), bytes([255])" });
        return [file.name, file.type, await file.text(), data instanceof Uint8Array && data.join()];
    }""") == ["a.csv", "text/csv", "é", "255"]


DROP = """(zone, [name, size]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(size).fill(65)], name));
    zone.dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true, cancelable: true }));
}"""


def test_uploads_are_picked_or_dropped_and_shown_as_text_in_a_table(own):
    form = own.get_by_role("form", name="Read")
    picked = {"name": "<img src=x>.txt", "mimeType": "text/plain", "buffer": "<b>雨</b>".encode("utf-16")}
    form.get_by_label("Files").set_input_files(picked)
    for zone, name in (0, "dropped.md"), (0, "unwanted"), (1, "raw"):
        form.locator(".drop").nth(zone).evaluate(DROP, [name, 2])
    form.get_by_role("button", name="Remove unwanted").click()
    run(form)
    assert form.get_by_role("cell").all_text_contents() == [
        *("<img src=x>.txt", "text/plain", "<b>雨</b>", "b'AA'"),
        *("dropped.md", "text/markdown", "AA", "b'AA'"),
    ]
    assert form.locator("img, b").count() == 0


def test_an_upload_past_the_limit_is_refused_before_it_is_read(own):
    form = own.get_by_role("form", name="Read")
    form.locator(".drop").first.evaluate(DROP, ["large", 250_000_001])
    expect(form.get_by_role("alert")).to_contain_text("the limit is 250 MB")
    expect(form.get_by_text("large", exact=True)).to_have_count(0)
    vast = "Array(251).fill(new Blob([new Uint8Array(1e6)]))"
    assert "have 251 MB in all" in own.evaluate(f"pyweb.call('read', {{ files: {vast} }}).catch(String)")


def test_a_file_is_a_download_and_by_its_type_a_picture_or_a_player(own):
    sound = io.BytesIO()
    with wave.open(sound, "wb") as file:
        file.setparams((1, 1, 8000, 0, "NONE", ""))
        file.writeframes(bytes(2000))
    svg = '<svg xmlns="http://www.w3.org/2000/svg" width="7" height="5"/>'
    files = {"a.svg": svg, "b.wav": sound.getvalue(), "<b>c.html": "<p>é"}
    _, output = give(own, f"[pyweb.File(*each) for each in {list(files.items())}]")
    expect(output.get_by_role("img", name="a.svg")).to_have_js_property("naturalWidth", 7)
    expect(output.locator("audio")).to_have_js_property("duration", 0.25)
    with own.expect_download() as download:
        output.get_by_role("link", name="Download <b>c.html").click()
    assert download.value.path().read_text("utf-8") == "<p>é"


def test_markdown_streams_beside_the_progress_and_a_string_stays_text(own):
    form = own.get_by_role("form", name="Report")
    form.get_by_role("button", name="Run").click()
    expect(form.get_by_role("log")).to_have_text("Some **bo", timeout=PATIENCE_MS)
    expect(form.get_by_text("<b>Reading</b> · 1 of 4")).to_be_visible()
    expect(form.get_by_role("progressbar")).to_have_js_property("position", 0.25)
    assert give(own, "closed.put_nowait(0) or '**plain**'")[0] == "**plain**"
    expect(form.get_by_role("log").locator("strong")).to_have_text("bold")
    expect(form.get_by_role("log")).to_have_text("Some bold <i>words</i>")
    expect(form.get_by_role("progressbar")).to_be_hidden()


def test_stop_ends_a_function_that_never_awaits_and_the_next_call_is_answered(own):
    form = own.get_by_role("form", name="Spin")
    form.get_by_role("button", name="Run").click()
    expect(form.get_by_text("Spinning")).to_be_visible(timeout=PATIENCE_MS)
    form.get_by_role("button", name="Stop").click()
    assert own.evaluate("pyweb.call('spell', { word: 'on' })") == "on"
