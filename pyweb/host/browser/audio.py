"""Decodes audio with the browser's own decoder, through static/pyweb-audio.js."""

from collections.abc import AsyncGenerator
from typing import BinaryIO

import js
from pyodide.ffi import JsException, to_js

from pyweb.errors import Unsupported
from pyweb.host.browser.scripts import import_script, is_our_site
from pyweb.host.protocols import SAMPLE_RATE, Undecodable

_BLOCK = 10 * SAMPLE_RATE


async def decode_audio(file: BinaryIO) -> AsyncGenerator[tuple[bytes, int], None]:
    """The samples stay in JavaScript, and enter the Python heap a block at a time."""
    on_main_thread = hasattr(js, "OfflineAudioContext")
    if not (on_main_thread or is_our_site()):
        cause = "a browser decodes audio only on a page's main thread, which this worker cannot reach"
        raise Unsupported(f"{cause}; give float32 samples at 16 kHz")
    module = await import_script("pyweb-audio.js")
    try:
        samples = await (module.decode if on_main_thread else module.decodeInPage)(to_js(file.read()), SAMPLE_RATE)
    except JsException as error:
        raise Undecodable(error.message.rstrip(".")) from None
    for first in range(0, samples.length, _BLOCK):
        yield samples.subarray(first, first + _BLOCK).to_bytes(), samples.length
