"""Hugging Face's JavaScript tokenizer. A `tokenizer.json` of many megabytes never enters the Python heap."""

import json
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any
from urllib.parse import urljoin

from pyodide.ffi import JsException, to_js

from pyweb.errors import LoadError
from pyweb.host.browser import tokenizer_pin as pin
from pyweb.host.browser.scripts import import_script, import_url, module_url, site
from pyweb.host.protocols import Blob, Vocabulary

_checked_library: list[str] = []
"""The blob URL of the tokenizer's library, once it has been fetched and its hash checked."""


class BrowserTokenizer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    @property
    def size(self) -> int:
        return int(self._tokenizer.size)

    def encode(self, text: str, *, add_special: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special).to_py())

    def encode_batch(self, texts: Sequence[str], *, add_special: bool) -> list[list[int]]:
        ids: list[list[int]] = json.loads(self._tokenizer.encodeBatch(json.dumps(texts), add_special))
        return ids

    def encode_pair(self, first: str, second: str) -> tuple[list[int], list[int]]:
        ids, types = self._tokenizer.encodePair(first, second).to_py()
        return ids, types

    def decode(self, ids: Sequence[int], *, skip_special: bool) -> str:
        return str(self._tokenizer.decode(to_js([int(token) for token in ids]), skip_special))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._tokenizer.tokenId(token)
        return found

    def vocabulary(self) -> Vocabulary:
        flat = self._tokenizer.vocabulary()
        text = flat.text.to_bytes()
        tokens = [text[start:stop].decode() for start, stop in pairwise(flat.offsets.to_py().tolist())]
        return Vocabulary(tokens, frozenset(flat.special.to_py()))

    def decoder(self) -> dict[str, Any] | None:
        section: dict[str, Any] | None = json.loads(self._tokenizer.decoder)
        return section

    def added_tokens(self) -> list[tuple[int, str, bool]]:
        return sorted(map(tuple, json.loads(self._tokenizer.addedTokens)))

    def escaping_encoder(self, tokens: Sequence[str], mark: str) -> Callable[[str], list[int]]:
        encode = self._tokenizer.escapingEncoder(to_js(list(tokens)), mark)
        return lambda text: list(encode(text).to_py())


async def open_browser_tokenizer(definition: Blob, pack_url: str) -> BrowserTokenizer:
    script = await import_script("tokenizer.js")
    library = await import_url(site().tokenizers or await _fetch_library(pack_url))
    try:
        return BrowserTokenizer(script.openTokenizer(library, definition.handle))
    except JsException as error:
        raise LoadError(f"cannot read tokenizer.json ({error.message}); convert the model again") from None


async def _fetch_library(pack_url: str) -> str:
    """Fetches the library for a page that pyweb does not serve, from the pack's site or else the CDN."""
    if not _checked_library:
        script = await import_script("download.js")
        causes = []
        beside = [urljoin(pack_url, f"../{pin.BESIDE_PACKS}")] if pack_url else []
        for url in (*beside, f"{pin.CDN}/{pin.PACKAGE}@{pin.VERSION}/{pin.FILE}"):
            try:
                source = await script.download(url, sha256=pin.SHA256)
            except JsException as error:
                causes.append(error.message.partition("; ")[0])
            else:
                _checked_library.append(module_url(source.to_bytes().decode()))
                break
        else:
            raise LoadError(
                f"the tokenizer's script is out of reach ({', and '.join(causes)}); "
                "load a pack from a site made by this version's `pyweb export` or `pyweb serve`"
            )
    return _checked_library[0]
