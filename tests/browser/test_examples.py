"""The README's app and those in examples/, natively and from a static export."""

import csv
import io
import json
import re
import runpy
import shutil

import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from playwright.sync_api import expect

from pyweb.cli.options import DEFAULT_MODEL
from tests.browser.harness import PATIENCE_MS, ChatPage, manual_example, python
from tests.browser.static_host import static_host
from tests.cli.support import result_of
from tests.support import ROOT, TINY, altered

EXAMPLES = ROOT / "examples"
SEARCH_MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": "bert",
    "cross-encoder/ms-marco-MiniLM-L6-v2": "bert_reranker",
}
ODD_NAME = "<img src=x> `a` *b* [c](d).txt"


@pytest.fixture
def folder(tmp_path):
    """A folder in which a tiny model stands in for the default one."""
    altered("llama", tmp_path / DEFAULT_MODEL, max_position_embeddings=1024)
    return tmp_path


def export(folder, script, *models):
    python(folder, "-m", "pyweb", "export", "public/app", "--script", script, *(f"--model={each}" for each in models))
    return static_host(folder / "public")


def write_pdf(path, *pages):
    with PdfPages(path) as pdf:
        for text in pages:
            figure = Figure()
            figure.text(0, 0.5, text)
            pdf.savefig(figure)


def answer(chat, question, *files):
    if files:
        chat.page.locator("#attach-files").set_input_files(files)
    count = len(chat.turns())
    chat.submit(question)
    expect(chat.log.locator(".content")).to_have_count(count + 2)
    return chat.wait_until_ready().turns()[-1]


def cited(text):
    return set(text.rpartition("Sources: ")[2].split("; "))


def test_the_documents_app_cites_file_and_page_and_keeps_its_index(page, folder, monkeypatch):
    monkeypatch.setenv("PYWEB_STORAGE", str(folder / "storage"))
    # With many end tokens, a random model's answers end soon.
    (folder / DEFAULT_MODEL / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(200, 300)]}))
    files = [folder / "handbook.pdf", folder / ODD_NAME, folder / "photo.jpg"]
    write_pdf(files[0], "The cafe opens at nine.", "The mirror is two metres wide.")
    files[1].write_text("The bus leaves at noon.\r\n", "utf-16")
    files[2].write_bytes(b"\xff\xd8\xff")
    script = EXAMPLES / "documents" / "app.py"
    assert python(folder, script, "How wide is the mirror?", *files).endswith("` handbook.pdf `, page 2\n")

    # The real search models take minutes on a software adapter. Those that stand in find every passage equally good.
    for name, family in SEARCH_MODELS.items():
        shutil.copytree(TINY / family, folder / name)
    sources = {"handbook.pdf, page 1", "handbook.pdf, page 2", f"{ODD_NAME}, page 1"}
    with export(folder, script, *SEARCH_MODELS, DEFAULT_MODEL) as url:
        chat = ChatPage(page, url + "app/").wait_until_ready()
        expect(page).to_have_title("Chat with your documents")
        first = answer(chat, "How wide is the mirror?", *files)
        assert f"Added {ODD_NAME}." in first and "photo.jpg has no text" in first
        assert cited(first) == sources
        page.reload()
        chat.wait_until_ready().new_chat()
        expect(chat.log).to_be_empty()
        assert cited(answer(chat, "When does the bus leave?")) == sources
        page.get_by_role("button", name="Storage").click()
        expect(page.get_by_text("This app has saved 2 files")).to_be_visible()


