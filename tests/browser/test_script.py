"""A developer's own script, page, data and wheel, on the real server and so under its content security policy."""

import pytest
from playwright.sync_api import expect

from pyweb.server.wheels import build_wheel
from tests.browser.harness import PATIENCE_MS, serving

SCRIPT = '''
import asyncio
import itertools
from pathlib import Path
from typing import Literal

import greeting
import helper
import pyweb

await asyncio.sleep(0)
closed = asyncio.Queue()

@pyweb.expose
def greet(name: str):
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

    for label, text in {"Count": "0", "Ratio": "0.25", "Limit": "7", "Tags": "a\n\nb", "Extra": '{"k": [1]}'}.items():
        form.get_by_label(label).fill(text)
    form.get_by_label("Loud").uncheck()
    form.get_by_label("Size").select_option(label="s")
    assert run(form) == repr(["<img src=x>", 0, 0.25, False, "s", 7, ["a", "b"], {"k": [1]}])

    form.get_by_label("Extra").fill("{")
    assert run(form) == ""
    expect(form.get_by_role("alert")).to_contain_text("Extra is not JSON")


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
