"""Images in a tab: the chat page's attachments, the browser's decoder, and the towers under its compiler."""

import base64
import json

import numpy as np
import pytest
from playwright.sync_api import expect

import pyweb.sync
from pyweb.loader import open_pack
from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from tests.browser.harness import ChatPage, finish
from tests.vision.pictures import UPRIGHT, files, png, turned, untidy_files
from tests.vision.support import FAMILIES, OBSERVE, TOWERS, VISION, asking, chat_of, check_observed
from tools.common.pictures import encoded, texture

GIVE_IMAGE = """([kind, name, data]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([new Uint8Array(data)], name, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer };
  box.dispatchEvent(kind === "drop" ? new DragEvent(kind, options) : new ClipboardEvent(kind, options));
}"""
STORED_FILES = """async () => {
  const keys = await Promise.all((await caches.keys()).map(async (name) => (await caches.open(name)).keys()));
  return keys.flat().map(({ url }) => url);
}"""


@pytest.fixture(scope="module")
def packs():
    return [finish(open_pack(VISION / family, "f16")) for family in FAMILIES]


@pytest.fixture(scope="module")
def chat(browser, packs):
    with hosted(create_app(packs)) as url, browser.new_context() as context:
        chat = ChatPage(context.new_page(), url).wait_until_ready()
        chat.button("Settings").click()
        chat.page.get_by_label("Temperature").fill("0")
        chat.page.get_by_label("Max tokens").fill("4")
        chat.page.keyboard.press("Escape")
        yield chat


def data_url(data):
    return f"data:;base64,{base64.b64encode(data).decode()}"


def in_python(chat, code, **values):
    program = f"import json, pyweb\nglobals().update(json.loads({json.dumps(values)!r}))\n{code}\njson.dumps(result)"
    return json.loads(chat.in_worker(f"pyodide.runPythonAsync({json.dumps(program)})"))


def test_the_browsers_decoder_shows_files_as_a_viewer_does(chat):
    code = """
from pyweb.vision.images import read_image
result = []
for url in urls:
    try:
        image = read_image(url, "'it'")
        result.append((image.size, list((await image.pixels()).read())))
    except pyweb.Error as error:
        result.append(str(error))
"""
    cases, unusable = (
        [*files(), *untidy_files()],
        [encoded(UPRIGHT, "JPEG")[:-40], encoded(UPRIGHT, "TIFF"), png(4, 4, 7, 2, [])],
    )
    *found, cut, tiff, damaged = in_python(chat, code, urls=[*map(data_url, [*(case[1] for case in cases), *unusable])])
    for (name, _, expected, tolerance), ((width, height), pixels) in zip(cases, found, strict=True):
        assert np.abs(np.reshape(pixels, (height, width, 4))[..., :3] - expected).max() <= tolerance, name
    assert "damaged" in cut
    assert "its format is TIFF" in tiff and "cannot decode it" in damaged


@pytest.mark.parametrize("family", TOWERS)
def test_logits_at_default_limits(chat, family):
    code = """
from pyweb.loader import load_pack, open_pack
async with await load_pack(await open_pack(family), await pyweb.host.open_device("gpu", features=False)) as model:
    result = await observe(model, messages)
"""
    messages = chat_of(family, "turns", lambda pixels: data_url(encoded(pixels)))
    check_observed(family, "turns", *in_python(chat, OBSERVE + code, family=family, messages=messages))


def test_images_are_attached_pasted_and_dropped_and_saved_with_the_conversation(chat, packs):
    """It comes last, since it reloads the page and does not wait for Python."""
    (shard,) = (each.file for each in packs[0].manifest.shards if packs[0].manifest.is_on_demand(each))

    def tower_downloads():
        return sum(shard in request.url for request in chat.requests)

    images, page = [turned(UPRIGHT, 6, "PNG"), encoded(texture(9, 30, 1)), encoded(texture(20, 20, 2))], chat.page
    assert tower_downloads() == 0
    with page.expect_file_chooser() as chooser:
        chat.button("Attach images").click()
    chooser.value.set_files({"name": "picked.png", "mimeType": "image/png", "buffer": images[0]})
    page.evaluate(GIVE_IMAGE, ["paste", "pasted.png", list(images[1])])
    page.evaluate(GIVE_IMAGE, ["drop", "dropped.png", list(images[2])])
    expect(page.locator("#tray canvas")).to_have_count(3)
    first, second = chat.ask("Why?"), chat.ask("And then?")
    with pyweb.sync.load(VISION / FAMILIES[0], quant="f16", device="cpu") as model:
        expected = model.generate(asking(*images, "Why?"), temperature=0, max_tokens=4)
    assert (first["token_ids"], first["usage"]["prompt_tokens"]) == (expected.token_ids, expected.usage.prompt_tokens)
    assert second["usage"]["cached_tokens"] >= expected.usage.prompt_tokens

    page.locator("#attach-files").set_input_files({"name": "a.pdf", "mimeType": "application/pdf", "buffer": b"%PDF"})
    expect(chat.alert).to_contain_text("a.pdf is not an image")
    page.evaluate(GIVE_IMAGE, ["drop", "vast.png", list(png(9000, 9000, 8, 2, []))])
    chat.submit("And this?")
    expect(chat.alert).to_contain_text("'vast.png': it has 9,000 × 9,000 pixels")
    expect(chat.button("Remove vast.png")).to_be_visible()

    assert [each["name"] for each in chat.saved()[0]["attachments"]] == ["picked.png", "pasted.png", "dropped.png"]
    page.reload()
    expect(chat.log.locator("canvas")).to_have_count(3)
    assert tower_downloads() == 1 and any(shard in key for key in page.evaluate(STORED_FILES))
