"""The chat page when a script's function answers: its title, its progress and its attachments."""

import base64
import json

import pytest
from playwright.sync_api import expect

from tests.browser.harness import READ_DATABASE
from tests.browser.scripted import ScriptedPage

MARKUP = "<img src=x onerror='window.ran=1'>"
FILES = {f"{MARKUP} é.html": b"<script>window.ran=1</script>", "bytes.bin": bytes(range(256)) * 8}

GIVE_FILE = """([kind, name]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([name], name, { type: "text/plain" }));
  const options = { bubbles: true, cancelable: true, dataTransfer: transfer, clipboardData: transfer };
  box.dispatchEvent(kind === "drop" ? new DragEvent(kind, options) : new ClipboardEvent(kind, options));
}"""
FILES_SENT = """() => Promise.all(commands.at(-1).messages.map(({ attachments }) => attachments && Promise.all(
  attachments.map(async (file) => [file.name, [...new Uint8Array(await file.arrayBuffer())]])
)))"""
COUNT_FILE_WRITES = """() => {
  window.fileWrites = 0;
  const { put } = IDBObjectStore.prototype;
  IDBObjectStore.prototype.put = function (value) {
    fileWrites += this.name === "files";
    return put.call(this, value);
  };
}"""


@pytest.fixture
def chat(page, url):
    return ScriptedPage(page, url).ready_as_script()


def answer(chat, text):
    expect(chat.stop).to_be_visible()
    chat.emit("piece", kind="text", text=text)
    chat.emit("reply", reply={"finish_reason": "stop"})


def files_sent(chat):
    return [files and {name: bytes(data) for name, data in files} for files in chat.page.evaluate(FILES_SENT)]


def in_tray(chat):
    return chat.page.get_by_role("list", name="Files to send").locator("bdi")


def test_a_script_has_its_title_and_progress_and_nothing_of_a_model(page, url):
    chat = ScriptedPage(page, url + "?temperature=0").ready_as_script(title=MARKUP, about="Hi.", attachments=False)
    expect(page.get_by_role("banner")).to_have_text(MARKUP, use_inner_text=True)
    expect(page).to_have_title(MARKUP)
    expect(page.get_by_text("Hi.")).to_be_visible()
    for hidden in [chat.button("Settings"), chat.button("Attach files"), page.get_by_role("tablist")]:
        expect(hidden).to_be_hidden()
    page.evaluate(GIVE_FILE, ["drop", "a.txt"])

    chat.submit("Go")
    command = chat.commands("answer")[-1]
    assert (command["settings"], files_sent(chat)) == ({}, [None])
    bar = chat.log.get_by_role("progressbar")
    chat.emit("status", text=MARKUP, done=1, total=4)
    expect(bar).to_have_attribute("value", "0.25")
    expect(chat.log.get_by_text(MARKUP)).to_be_visible()
    chat.emit("status", text="", done=None, total=None)
    expect(bar).to_be_hidden()
    chat.emit("status", text="Searching", done=None, total=None)
    expect(bar.and_(page.locator(":indeterminate"))).to_be_visible()
    chat.emit("piece", kind="text", text="Found")
    expect(bar).to_be_hidden()
    chat.emit("reply", reply={"finish_reason": "stop"})
    expect(page.get_by_role("contentinfo")).to_have_text("Done", use_inner_text=True)
    expect(page).to_have_title(f"Go · {MARKUP}")

    chat.submit("Fail late")
    chat.emit("piece", kind="text", text="So far")
    chat.emit("error", name="KeyError", text="KeyError: 'x'")
    expect(chat.log).to_contain_text("Failed")
    chat.submit("Fail at once")
    chat.emit("error", name="KeyError", text="KeyError: 'x'")
    expect(chat.box).to_have_value("Fail at once")
    assert [message["content"] for message in chat.saved()] == ["Go", "Found", "Fail late", "So far"]


def test_files_are_picked_dropped_pasted_and_removed_and_stay_with_their_draft(chat, tmp_path):
    (picked := tmp_path / "picked.txt").write_text("picked.txt")
    with chat.page.expect_file_chooser() as chooser:
        chat.button("Attach files").click()
    chooser.value.set_files(picked)
    expect(in_tray(chat)).to_have_text(["picked.txt"])
    picked.write_text("changed after it was attached")
    for kind, name in [("drop", "dropped.txt"), ("paste", "pasted.txt"), ("drop", "mistake.txt")]:
        chat.page.evaluate(GIVE_FILE, [kind, name])
    chat.button("Remove mistake.txt").click()
    names = ["picked.txt", "dropped.txt", "pasted.txt"]

    # The file is exactly at the limit by itself.
    with (large := tmp_path / "large.bin").open("wb") as file:
        file.truncate(chat.page.evaluate("import('./amounts.js').then((amounts) => amounts.MAX_UPLOAD_BYTES)"))
    chat.page.locator("#attach-files").set_input_files(large)
    expect(chat.alert).to_contain_text("the limit is")
    chat.send.click()
    assert files_sent(chat) == [{name: name.encode() for name in names}]
    expect(in_tray(chat)).to_have_count(0)
    chat.emit("error", name="KeyError", text="KeyError: 'x'")
    expect(in_tray(chat)).to_have_text(names)

    chat.send.click()
    answer(chat, "Read.")
    chat.page.evaluate(GIVE_FILE, ["drop", "later.txt"])
    chat.new_chat()
    expect(in_tray(chat)).to_have_count(0)
    chat.link(", ".join(names)).click()
    expect(in_tray(chat)).to_have_text(["later.txt"])


def test_attachments_are_written_once_and_outlast_reload_edit_regenerate_export_and_import(chat):
    page = chat.page
    page.evaluate(COUNT_FILE_WRITES)
    page.locator("#attach-files").set_input_files(
        [{"name": name, "mimeType": "text/html", "buffer": data} for name, data in FILES.items()]
    )
    expect(in_tray(chat)).to_have_count(2)
    chat.submit("Read")
    answer(chat, "1")
    chat.submit("More")
    answer(chat, "2")
    assert (len(chat.saved()), page.evaluate("fileWrites")) == (4, 2)

    page.reload()
    chat.ready_as_script().button("Regenerate").click()
    assert files_sent(chat) == [FILES, None, None]
    answer(chat, "II")
    chat.button("Edit").first.click()
    page.get_by_label("Your question").fill("Skim")
    chat.button("Ask again").click()
    assert files_sent(chat) == [FILES]
    answer(chat, "I")
    chat.delete("Read")

    (conversation,) = json.loads(text := chat.exported())["conversations"]
    attachments = conversation["messages"][0]["attachments"]
    assert {each["name"]: base64.b64decode(each["data"]) for each in attachments} == FILES
    chat.delete("Skim")
    assert page.evaluate(READ_DATABASE, "files") == []
    chat.import_file(text)
    chat.expect_titles("Skim")
    page.reload()
    chat.ready_as_script().link("Skim").click()
    chips = chat.log.get_by_role("list", name="Attachments").get_by_role("button")
    expect(chips).to_have_text([f"{MARKUP} é.html29 B", "bytes.bin2 kB"])
    assert [chat.download(chip).path().read_bytes() for chip in chips.all()] == list(FILES.values())
    assert page.locator("main img").count() == 0
