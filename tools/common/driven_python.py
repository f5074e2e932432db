"""A site's Pyodide in a page that Playwright drives, for running one piece of Python after another."""

import json
from typing import Any

from playwright.sync_api import Page

_START = """async () => {
  const { readSite, startPython } = await import(new URL("python.js", location).href);
  window.pyodide = await startPython(await readSite());
}"""


class Python:
    """Pyodide with pyweb installed, in a blank page of the site at `url`. No model is loaded."""

    def __init__(self, page: Page, url: str) -> None:
        self.page = page
        page.goto(url + "site.json")
        page.evaluate(_START)

    def run(self, code: str, **values: object) -> Any:
        """Runs `code` with `values` as globals, and returns what it leaves in `result`."""
        program = f"import json\nglobals().update(json.loads({json.dumps(values)!r}))\n{code}\njson.dumps(result)"
        return json.loads(self.page.evaluate("program => pyodide.runPythonAsync(program)", program))
