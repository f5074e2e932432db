"""What the page does with its worker's messages, which are scripted here."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser.scripted import ScriptedPage

HOSTILE = [
    "<img src=x onerror='window.ran=1'>",
    "<script>window.ran=1</script>",
    "a <code><img src=x onerror='window.ran=1'> b",
    "<style>@import 'x.css';</style>",
    "<svg onload='window.ran=1'><image href='x.png'/></svg>",
    "[click](javascript:window.ran=1)",
    "[click](JaVa&#83;cript:window.ran=1)",
    "<javascript:window.ran=1>",
    "[click](data:text/html,hello)",
    "[click](site.json)",
    "![a cat](ORIGINcat.png)",
]


@pytest.fixture(scope="module")
def loaded(browser, url):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        yield ScriptedPage(context.new_page(), url).ready()


@pytest.fixture
def chat(loaded):
    loaded.new_chat()
    return loaded


def test_markdown_is_rendered_as_it_streams_and_code_is_copied(chat):
    chat.submit("Show me")
    chat.write("# Title\n\n3. **bold** & [a link](https://example.org/)\n\n|a|\n|-:|\n|1|\n\n```python\nif a < b:")
    expect(chat.log.locator("pre")).to_have_text("if a < b:")
    expect(chat.log).to_have_attribute("aria-busy", "true")
    heading = chat.log.get_by_role("heading", name="Title").element_handle()
    chat.write("\n    pass\n```\n")
    chat.end()

    assert heading.evaluate("element => element.isConnected")
    expect(chat.log.locator("ol[start='3'] > li")).to_have_text("bold & a link")
    expect(chat.log.locator("td[align=right]")).to_have_text("1")
    expect(chat.log.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
    expect(chat.log.locator("figcaption")).to_have_text("python")
    chat.button("Copy code").click()
    expect(chat.button("Copied")).to_be_visible()
    assert chat.page.evaluate("navigator.clipboard.readText()") == "if a < b:\n    pass"


def test_markup_links_and_images_stay_text_and_fetch_nothing(browser, url):
    # Without the server's policy, as on a static host.
    with browser.new_context(bypass_csp=True) as context:
        chat = ScriptedPage(context.new_page(), url).ready(name=HOSTILE[0], adapter=HOSTILE[0])
        chat.requests.clear()
        text = "\n\n".join(HOSTILE).replace("ORIGIN", url)
        chat.submit(text)
        chat.write(text, kind="reasoning")
        chat.write(text)
        chat.end()

        assert chat.log.locator(".assistant .content p").all_text_contents() == text.split("\n\n")
        assert chat.turns()[0] == chat.log.locator("details p").text_content() == text
        expect(chat.page.get_by_role("contentinfo")).to_contain_text(HOSTILE[0])
        assert chat.page.locator("body :is(img:not(#brand img), image, script, style), main a").count() == 0
        assert chat.page.evaluate("window.ran") is None
        assert [request.url for request in chat.requests if "/packs/llama/" not in request.url] == []


def test_a_reply_too_deep_to_render_is_shown_as_it_is(chat):
    chat.exchange("Quote", ">" * 20_000)
    assert chat.turns()[1] == ">" * 20_000


def test_an_answer_leaves_the_earlier_turns_alone_and_a_long_chat_opens_at_its_end(chat):
    messages = [{"role": ("user", "assistant")[index % 2], "content": f"Number {index}."} for index in range(60)]
    conversation = {"id": "long", "title": "Long", "updated": "2026-12-01", "system": "", "messages": messages}
    stored = json.dumps({"format": "pyweb-conversations", "version": 1, "conversations": [conversation]})
    chat.import_file(stored)
    chat.link("Long").click()
    expect(chat.log.get_by_text("Number 59.")).to_be_in_viewport()
    chat.submit("More")
    chat.log.locator(".assistant").first.evaluate("""(first) => {
        window.changes = 0;
        new MutationObserver(() => changes++).observe(first, { attributes: true, childList: true, subtree: true });
    }""")
    chat.write("The latest.")
    expect(chat.log.get_by_text("The latest.")).to_be_in_viewport()
    assert chat.page.evaluate("changes") == 0
    chat.end()
    chat.log.get_by_text("Number 1.").scroll_into_view_if_needed()
    expect(chat.log.get_by_text("Number 1.")).to_be_in_viewport()


def test_too_long_a_paste_is_refused_and_nothing_is_cut(chat):
    chat.box.fill("Read ")
    for text in ["x" * 1_000_001, "this"]:
        chat.page.evaluate("text => navigator.clipboard.writeText(text)", text)
        chat.box.press("Control+V")
    expect(chat.box).to_have_value("Read this")
    expect(chat.alert).to_contain_text("1,000,001 characters")
    chat.box.clear()
    chat.button("Dismiss").click()


def test_a_device_that_fails_mid_answer_or_mid_load_loses_no_turn(chat):
    chat.exchange("one", "1")
    chat.submit("two")
    chat.write("half")
    chat.emit("error", name="DeviceError", text="the GPU is out of memory")
    chat.loading().emit("error", name="DeviceError", text="the GPU was lost")
    expect(chat.alert).to_have_text("The GPU was lost")
    chat.button("Try again").click()
    assert chat.ready().turns() == [message["content"] for message in chat.saved()] == ["one", "1"]
    expect(chat.box).to_have_value("two")
    chat.box.clear()


def test_reasoning_is_folded_and_goes_back_to_the_model(chat):
    chat.submit("Why?")
    chat.write("Let me see.", kind="reasoning")
    expect(chat.log.locator("summary")).to_have_text("Thinking…")
    chat.write("Because.")
    chat.end()
    expect(chat.log.get_by_text("Let me see.")).to_be_hidden()
    chat.log.get_by_text("Reasoning").click()
    expect(chat.log.get_by_text("Let me see.")).to_be_visible()
    chat.exchange("Sure?", "Yes.")
    expected = {"role": "assistant", "content": "Because.", "reasoning_content": "Let me see."}
    assert chat.commands("answer")[-1]["messages"][1] == expected


def test_regenerate_keeps_the_earlier_answers_whether_it_ends_fails_or_is_stopped(chat):
    chat.exchange("one", "1")
    chat.button("Regenerate").click()
    assert chat.prompt() == ["one"]
    chat.write("uno")
    chat.end()
    chat.button("Regenerate").click()
    chat.write("ein")
    chat.emit("error", name="BadArgument", text="no good")
    assert chat.turns() == [message["content"] for message in chat.saved()] == ["one", "uno"]
    chat.button("Regenerate").click()
    chat.end("cancelled")
    assert chat.turns() == ["one", "uno"]
    chat.button("Regenerate").click()
    chat.write("yk")
    chat.end("cancelled")
    chat.button("Edit").click()
    chat.page.get_by_label("Your question").fill("one!")
    chat.button("Ask again").click()
    chat.end("cancelled")

    assert len(chat.saved()[1]["alternatives"]) == 3
    expect(chat.reload().log).to_contain_text("4 / 4")
    for turns in [["one", "yk"], ["one", "uno"], ["one", "1"]]:
        chat.button("Previous answer").press("Enter")
        assert chat.turns() == turns
    expect(chat.button("Next answer")).to_be_focused()
    chat.button("Next answer").click()
    chat.exchange("two", "2")
    assert chat.prompt() == ["one", "uno", "two"]


def test_editing_an_earlier_question_goes_on_in_a_copy_that_says_so(chat):
    for question in ["Fruit", "apples?", "ripe?"]:
        chat.exchange(question, "Yes.")
    chat.button("Edit").nth(1).click()
    chat.page.get_by_label("Your question").fill("pears?")
    chat.page.keyboard.press("Enter")
    assert chat.prompt() == ["Fruit", "Yes.", "pears?"]
    chat.write("No.")
    chat.end()
    expect(chat.link("(2) Fruit")).to_have_attribute("aria-current", "page")
    chat.log.get_by_role("link", name="Open the original").click()
    chat.expect_turns("Fruit", "Yes.", "apples?", "Yes.", "ripe?", "Yes.")
    expect(chat.link("Fruit")).to_have_attribute("aria-current", "page")


def test_each_chat_keeps_its_own_draft_and_error_and_back_returns_to_the_one_before(chat):
    chat.exchange("Alpha", "a")
    chat.submit("too long")
    chat.emit("error", name="BadArgument", text="No good")
    chat.new_chat()
    expect(chat.box).to_have_value("")
    expect(chat.alert).to_be_hidden()
    chat.exchange("Beta", "b")
    chat.box.fill("for beta")
    chat.page.go_back()
    chat.expect_turns("Alpha", "a")
    expect(chat.box).to_have_value("too long")
    expect(chat.alert).to_have_text("No good")
    chat.page.go_forward()
    expect(chat.box).to_have_value("for beta")
    expect(chat.alert).to_be_hidden()


def test_a_double_click_on_send_or_stop_is_one_action(chat):
    chat.page.evaluate("commands.length = 0")
    chat.box.fill("one")
    chat.send.dblclick()
    assert (len(chat.commands("answer")), chat.commands("stop")) == (1, [])
    chat.box.fill("a draft")
    chat.stop.hover()
    for count in (1, 2):
        chat.page.mouse.down(click_count=count)
        chat.page.mouse.up(click_count=count)
        if count == 1:
            chat.end("cancelled")
    assert (len(chat.commands("answer")), len(chat.commands("stop"))) == (1, 1)
    expect(chat.box).to_have_value("a draft")


def test_an_invalid_setting_is_reverted_if_the_dialog_is_forced_shut(chat):
    chat.button("Settings").click()
    chat.page.get_by_label("Top-p").press_sequentially("15")
    for _ in range(2):
        chat.page.keyboard.press("Escape")
    expect(chat.page.get_by_text("Top-p was not changed; make it a number from 0 to 1")).to_be_visible()
    for _ in range(2):
        chat.exchange("one", "1")
        assert chat.commands("answer")[-1]["settings"] == {}
        chat.reload()


def test_the_focus_never_falls_to_the_body(page, url):
    chat = ScriptedPage(page, url).ready()
    chat.exchange("First", "1")
    chat.new_chat()
    chat.submit("Second")
    chat.link("First").focus()
    chat.end()
    expect(chat.link("First")).to_be_focused()
    chat.submit("More")
    chat.stop.focus()
    chat.end()
    expect(chat.box).to_be_focused()
    chat.submit("Code")
    chat.write("```\na")
    chat.button("Copy code").focus()
    chat.write("b")
    chat.end()
    expect(chat.box).to_be_focused()

    chat.delete("Second")
    expect(chat.link("First")).to_be_focused()
    chat.delete("First")
    expect(chat.box).to_be_focused()
    page.reload()
    chat.loading().emit("error", name="LoadError", text="No shard")
    chat.button("Try again").press("Enter")
    expect(chat.box).to_be_focused()


def test_the_enter_that_confirms_japanese_input_sends_nothing_and_the_box_grows(chat):
    chat.box.fill("雨")
    one_line = chat.box.bounding_box()["height"]
    # Safari has already ended the composition when it sends this key.
    chat.box.dispatch_event("keydown", {"key": "Enter", "keyCode": 229, "isComposing": False})
    assert chat.turns() == []
    chat.box.evaluate("box => box.style.fieldSizing = 'fixed'")
    chat.box.fill("1\n2\n3\n4")
    assert chat.box.bounding_box()["height"] > 2 * one_line
    chat.box.press("Enter")
    chat.end()
    assert chat.box.bounding_box()["height"] == one_line


def test_the_keyboard_sends_stops_and_moves_between_tabs(chat):
    keys = chat.page.keyboard
    for key in ["Enter", "a", "Shift+Enter", "b"]:
        keys.press(key)
    assert chat.turns() == []
    keys.press("Enter")
    assert chat.prompt() == ["a\nb"]
    keys.press("Escape")
    assert chat.commands("stop")
    chat.end("cancelled")
    expect(chat.box).to_be_focused()

    chat.page.get_by_role("tab", name="Chat").press("ArrowRight")
    script = chat.page.get_by_label("Script")
    expect(script).to_have_value(re.compile(r"async def main\(\)"))
    script.fill("if a:")
    for key in ["Enter", "Tab", "b", "Control+Enter"]:
        keys.press(key)
    assert chat.commands("run")[-1]["source"] == "if a:\n        b"
    chat.emit("ran", outcome="finished")
    keys.press("Escape")
    keys.press("Tab")
    expect(chat.page.get_by_label("Output")).to_be_focused()


def test_the_address_presets_the_settings_and_the_dialog_changes_them(page, url):
    chat = ScriptedPage(page, url + "?temperature=0&max_tokens=1.5&top_p=.5&seed=warm&top_k=&utm_source=x").ready()
    expect(page.get_by_text("The address sets")).to_contain_text(["max_tokens to “1.5”", "seed to “warm”"])
    chat.exchange("one", "1")
    assert chat.commands("answer")[-1]["settings"] == {"temperature": 0, "top_p": 0.5}

    chat.button("Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Thinking").select_option("Off")
    page.get_by_label("Min-p").fill("2")
    chat.button("Done").click()
    expect(page.get_by_role("dialog")).to_be_visible()
    page.get_by_label("Min-p").fill("0.1")
    chat.button("Done").click()
    page.goto(url)
    chat.ready().exchange("two", "2")
    command = chat.commands("answer")[-1]
    assert (command["system"], command["settings"]) == ("Be brief.", {"min_p": 0.1, "thinking": False})


def test_speed_is_live_and_a_script_that_never_yields_is_ended(page, url):
    page.clock.install(time=0)
    page.clock.pause_at(1)
    chat = ScriptedPage(page, url).ready()
    chat.submit("Hello")
    page.clock.run_for(300)
    chat.write("a", tokens=1)
    page.clock.run_for(500)
    chat.write("b", tokens=11)
    expect(page.get_by_role("contentinfo")).to_contain_text("20.0 tokens/s · first token in 0.30 s")
    chat.end()
    expect(chat.log).to_contain_text("21 tokens · 42.0 tokens/s · first token in 0.25 s")

    page.get_by_role("tab", name="Python").click()
    chat.button("Run").click()
    chat.stop.click()
    assert not chat.commands("terminate")
    page.clock.run_for(3000)
    chat.loading()
    assert chat.commands("terminate")
    assert len(chat.commands("start")) == 2


def test_a_phone_needs_no_sideways_scrolling_and_has_a_drawer(browser, url):
    with browser.new_context(viewport={"width": 320, "height": 600}) as context:
        chat = ScriptedPage(context.new_page(), url).ready(adapter="long " * 40)
        chat.exchange("w" * 200, f"{'x' * 200}\n\n```\n{'y' * 200}\n```\n\n|{'z' * 200}|\n|-|\n")
        for view in ["Python", "Benchmark", "Chat"]:
            chat.page.get_by_role("tab", name=view).click()
            wide = "all => all.filter((each) => each.scrollWidth > 320).map((each) => each.id || each.tagName)"
            assert chat.page.locator("html, main, [role=tabpanel], #scroller").evaluate_all(wide) == []
        expect(chat.send).to_be_in_viewport(ratio=1)
        chat.new_chat()
        chat.button("Menu").click()
        chat.page.get_by_role("link", name="www").click()
        expect(chat.page.get_by_role("navigation")).to_be_hidden()
        assert chat.turns()[0] == "w" * 200


def test_on_a_phone_enter_starts_a_line_and_a_tap_beside_the_drawer_only_closes_it(browser, url):
    with browser.new_context(viewport={"width": 390, "height": 700}, is_mobile=True, has_touch=True) as context:
        chat = ScriptedPage(context.new_page(), url).ready()
        for key in ["a", "Enter", "b"]:
            chat.box.press(key)
        expect(chat.box).to_have_value("a\nb")
        place = chat.button("Settings").bounding_box()
        chat.button("Menu").tap()
        expect(chat.page.get_by_role("navigation")).to_be_visible()
        chat.page.touchscreen.tap(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)
        expect(chat.page.get_by_role("navigation")).to_be_hidden()
        expect(chat.page.get_by_role("dialog")).to_be_hidden()
        chat.send.tap()
        expect(chat.stop).to_be_visible()
        chat.end()
        expect(chat.send).to_be_focused()
