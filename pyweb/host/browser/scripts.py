"""The JavaScript that the browser host needs, found through the `pywebSite` that static/worker.js leaves for it."""

from typing import Any

import js

from pyweb.errors import Unsupported


def site() -> Any:
    """The URLs `root` and `tokenizers`, and `importModule`, since Python cannot say `import()` without eval."""
    if not hasattr(js, "pywebSite"):
        raise Unsupported("This page was not started by pyweb; open the one that `pyweb serve` prints.")
    return js.pywebSite


async def import_script(name: str) -> Any:
    """The ES module static/`name`."""
    return await site().importModule(site().root + name)
