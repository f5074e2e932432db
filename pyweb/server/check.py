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
_START_SCRIPT = """async () => {
  const { start } = await import(new URL("pyweb.js", location).href);
  return start().catch(({ message }) => ({ message }));
}"""


def check_site(app: ASGIApp, site: Site) -> Iterator[str]:
    """Yields a line for each step that worked, and raises what the page shows at the first that did not."""
    with blank_page() as page:
        page.set_default_timeout(PATIENCE_MS)
        yield from check_in(page, app, site)


def check_in(page: "Page", app: ASGIApp, site: Site) -> Iterator[str]:
    thrown: list[str] = []
    page.on("pageerror", lambda error: thrown.append(error.message))

    def visit(url: str) -> str:
        start = time.monotonic()
        page.goto(url + SETTINGS)
        ready = _start_script(page) if site.application else _wait_for_chat(page)
        if thrown:
            raise LoadError(f"The page's JavaScript failed: {thrown[0]}; open it, and look at the browser's console.")
        return f"{ready} in {time.monotonic() - start:.1f} s."

    with hosted(app) as url:
        yield f"First visit: {visit(url)}"
        if not site.application and any(pack.pooling is None for pack in site.packs):
            yield f"Answer: {_ask(page)!r}"
        if warning := page.evaluate(_KEEP_SITE):
            raise LoadError(warning)
    yield f"Second visit, with the server gone: {visit(url)}"


def _start_script(page: "Page") -> str:
    """Its functions are not called, since only their author knows what to give them."""
    outcome = page.evaluate(_START_SCRIPT)
    if "message" in outcome:
        raise LoadError(f"The page says: {outcome['message']}")
    return f"the script exposed {', '.join(function['name'] for function in outcome['functions'])}"


def _wait_for_chat(page: "Page") -> str:
    while True:
        page.wait_for_selector("body:is([data-state=ready], [data-state=asking], [data-state=failed])")
        if page.get_by_role("alert").count():
            raise LoadError(f"The page says: {page.get_by_role('alert').first.inner_text()}")
        if page.get_attribute("body", "data-state") != "asking":
            return "the model was ready"
        page.click("#agree")


def _ask(page: "Page") -> str:
    page.get_by_label("Message", exact=True).fill(QUESTION)
    page.get_by_role("button", name="Send", exact=True).click()
    _wait_for_chat(page)
    return page.get_by_role("log").locator(".content").last.inner_text()
