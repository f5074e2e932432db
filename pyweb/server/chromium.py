"""Drives a site in Chromium, for `serve --check` and `bench --browser`. Playwright is an optional extra."""

import os
import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import uvicorn
from starlette.types import ASGIApp

from pyweb.errors import LoadError, Unsupported
from pyweb.server.http import listen
from pyweb.server.site import Site

if TYPE_CHECKING:
    from playwright.sync_api import Page

_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
# The first flag turns on WebGPU on Linux, and the software adapter everywhere.
FLAGS = ("--enable-unsafe-webgpu", "--disable-background-networking", "--disable-component-update")
# Headless Chromium uses the GPU only with these. Where there is no GPU, they make `requestAdapter` fail or hang.
_VULKAN_FLAGS = (
    "--enable-gpu",
    "--ignore-gpu-blocklist",
    "--use-angle=vulkan",
    "--enable-features=Vulkan",
    "--disable-vulkan-surface",
)

_QUESTION = "Why is the sky blue?"
_SETTINGS = "?temperature=0&max_tokens=8"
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


def chromium_flags() -> tuple[str, ...]:
    from pyweb.host.native import adapters  # Importing wgpu is slow.

    return FLAGS + _VULKAN_FLAGS if sys.platform == "linux" and adapters.has_vulkan_gpu() else FLAGS


@contextmanager
def open_in_chromium(app: ASGIApp, path: str = "") -> Iterator["Page"]:
    """Serves `app` on loopback, and gives a page at `path` of it. No wait on the page has a time limit."""
    with hosted(app) as url, blank_page() as page:
        page.goto(url + path)
        yield page


@contextmanager
def hosted(app: ASGIApp) -> Iterator[str]:
    """Serves `app` on a free loopback port, from a thread, and gives its URL."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), name="pyweb-server", daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def blank_page() -> Iterator["Page"]:
    """A page in a headless Chromium with an empty profile. Playwright's errors are raised as `LoadError`."""
    program = find_chromium()
    from playwright.sync_api import Error, sync_playwright

    try:
        with (
            sync_playwright() as playwright,
            playwright.chromium.launch(executable_path=program, args=chromium_flags()) as browser,
        ):
            page = browser.new_page(reduced_motion="reduce")  # Without a GPU, a moving progress bar takes half a core.
            page.set_default_timeout(0)
            yield page
    except Error as error:
        cause = error.message.strip().partition("\n")[0]
        raise LoadError(f"cannot drive {program}: {cause}; try again, or name another Chromium in CHROMIUM") from error


def find_chromium() -> str:
    """The program in $CHROMIUM, or else one on PATH. Call it early, to fail before any download."""
    try:
        import playwright.sync_api  # noqa: F401
    except ImportError:
        raise Unsupported("driving a browser needs Playwright; run `pip install playwright`") from None
    names = (os.environ["CHROMIUM"],) if os.environ.get("CHROMIUM") else _BROWSERS
    for name in names:
        if program := shutil.which(name):
            return program
    raise Unsupported(f"found no {' or '.join(names)}; install Chromium or Chrome, or set CHROMIUM to its path")


def check_site(app: ASGIApp, site: Site) -> Iterator[str]:
    """Visits the site, then again with the server gone. Yields a line for each step, or raises the page's error."""
    with blank_page() as page:
        page.set_default_timeout(PATIENCE_MS)
        yield from check_in(page, app, site)


def check_in(page: "Page", app: ASGIApp, site: Site) -> Iterator[str]:
    """`check_site`, in a page that the caller has opened."""
    thrown: list[str] = []
    page.on("pageerror", lambda error: thrown.append(error.message))

    def visit(url: str) -> str:
        start = time.monotonic()
        page.goto(url + _SETTINGS)
        if site.application and not site.application.is_chat:
            ready = _start_script(page)
        else:
            _wait_for_chat(page)
            ready = f"the {'chat' if site.application else 'model'} was ready"
        if thrown:
            raise LoadError(f"the page's JavaScript failed: {thrown[0]}; open it, and look at the browser's console")
        return f"{ready} in {time.monotonic() - start:.1f} s."

    with hosted(app) as url:
        yield f"First visit: {visit(url)}"
        if not site.application and any(pack.generates for pack in site.packs):
            yield f"Answer: {_ask(page)!r}"
        if warning := page.evaluate(_KEEP_SITE):
            raise _page_error(warning)
    yield f"Second visit, with the server gone: {visit(url)}"


def _start_script(page: "Page") -> str:
    """Starts the script but calls none of its functions, since only their author knows the arguments."""
    outcome = page.evaluate(_START_SCRIPT)
    if "message" in outcome:
        raise _page_error(outcome["message"])
    return f"the script exposed {', '.join(function['name'] for function in outcome['functions'])}"


def _wait_for_chat(page: "Page") -> None:
    while True:
        page.wait_for_selector("body:is([data-state=ready], [data-state=asking], [data-state=failed])")
        if page.get_by_role("alert").count():
            raise _page_error(page.get_by_role("alert").first.inner_text())
        if page.get_attribute("body", "data-state") != "asking":
            return
        page.click("#agree")


def _ask(page: "Page") -> str:
    page.get_by_label("Message", exact=True).fill(_QUESTION)
    page.get_by_role("button", name="Send", exact=True).click()
    _wait_for_chat(page)
    return page.get_by_role("log").locator(".content").last.inner_text()


def _page_error(text: str) -> LoadError:
    return LoadError(f"the page says: {text.removesuffix('.')}")
