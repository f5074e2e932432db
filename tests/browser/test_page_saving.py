"""Conversations are kept, in formats that every later release must read, whatever other tabs and the quota do."""

import json
import random
import re

import pytest
from playwright.sync_api import expect

from tests.browser.scripted import FILL_STORAGE, ScriptedPage
from tests.support import DATA
from tests.text.properties import EFFORT

# Never change these files: they stand for what visitors have saved.
VERSION_1 = (DATA / "conversations_v1.json").read_text("utf-8")
VERSION_2 = (DATA / "conversations_v2.json").read_text("utf-8")
DATABASE = (DATA / "conversations_database_v1.json").read_text("utf-8")
SHOWN = ["Why is the sky blue?", "Air scatters blue light most."]


@pytest.fixture
def chat(page, url):
    return ScriptedPage(page, url).ready()


def conversations(text):
    return json.loads(text)["conversations"]


def contents(chat):
    return [message["content"] for message in chat.saved()]


def store_the_old_way(chat, **texts):
    entries = {f"pyweb.conversation.{key}": text for key, text in texts.items()}
    chat.page.evaluate("entries => void Object.assign(localStorage, entries)", entries)


def left_the_old_way(chat):
    return chat.page.evaluate("Object.values(localStorage)")


def test_a_conversation_survives_a_reload_even_in_the_middle_of_an_answer(chat):
    chat.exchange("one", "1")
    expect(chat.page.get_by_text("This browser may delete chats")).to_be_visible()
    chat.submit("two")
    assert contents(chat) == ["one", "1", "two", ""]
    chat.write("half of")
    assert chat.reload().turns() == ["one", "1", "two", "half of"]
    expect(chat.log).to_contain_text("Interrupted")
    chat.exchange("three", "3")
    assert chat.prompt() == ["one", "1", "two", "half of", "three"]

    chat.delete("one")
    assert (chat.turns(), chat.records()) == ([], {})


def test_version_1_moves_from_local_storage_and_goes_on(chat):
    store_the_old_way(chat, sky=VERSION_1)
    chat.reload().link(SHOWN[0]).click()
    assert (chat.records(), left_the_old_way(chat)) == ({"sky": VERSION_1}, [])
    assert chat.turns() == SHOWN
    expect(chat.log.locator("details p")).to_have_text("Rayleigh.")
    expect(chat.log.get_by_title("example/model")).to_have_text("12 tokens · 40.5 tokens/s · first token in 0.20 s")
    chat.exchange("And the sea?", "It mirrors the sky.")
    assert chat.commands("answer")[-1]["system"] == "Be brief."
    assert chat.prompt() == [SHOWN[0], "Air scatters **blue** light most.", "And the sea?"]
    assert chat.saved()[:2] == conversations(VERSION_1)[0]["messages"]

    # A tab of the older site, which knows nothing of that, stores its own version again.
    store_the_old_way(chat, sky=VERSION_1.replace("most.", "most. Mostly."))
    assert len(chat.reload().turns()) == 4
    assert "Mostly." in chat.records()["sky-2"]


