import pytest
from playwright.sync_api import expect, sync_playwright

from tests.browser.scripted import tiny_site
from tests.chromium import CHROMIUM_FLAGS, chromium_path

# Playwright's five seconds are too few for a write to the disk on a busy machine.
expect.set_options(timeout=30_000)


# Module scope at most: while Playwright is open, no other event loop can run on this thread.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=chromium_path(), args=CHROMIUM_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture(scope="module")
def url():
    with tiny_site() as url:
        yield url


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()
