"""How examples/documents reads files. tests/browser/test_examples.py runs the whole app."""

import io
import runpy

import pypdf
import pytest

import pyweb
from tests.support import ROOT


@pytest.fixture(scope="module")
def app():
    return runpy.run_path(str(ROOT / "examples" / "documents" / "app.py"))


def test_all_of_a_text_without_spaces_is_in_some_passage(app):
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 3000)))
    assert {letter for _, passage in app["passages"](pyweb.File("a.txt", text)) for letter in passage} == set(text)


async def test_a_pdf_that_pypdf_does_not_support_is_named_and_is_no_failure(app):
    writer, pdf = pypdf.PdfWriter(), io.BytesIO()
    writer.add_blank_page(9, 9)
    writer.encrypt("")
    writer.write(pdf)
    locked = pyweb.File("a.pdf", pdf.getvalue().replace(b"/Standard", b"/Own_lock"))
    assert (await app["add"](locked)).startswith("` a.pdf ` has no text that I can read")