def test_the_first_database_opens_whole_and_a_damaged_file_is_named_or_reads_back(chat, url):
    restore = """async ({ name, version, stores }) => {
      indexedDB.deleteDatabase(name);
      const request = indexedDB.open(name, version);
      request.onupgradeneeded = () => {
        for (const [name, { keyPath, indexes, values }] of Object.entries(stores)) {
          const store = request.result.createObjectStore(name, { keyPath });
          for (const index of indexes) store.createIndex(index, index);
          for (const value of values) store.put("blob" in value ? { ...value, blob: new Blob([value.blob]) } : value);
        }
      };
      await new Promise((resolve) => (request.onsuccess = resolve));
    }"""
    chat.page.evaluate(restore, json.loads(DATABASE.replace("https://example.org/", url)))
    assert json.loads(chat.reload().exported()) == json.loads(VERSION_2)

    read_twice = """async (texts) => {
      const { decode, encode } = await import("./chat/format.js");
      const again = (text) => encode(decode(text, () => new Blob([])), () => ({ data: "" }));
      return texts.map((text) => {
        try {
          return again(again(text)) === again(text) ? "read" : text;
        } catch (error) {
          return error.name === "Error" ? "named" : `${error} in ${text}`;
        }
      });
    }"""
    rng, texts = random.Random(0), []
    for text in rng.choices([VERSION_1, VERSION_2], k=500 * EFFORT):
        key = rng.choice(list(re.finditer(r'"\w+": ', text)))
        value = rng.choice(["null", "true", "-1", "1e999", '""', "[]", "{}", "[null]", "[[]]", '[{"answer": 1}]'])
        texts.append(f'{text[: key.end()]}{value}, "was": {text[key.end() :]}')
    assert set(chat.page.evaluate(read_twice, texts)) == {"read", "named"}


def test_what_cannot_be_copied_or_verified_stays_in_local_storage_and_is_listed(chat):
    store_the_old_way(chat, sky=VERSION_1, sea=VERSION_1.replace("sky", "sea"))
    chat.page.add_init_script(FILL_STORAGE)
    chat.reload().link(SHOWN[0]).click()
    assert (chat.turns(), chat.records(), len(left_the_old_way(chat))) == (SHOWN, {}, 2)
    chat.page.evaluate("full = false")
    chat.delete("Why is the sea blue?")
    chat.page.wait_for_function("() => !localStorage.length")
    assert (chat.turns(), chat.records()) == (SHOWN, {"sky": VERSION_1})

    store_the_old_way(chat, air=(air := VERSION_1.replace("sky", "air")))
    chat.page.add_init_script("""{
      const { put } = IDBObjectStore.prototype;
      IDBObjectStore.prototype.put = function (record) {
        full = false;
        return put.call(this, { ...record, text: record.text.slice(1) });
      };
    }""")
    expect(chat.reload().link("Why is the air blue?")).to_be_visible()
    assert left_the_old_way(chat) == [air]


def test_tabs_that_open_at_once_move_each_conversation_once(chat):
    texts = {f"c{index}": VERSION_1.replace('"sky"', f'"c{index}"') for index in range(20)}
    other = chat.another_tab()
    store_the_old_way(chat, **texts)
    other.page.wait_for_function("() => localStorage.length === 20")
    other.page.evaluate("new BroadcastChannel('now').onmessage = () => dispatchEvent(new Event('focus')); 0")
    chat.page.evaluate("new BroadcastChannel('now').postMessage(0); dispatchEvent(new Event('focus'))")
    for tab in (chat, other):
        tab.expect_titles(*[SHOWN[0]] * 20)
    assert (chat.records(), left_the_old_way(chat)) == (texts, [])


def test_import_and_export_lose_nothing_and_a_bad_file_changes_nothing(chat, tmp_path):
    chat.import_file(VERSION_2)
    expect(chat.status).to_have_text("Imported 1 chat")
    assert json.loads(chat.reload().exported()) == json.loads(VERSION_2)
    chat.import_file(VERSION_1)
    expect(chat.status).to_have_text("Imported 1 chat")
    both = chat.exported()
    assert conversations(both) == conversations(VERSION_2) + conversations(VERSION_1)
    chat.import_file(both)
    expect(chat.status).to_contain_text("no new chats")
    chat.import_file(VERSION_2.replace("QnV5", "U2F5"))
    expect(chat.page.get_by_role("link")).to_have_count(3)
    chat.import_file(VERSION_1.replace("a_later_field", "attachments"))
    expect(chat.page.get_by_role("link")).to_have_count(4)
    assert '"v1_attachments"' in chat.exported()

    before = chat.records()
    chat.page.evaluate(FILL_STORAGE + ";0")
    for text, cause in [
        (VERSION_1[:-20], "not JSON"),
        ("null", "does not hold pyweb's conversations"),
        (VERSION_1.replace('"version": 1', '"version": 3'), "version 3 of the format; upgrade"),
        (VERSION_1.replace("sky", "été").encode("cp1252"), "save it as UTF-8"),
        (VERSION_1.replace('"tokens": 12', '"tokens": "12"'), "conversations[0].messages[1].tokens"),
        (VERSION_2.replace("QnV5", "Q?V5"), "messages[0].attachments[0].data"),
        (VERSION_2.replace('"To b"', "7"), "alternatives[0].answer.content"),
        (VERSION_1.replace("Rayleigh.", "Mie."), "storage is full"),
    ]:
        chat.import_file(text)
        expect(chat.alert).to_contain_text(cause)
    with (large := tmp_path / "large.json").open("wb") as file:
        file.truncate(10**10)
    chat.page.locator("#import-file").set_input_files(large)
    expect(chat.alert).to_contain_text("it is over 500 MB")
    assert chat.records() == before


