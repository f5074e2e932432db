"""Exported sites, under a sub-path of a host that sends no special header."""

from playwright.sync_api import expect

from tests.browser.harness import PATIENCE_MS, ChatPage, manual_example, python
from tests.browser.static_host import static_host
from tests.cli.support import MODEL, pyweb, result_of
from tests.support import SMOLLM, altered


def test_the_exported_chat_answers_as_run_does(page, tmp_path):
    done = pyweb("export", site := tmp_path / "some" / "where", *MODEL)
    assert done.returncode == 0
    assert f'http.server --bind 127.0.0.1 --directory "{site}"' in done.stderr.decode()
    native = result_of("run", *MODEL, "--device", "cpu", "--temperature", "0", "--max-tokens", "8", "Hello")
    with static_host(tmp_path) as url:
        reply = ChatPage(page, url + "some/where/?temperature=0&max_tokens=8").wait_until_ready().ask("Hello")
    assert reply["token_ids"] == native["token_ids"] != []


def test_the_manuals_script_and_page_as_windows_saves_them_under_an_accented_path(page, tmp_path):
    folder = tmp_path / "mes données"
    model = altered("llama", folder / SMOLLM, file="generation_config.json", do_sample=False)
    script = manual_example("@pyweb.expose").replace("= 100", "= 4")  # A software adapter is slow.
    (folder / "résumé app.py").write_text(script, "utf-8-sig", newline="\r\n")
    (folder / "ma page.html").write_text(manual_example("<!doctype html>"), "utf-16", newline="\r\n")
    site = ["--script", "résumé app.py", "--page", "ma page.html", "--model", SMOLLM, "--quant", "f16"]
    python(folder, "-m", "pyweb", "export", "le site é", *site)
    native = result_of("run", "--model", model, "--quant=f16", "--device=cpu", "--max-tokens=4", "Summarize:\n\n...")
    with static_host(folder) as url:
        page.goto(url + "le site é/")
        page.wait_for_function("text => out.textContent === text", arg=native["text"], timeout=PATIENCE_MS)
    assert native["text"]


def test_the_form_page_asks_before_a_large_download_and_shows_why_it_cannot_start(page, tmp_path):
    def inflate(route):
        response = route.fetch()
        listing = response.json()
        for file in listing["packs"] if "packs" in listing else [listing["files"]["config.json"]]:
            file["size"] = 600_000_000
        route.fulfill(response=response, json=listing)

    (tmp_path / "app.py").write_text(manual_example("@pyweb.expose"))
    assert pyweb("export", tmp_path / "site", "--script", tmp_path / "app.py", *MODEL).returncode == 0
    (tmp_path / "site" / "app" / "script.zip").unlink()
    page.route("**/{site,manifest}.json", inflate)
    with static_host(tmp_path / "site") as url:
        page.goto(url)
        agree = page.get_by_role("button", name="download up to 600 MB")
        expect(agree).to_be_visible(timeout=PATIENCE_MS)
        assert not page.workers
        agree.click()
        expect(page.get_by_role("alert")).to_contain_text("script.zip: the server answered 404", timeout=PATIENCE_MS)
        expect(page.get_by_role("button", name="Try again")).to_be_focused()
