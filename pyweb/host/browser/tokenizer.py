"""Hugging Face's JavaScript tokenizer. A vocabulary of many megabytes never enters the Python heap."""

from collections.abc import Sequence
from typing import Any

from pyodide.ffi import JsException, to_js

from pyweb.errors import LoadError
from pyweb.host.browser.scripts import import_script, site
from pyweb.host.protocols import Blob


class BrowserTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @property
    def size(self) -> int:
        return int(self._tokenizer.size)

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special).to_py())

    def decode(self, ids: Sequence[int], *, skip_special: bool) -> str:
        return str(self._tokenizer.decode(to_js([int(token) for token in ids]), skip_special))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.tokenId(token)
        return found


async def open_browser_tokenizer(definition: Blob) -> BrowserTokenizer:
    script = await import_script("tokenizer.js")
    library = await site().importModule(site().tokenizers)
    try:
        return BrowserTokenizer(script.openTokenizer(library, definition.handle))
    except JsException as error:
        raise LoadError(f"Cannot read tokenizer.json: {error.message}; convert the model again.") from None