def test_a_file_is_the_same_chat_however_it_was_saved_and_may_outgrow_local_storage(chat):
    text = VERSION_1.replace("Rayleigh.", "Rayleigh, é 🌍")
    for encoding in ["utf-8", "utf-16-le", "utf-16-be"]:
        chat.import_file(("\ufeff\n" + text).replace("\n", "\r\n").encode(encoding))
        chat.expect_titles(SHOWN[0])
        assert conversations(chat.records()["sky"]) == conversations(text)
        chat.delete(SHOWN[0])
    chat.import_file(text := VERSION_1.replace("Rayleigh.", "x" * 6_000_000))
    chat.expect_titles(SHOWN[0])
    assert conversations(chat.records()["sky"]) == conversations(text)


def test_an_import_leaves_the_error_of_a_failed_load(page, url):
    chat = ScriptedPage(page, url)
    chat.loading().emit("error", name="LoadError", text="No shard")
    chat.import_file(VERSION_1)
    chat.link(SHOWN[0]).click()
    chat.import_file("{")
    expect(page.get_by_text("it is not JSON")).to_be_visible()
    expect(chat.alert).to_have_text("No shard")
    expect(chat.button("Try again")).to_be_visible()


def test_a_conversation_that_cannot_be_read_is_kept_and_can_be_exported(chat, url):
    unreadable = {"cut": VERSION_1[:-20], "sky": VERSION_1.replace('"version": 1', '"version": 3')}
    store_the_old_way(chat, **unreadable)
    chat.page.goto(url + "?again#sky")
    chat.ready().exchange("one", "1")
    chat.import_file(VERSION_1)
    expect(chat.status).to_have_text("Imported 1 chat")

    rows = chat.page.get_by_role("listitem").filter(has_text="Unreadable chat").all()
    texts, alerts = set(), ""
    for row in rows:
        row.get_by_role("link").click()
        expect(chat.alert).to_contain_text("It is kept as it is")
        alerts += chat.alert.text_content()
        texts.add(chat.exported(row.get_by_role("button", name="Export")))
    assert texts == set(unreadable.values()) and "upgrade" in alerts
    assert chat.records().items() > unreadable.items()


def test_a_second_tab_follows_a_live_answer_and_keeps_its_open_edit(chat):
    chat.exchange("one", "1")
    other = chat.another_tab()
    other.button("Edit").click()
    (edit := other.page.get_by_label("Your question")).fill("one, reworded")
    chat.submit("two")
    chat.write("half")
    expect(other.log).to_contain_text("halfBeing answered in another tab")
    expect(other.log).not_to_contain_text("Interrupted")
    expect(other.send).to_be_disabled()
    chat.write(" and half")
    chat.end()
    expect(other.log).to_contain_text("half and half")
    expect(other.send).to_be_enabled()
    expect(edit).to_have_value("one, reworded")

    chat.submit("three")
    expect(other.send).to_be_disabled()
    chat.page.close()
    expect(other.log).to_contain_text("Interrupted")


