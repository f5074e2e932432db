"""Devices, files and tokenizers, each behind one interface with a native and a browser implementation."""

import asyncio
import os
import sys
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import BinaryIO

from pyweb.host import pillow
from pyweb.host.image_files import Size
from pyweb.host.protocols import Blob, Device, Folder, MemoryBlob, TokenizerBinding

IN_BROWSER: bool = sys.platform == "emscripten"
DRIVER_ADVICE = (
    "install your GPU's Vulkan driver (Debian: mesa-vulkan-drivers)"
    if sys.platform == "linux"
    else "update your GPU's driver"
)


async def open_device(choice: str, *, features: bool = True) -> Device:
    """Opens `auto`, `gpu` or `cpu`. Without `features`, a GPU keeps to WebGPU's default limits and features."""
    if IN_BROWSER:
        from pyweb.host.browser.device import open_browser_device

        return await open_browser_device(choice, features)
    from pyweb.host.native.adapters import open_native_device

    return await open_native_device(choice, features)


def background_compilers() -> int:
    """How many shaders may compile at once without holding up the GPU's work or the rest of the computer."""
    if IN_BROWSER:
        from js import navigator

        # Firefox compiles on the thread that submits, so a request's steps wait for every compilation that has begun.
        cores = navigator.hardwareConcurrency if "Chrome/" in navigator.userAgent else 1
    else:
        cores = os.cpu_count() or 1
    return min(max(cores // 2, 1), 8)


def open_folder(location: str) -> Folder:
    """A folder's URL or, natively, its path."""
    if IN_BROWSER:
        from pyweb.host.browser.fetch import UrlFolder

        return UrlFolder(location)
    from pyweb.host.native.files import native_folder

    return native_folder(location)


async def stop_downloads(folder: Folder) -> None:
    """Ends a browser's downloads from a pack, which run ahead of the reads. Natively nothing runs ahead."""
    if IN_BROWSER:
        from pyweb.host.browser.fetch import stop_downloads

        await stop_downloads(folder.location)


def storage_folder() -> Path:
    """The folder whose files outlast this run of the script."""
    if IN_BROWSER:
        from pyweb.host.browser.scripts import site_storage

        return site_storage()
    from pyweb.host.native.files import script_storage

    return script_storage()


async def remember(key: str, text: str) -> None:
    """Keeps a small result that can be worked out again, so a lack of room for it is no error."""
    if IN_BROWSER:
        from pyweb.host.browser.scripts import import_script

        await (await import_script("storage.js")).remember(key, text)
    else:
        from pyweb.host.native.files import write_note

        write_note(key, text)


async def recall(key: str) -> str:
    """What `remember` kept, or an empty text."""
    if IN_BROWSER:
        from pyweb.host.browser.scripts import import_script

        return str(await (await import_script("storage.js")).recall(key))
    from pyweb.host.native.files import read_note

    return read_note(key)


async def open_tokenizer(definition: Blob, pack_location: str = "") -> TokenizerBinding:
    """Loads a `tokenizer.json`. A browser may need the library from the site where its pack is."""
    if IN_BROWSER:
        from pyweb.host.browser.tokenizer import open_browser_tokenizer

        return await open_browser_tokenizer(definition, pack_location)
    from pyweb.host.native.tokenizer import NativeTokenizer

    return NativeTokenizer(definition)


def measure_image(data: bytes) -> Size:
    """The size of an image file when it is upright, from its header alone. One that is too large is refused."""
    if IN_BROWSER:
        from pyweb.host.browser.images import measure

        return measure(data)
    return pillow.measure(data)


async def decode_image(data: bytes) -> Blob:
    """The pixels of a file that `measure_image` has passed: upright, over white, and four bytes each."""
    if IN_BROWSER:
        from pyweb.host.browser.images import decode

        return await decode(data)
    return as_blob(await asyncio.to_thread(pillow.decode, data))


def as_blob(data: bytes) -> Blob:
    if IN_BROWSER:
        from pyweb.host.browser import images

        return images.as_blob(data)
    return MemoryBlob(memoryview(data))


def decode_audio(file: BinaryIO) -> AsyncGenerator[tuple[bytes, int], None]:
    """Yields blocks of f32 samples at `SAMPLE_RATE`, each with how many samples the file says that it has in all."""
    if IN_BROWSER:
        from pyweb.host.browser import audio as browser

        return browser.decode_audio(file)
    from pyweb.host.native import audio as native

    return native.decode_audio(file)