def test_the_extraction_app_gives_a_table_and_a_csv_file(page, folder):
    files = [folder / "=1+1.txt", folder / "<b>.txt"]
    for file, text in zip(files, ["Ann wants 3 lamps.", "Bo: 1 desk"], strict=True):
        file.write_text(text, "utf-8-sig")
    script = folder / "app.py"
    # A random model fills each field to its limit, and a software adapter is slow.
    script.write_text((EXAMPLES / "extract" / "app.py").read_text("utf-8").replace("length=60", "length=2"), "utf-8")
    native = list(csv.reader(io.StringIO(python(folder, script, *files))))

    form = page.get_by_role("form", name="Extract")
    with export(folder, script, DEFAULT_MODEL) as url:
        page.goto(url + "app/")
        expect(form.or_(page.get_by_role("alert"))).to_be_visible(timeout=PATIENCE_MS)
        expect(page).to_have_title("Orders from emails")
        form.get_by_label("Files").set_input_files(files)
        form.get_by_role("button", name="Run").click()
        expect(form.get_by_text("Done.").or_(form.get_by_role("alert"))).to_have_text("Done.", timeout=PATIENCE_MS)
    assert form.get_by_role("columnheader").all_text_contents() == ["file", "customer", "product", "quantity"]
    assert form.locator("td:first-child").all_text_contents() == [file.name for file in files]
    with page.expect_download() as download:
        form.get_by_role("link", name="Download orders.csv").click()
    rows = list(csv.reader(io.StringIO(download.value.path().read_text("utf-8-sig"))))
    assert [row[0] for row in rows] == [row[0] for row in native] == ["file", "'=1+1.txt", "<b>.txt"]
    assert [row[3] for row in rows[1:]] == form.locator("td:last-child").all_text_contents()


@pytest.mark.parametrize("cell", ["=1", "+1", "-1", "@a", " =1", "\t=1", "\r=1", "a;=1", 'a\n"=1', "＝1"])
def test_no_cell_of_the_csv_can_become_a_formula(cell):
    as_text = runpy.run_path(str(EXAMPLES / "extract" / "app.py"))["as_text"]
    assert as_text(cell).replace("'", "") == cell
    assert all(part.lstrip(' "')[:1] not in set("=+-@＝") for part in re.split("[;\t\r\n]", as_text(cell)))


MORE = """
import asyncio

plain = respond

@pyweb.chat
async def respond(messages, files: list[pyweb.File]):
    match messages[-1]["content"]:
        case "history":
            yield " ".join(f"{message['role']}:{len(message.files)}" for message in messages)
        case "wait":
            yield "Begun."
            pyweb.progress("Thinking", 1, 2)
            await asyncio.Event().wait()
        case "fail":
            yield "Half."
            raise KeyError("lost")
        case _:
            async for piece in await plain(messages, files):
                yield piece
"""


def test_the_readme_s_app_has_the_chat_s_history_stop_and_regenerate(page, folder):
    app = manual_example("@pyweb.chat", "../README.md").replace("@pyweb.chat", "")
    (folder / "app.py").write_text(app.replace("*messages]", "*messages], max_tokens=4, temperature=0") + MORE)
    system = ["--system", "Answer from these notes:\nBlue."]
    native = result_of(
        "run", "--model", folder / DEFAULT_MODEL, *system, "--max-tokens=4", "--temperature=0", "Colour?"
    )
    note = {"name": "note.txt", "mimeType": "text/plain", "buffer": b"Blue."}
    with export(folder, "app.py") as url:
        chat = ChatPage(page, url + "app/").wait_until_ready()
        answer(chat, "Colour?", note)
        assert answer(chat, "history") == "user:1 assistant:0 user:0"
        assert chat.saved()[1]["content"] == native["text"] != ""
        chat.button("Regenerate").last.click()
        assert chat.wait_until_ready().turns()[-1] == "user:1 assistant:0 user:0"

        chat.submit("wait")
        expect(chat.log).to_contain_text("Thinking · 1 of 2", timeout=PATIENCE_MS)
        page.keyboard.press("Escape")
        assert chat.wait_until_ready().turns()[-1] == "Begun."
        chat.submit("fail")
        assert chat.wait_for_error().startswith("KeyError: 'lost' (app.py, line")
        assert chat.turns()[-1] == "Half."