def test_a_chat_that_one_tab_deletes_does_not_return_from_another(chat):
    chat.exchange("one", "1")
    other = chat.another_tab()
    other.submit("two")
    other.box.fill("a draft")
    expect(chat.send).to_be_disabled()
    chat.delete("one")
    other.page.wait_for_function("() => commands.at(-1).type === 'stop'")
    other.write("2")
    other.end("cancelled")
    expect(other.page.get_by_text("That chat was deleted in another tab")).to_be_visible()
    expect(other.box).to_have_value("a draft")
    assert (other.turns(), other.records()) == ([], {})


def test_a_tab_that_missed_anothers_changes_overwrites_none_and_revives_nothing(chat):
    chat.exchange("one", "1")
    other = chat.another_tab()
    chat.page.evaluate("BroadcastChannel.prototype.postMessage = () => {}; 0")
    chat.exchange("two", "2")
    assert contents(chat) == ["one", "1", "two", "2"]
    other.exchange("three", "3")
    other.expect_titles("(2) one", "one")
    assert (contents(chat), contents(other)) == (["one", "1", "two", "2"], ["one", "1", "three", "3"])

    chat.delete("(2) one")
    assert len(chat.records()) == 1
    other.exchange("four", "4")
    other.expect_titles("one")
    assert len(other.records()) == 1


def test_a_question_that_is_sent_again_the_moment_it_fails_is_kept(chat):
    chat.submit("one")
    assert len(chat.records()) == 1
    # No task runs in between, so the failed chat is still being deleted when it is asked again.
    chat.page.evaluate("""async () => {
      worker.onmessage({ data: { type: "error", name: "BadArgument", text: "No good" } });
      for (let step = 0; step < 100; step++) await null;
      composer.requestSubmit();
    }""")
    chat.write("1")
    chat.end()
    assert len(chat.records()) == 1 and contents(chat) == ["one", "1"]


def test_a_browser_that_blocks_site_data_marks_the_chat_and_exports_it(page, url):
    page.add_init_script("""{
      const denied = new DOMException("The request was denied.", "SecurityError");
      LockManager.prototype.request = () => Promise.reject(denied);
      IDBFactory.prototype.open = () => { throw denied; };
    }""")
    chat = ScriptedPage(page, url).ready()
    chat.exchange("one", "1")
    expect(page.get_by_text("Not saved")).to_be_visible()
    assert [message["content"] for message in conversations(chat.exported())[0]["messages"]] == ["one", "1"]


def test_what_a_full_quota_refuses_outlasts_a_switch_and_is_saved_once_there_is_room(page, url):
    quota = {"origin": url.rstrip("/"), "quotaSize": 5_000_000}
    page.context.new_cdp_session(page).send("Storage.overrideQuotaForOrigin", quota)
    chat = ScriptedPage(page, url).ready_as_script()
    # Chromium may count a write twice, so the second file fits twice once the first is gone.
    for title, size in [("old", 3_000_000), ("one", 2_100_000)]:
        chat.new_chat()
        chat.exchange(title, "1")
        file = {"name": "noise", "mimeType": "", "buffer": random.Random(title).randbytes(size)}
        page.locator("#attach-files").set_input_files(file)
        expect(chat.button("Remove noise")).to_be_visible()
        assert contents(chat) == [title, "1"]
        chat.exchange("two", "2")
    expect(warning := page.get_by_text("This chat cannot be saved")).to_be_visible()
    chat.link("old").click()
    assert len(conversations(chat.exported())[0]["messages"]) == 4
    assert not page.evaluate("dispatchEvent(new Event('beforeunload', { cancelable: true }))")

    chat.delete("old")
    expect(warning).to_be_hidden()
    chat.link("one").click()
    assert contents(chat) == ["one", "1", "two", "2"]
