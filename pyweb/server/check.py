"""`serve --check`: one visit to the site in Chromium, and a second with the server gone."""

import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from starlette.types import ASGIApp

from pyweb.errors import LoadError
from pyweb.server.driver import blank_page, hosted
from pyweb.server.site import Site

if TYPE_CHECKING:
    from playwright.sync_api import Page

QUESTION = "Why is the sky blue?"
SETTINGS = "?temperature=0&max_tokens=8"
# A software adapter may take minutes over a real model's prompt.
PATIENCE_MS = 1_200_000

_KEEP_SITE = """async () => {
  const storage = await import(new URL("storage.js", location).href);
  let warning = null;
  storage.onWarning((text) => (warning = text));
  return (await storage.workOffline()) ? null : warning;
}"""


def check_site(app: ASGIApp, site: Site) -> Iterator[str]:
    """Yields a line for each step that worked, and raises what the page shows at the first that did not."""
    with blank_page() as page:
        page.set_default_timeout(PATIENCE_MS)
        with hosted(app) as url:
            yield f"First visit: ready in {_open(page, url):.1f} s."
            yield f"Answer: {_ask(page)!r}"
            if warning := page.evaluate(_KEEP_SITE):
                raise LoadError(warning)
        yield f"Second visit, with the server gone: ready in {_open(page, url):.1f} s."


def _open(page: "Page", url: str) -> float:
    start = time.monotonic()
    page.goto(url + SETTINGS)
    _wait_for_chat(page)
    return time.monotonic() - start


def _wait_for_chat(page: "Page") -> None:
    ready = page.get_by_role("button", name="Send", exact=True, disabled=False)
    problem = page.get_by_role("alert")
    ready.or_(problem).first.wait_for()
    if problem.count():
        raise LoadError(f"The page says: {problem.first.inner_text()}")


def _ask(page: "Page") -> str:
    page.get_by_label("Message", exact=True).fill(QUESTION)
    page.get_by_role("button", name="Send", exact=True).click()
    _wait_for_chat(page)
    return page.get_by_role("log").locator("> *").last.inner_text()
