import shutil

import pytest
from filelock import FileLock
from playwright.sync_api import expect, sync_playwright

from pyweb.server.runtime import fetch_runtime
from tests.browser.bytecode import precompile_into
from tests.browser.scripted import tiny_site
from tests.chromium import CHROMIUM_FLAGS, chromium_path
from tests.support import ROOT

# Playwright's five seconds are too few for a write to the disk on a busy machine.
expect.set_options(timeout=30_000)


# Module scope at most: while Playwright is open, no other event loop can run on this thread.
@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=chromium_path(), args=CHROMIUM_FLAGS)
        yield chromium
        chromium.close()


@pytest.fixture(scope="module", autouse=True)
def precompiled_runtime(request):
    """The test of `serve --check` in tests/server runs the runtime as it is downloaded."""
    runtime, kept = fetch_runtime(), ROOT / ".pytest_cache" / "runtime"
    with FileLock(kept / "lock"):
        made = next(kept.glob(f"{runtime.name}-pyc-*"), None) or precompile_into(
            kept, request.getfixturevalue("browser")
        )
    copy = shutil.copytree(made, runtime.with_name(made.name))
    yield
    shutil.rmtree(copy)


@pytest.fixture(scope="module")
def url():
    with tiny_site() as url:
        yield url


@pytest.fixture
def page(browser):
    with browser.new_context() as context:
        yield context.new_page()
