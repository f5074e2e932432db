"""Imports the browser host's JavaScript: from the site if pyweb serves it, and otherwise from pyweb's wheel."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urljoin

import js
from pyodide.code import run_js
from pyodide.ffi import JsException, to_js

from pyweb.errors import LoadError, Unsupported
from pyweb.host.resources import STATIC

_SIBLING_IMPORT = re.compile(r'(?<=from ")\./([\w.-]+\.js)(?=";)')


@dataclass(frozen=True)
class SiteUrls:
    root: str
    """The base of relative URLs."""
    tokenizers: str | None
    """The URL of the tokenizer's library. Only our own site has one."""


def site() -> SiteUrls:
    if is_our_site():
        return SiteUrls(js.pywebSite.root, js.pywebSite.tokenizers)
    if not hasattr(js, "location"):
        raise Unsupported("this Pyodide is not in a browser; run it in one, or use pyweb from CPython")
    # In a worker made from a blob URL, only the page's origin can be the base of relative URLs.
    return SiteUrls(urljoin(js.location.href.removeprefix("blob:"), "."), None)


def site_storage() -> Path:
    """The folder that static/app/saved-files.js keeps in the browser's storage."""
    if not hasattr(js, "pywebStorage"):
        raise Unsupported("only a script's own page keeps files; run this with `pyweb serve --script`")
    if problem := js.pywebStorage.problem:
        raise LoadError(problem)
    return Path(js.pywebStorage.path)


async def import_script(name: str) -> Any:
    """The ES module static/`name`."""
    return await import_url(site().root + name if is_our_site() else _packaged_url(name))


async def import_url(url: str) -> Any:
    if is_our_site():
        # Python cannot say `import()` without eval, which our site forbids.
        return await js.pywebSite.importModule(url)
    try:
        return await run_js("(url) => import(url)")(url)
    except JsException as error:
        raise Unsupported(
            f"this page would not run pyweb's JavaScript ({' '.join(error.message.split()):.200}); "
            "if it has a content security policy, that must allow 'unsafe-eval' and blob: scripts"
        ) from None


@functools.cache
def module_url(source: str) -> str:
    """A blob URL for a module. The same source keeps its URL, so the browser runs it only once."""
    return str(js.URL.createObjectURL(js.Blob.new(to_js([source]), type="text/javascript")))


@functools.cache
def _packaged_url(name: str) -> str:
    source = (STATIC / name).read_text(encoding="utf-8")
    # A blob URL cannot be the base of a relative import, so each sibling gets a blob URL of its own.
    source = _SIBLING_IMPORT.sub(lambda match: _packaged_url(match[1]), source)
    return module_url(source.replace("import.meta.url", json.dumps(site().root + name)))


def is_our_site() -> bool:
    return hasattr(js, "pywebSite")  # set by static/python.js
