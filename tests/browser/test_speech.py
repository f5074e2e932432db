"""Speech in a tab, from static exports, with a file in place of the microphone."""

import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import pyweb.sync
from pyweb.cli.options import DEFAULT_MODEL
from pyweb.model import DEFAULT_SPEECH_MODEL
from tests.audio.support import WHISPER, encoded
from tests.browser.harness import PATIENCE_MS, ChatPage, python
from tests.browser.static_host import static_host
from tests.chromium import CHROMIUM_FLAGS, chromium_path
from tests.support import ROOT, altered
from tools.common.whisper import syllables

WATCH_MICROPHONE = """
const open = MediaDevices.prototype.getUserMedia;
MediaDevices.prototype.getUserMedia = async function (wanted) {
  if (window.blocked) throw new DOMException("Permission denied", "NotAllowedError");
  return (window.microphone = await open.call(this, wanted));
};
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder in which tiny models stand in for the default ones."""
    folder = tmp_path_factory.mktemp("speech")
    altered("llama", folder / DEFAULT_MODEL, "generation_config.json", eos_token_id=[*range(100, 300)])
    shutil.copytree(WHISPER, folder / DEFAULT_SPEECH_MODEL)
    (folder / "microphone.wav").write_bytes(encoded(syllables(5)))
    return folder


@pytest.fixture(scope="module")
def browser(folder):
    fake = ["--use-fake-ui-for-media-stream", "--use-fake-device-for-media-stream"]
    fake.append(f"--use-file-for-fake-audio-capture={folder / 'microphone.wav'}")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=chromium_path(), args=[*CHROMIUM_FLAGS, *fake])
        yield chromium
        chromium.close()


def export(folder, name, *flags):
    models = "--model", DEFAULT_SPEECH_MODEL, "--model", DEFAULT_MODEL, "--quant", "f16"
    python(folder, "-m", "pyweb", "export", name, *models, *flags)
    return static_host(folder / name)


def test_the_minutes_example_takes_a_file_or_the_microphone(page, folder):
    script, samples = ROOT / "examples" / "minutes" / "app.py", syllables(2.7, 1)
    upsampled = np.fft.irfft(np.fft.rfft(samples), 3 * len(samples)) * 3
    (folder / "talk.flac").write_bytes(encoded(np.stack([upsampled * 1.5, upsampled / 2], axis=1), 48_000, "FLAC"))
    (folder / "talk.wma").write_bytes(b"\x30\x26\xb2\x75" + bytes(99))
    with pyweb.sync.load(WHISPER, quant="f16", device="cpu") as model:
        expected = [segment.text for segment in model.transcribe(samples).segments]

    form = page.get_by_role("form", name="Minutes")

    def run():
        form.get_by_role("button", name="Run").click()
        expect(ending := form.get_by_text("Done.").or_(form.get_by_role("alert"))).to_be_visible(timeout=PATIENCE_MS)
        return ending.text_content()

    page.add_init_script(WATCH_MICROPHONE)
    with export(folder, "minutes", "--script", script) as url:
        page.goto(url)
        expect(form.or_(page.get_by_role("alert"))).to_be_visible(timeout=PATIENCE_MS)
        form.get_by_label("Recording", exact=True).set_input_files(folder / "talk.flac")
        assert run() == "Done."
        with page.expect_download() as download:
            form.get_by_role("link", name="Download transcript.txt").click()
        assert [line[8:] for line in download.value.path().read_text("utf-8").split("\n")[:-1]] == expected

        form.get_by_label("Recording", exact=True).set_input_files(folder / "talk.wma")
        assert "talk.wma is WMA" in run()

        form.get_by_role("button", name="Record", exact=True).click()
        expect(form.get_by_role("button", name="End recording")).not_to_contain_text("0:00")
        assert not form.evaluate("form => form.checkValidity()")
        form.get_by_role("button", name="End recording").click()
        expect(form.get_by_text("recording.webm")).to_be_visible()
        assert not page.evaluate("microphone.active")
        assert run() == "Done."


def test_dictation_adds_to_what_was_typed(page, folder):
    page.add_init_script(WATCH_MICROPHONE)
    with export(folder, "chat") as url:
        chat = ChatPage(page, url)
        expect(page.locator("#model option")).to_have_count(1)
        page.evaluate("window.blocked = true")
        chat.button("Dictate").click()
        expect(chat.alert).to_contain_text("microphone is blocked")
        page.evaluate("window.blocked = false")

        chat.box.fill("Typed")
        chat.button("Dictate").click()
        expect(page.locator("#dictation")).to_have_text(re.compile(r"Listening… \d+:(?!0[01])"))
        chat.button("End dictation").click()
        expect(chat.button("Dictate")).to_be_visible(timeout=PATIENCE_MS)
        assert not chat.alert.is_visible(), chat.alert.text_content()
        (heard,) = chat.events("heard")
        assert heard["text"] and chat.box.input_value() == f"Typed {heard['text']}"
        assert not page.evaluate("microphone.active")
