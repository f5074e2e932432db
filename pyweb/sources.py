"""From what a caller names (a Hub id, a folder, a URL) to an open pack."""

import asyncio
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from pathlib import Path

from pyweb import host
from pyweb.errors import BadArgument, LoadError
from pyweb.host.protocols import Folder
from pyweb.models import wanted_tensors
from pyweb.results import Progress, no_progress
from pyweb.weights.manifest import MANIFEST, is_manifest
from pyweb.weights.naming import QUANTS, check_quant, is_hub_id, is_url
from pyweb.weights.pack import Pack
from pyweb.weights.parsing import json_object

HUB = "https://huggingface.co"
CLEANUP_SECONDS = 2.0
"""How long a cancelled conversion gets to remove its draft."""

Source = str | os.PathLike[str]


async def open_pack(source: Source, quant: str = "auto", progress: Progress = no_progress) -> Pack:
    """Natively, the pack is on the disk afterwards: converted or downloaded into the cache, if it had to be."""
    named = _checked(source, quant)
    if host.IN_BROWSER:
        pack = await Pack.open(await _find_from_browser(str(named)))
        check_quant(quant, pack.quant, str(named))
        return pack

    def work(report: Progress) -> Path:
        from pyweb.weights.store import cached_pack

        return cached_pack(named, quant, wanted_tensors, report)

    return await Pack.open(host.open_folder(str(await _in_thread(work, progress))))


async def save_pack(
    source: Source,
    out: Path,
    quant: str = "auto",
    progress: Progress = no_progress,
    calibration_texts: Sequence[str] = (),
) -> Pack:
    """Writes a pack to `out`, which must be new, empty or an older pack. Natively only."""
    from pyweb.calibration.calibrator import Calibrator
    from pyweb.weights.store import write_pack

    named = _checked(source, quant)
    if calibration_texts and quant not in ("auto", "q4tp"):
        raise BadArgument(f"Calibration makes q4tp, not {quant}. Leave out --quant or --calibrate.")
    calibrate = partial(Calibrator, calibration_texts) if calibration_texts else None
    path = await _in_thread(lambda report: write_pack(named, out, quant, wanted_tensors, report, calibrate), progress)
    return await Pack.open(host.open_folder(str(path)))


def _checked(source: object, quant: str) -> str | Path:
    if quant not in QUANTS:
        raise BadArgument(f"quant must be one of {', '.join(QUANTS)}, not {quant!r}.")
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str) or not text.strip() or any(character < " " for character in text):
        raise BadArgument(f"A model is named by a Hub id, a folder or a URL, not by {source!r}.")
    return text if isinstance(source, str) else Path(text)


async def _find_from_browser(source: str) -> Folder:
    site = {} if is_url(source) else await _site_packs()
    if source in site:
        return host.open_folder(site[source])
    # `owner/model` could be a relative URL too.
    for location in [source, f"{HUB}/{source}/resolve/main/"] if is_hub_id(source) else [source]:
        folder = host.open_folder(location)
        try:
            if is_manifest((await folder.fetch(MANIFEST)).read()):
                return folder
            reason = f"the {MANIFEST} at {folder.location} is not a pack's"
        except LoadError as error:
            reason = str(error).rstrip(".")
    offer = f", or load one of this site's: {', '.join(site)}" if site else ""
    raise LoadError(
        f"No pack was found for {source} ({reason}). A browser loads only packs: make one with `pyweb convert`{offer}."
    )


async def _site_packs() -> dict[str, str]:
    """Each pack's URL by its name. Somebody else's site has no such list."""
    try:
        listed = json_object((await host.open_folder(".").fetch("site.json")).read(), "site.json")
        return {name: pack["url"] for pack in listed["packs"] for name in (pack["name"], *pack.get("aliases", ()))}
    except (LoadError, AttributeError, KeyError, TypeError):
        return {}


class _Abandoned(BaseException):
    """Unwinds a thread whose result nobody waits for. No `except Exception` on the way may stop it."""


async def _in_thread(work: Callable[[Progress], Path], progress: Progress) -> Path:
    """Runs `work` off the event loop, but calls `progress` on it. Cancelling stops the work at its next report."""
    loop = asyncio.get_running_loop()
    reports: asyncio.Queue[tuple[str, int, int] | None] = asyncio.Queue()
    outcome: Future[Path] = Future()
    abandoned = threading.Event()

    def send(report: tuple[str, int, int] | None) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(reports.put_nowait, report)

    def relay(stage: str, done: int, total: int, /) -> None:
        if abandoned.is_set():
            raise _Abandoned
        send((stage, done, total))

    def run() -> None:
        try:
            outcome.set_result(work(relay))
        except BaseException as error:
            outcome.set_exception(error)
        send(None)

    # Not the loop's executor, which would hold Ctrl-C up for as long as a stalled download lasts.
    thread = threading.Thread(target=run, name="pyweb-convert", daemon=True)
    thread.start()
    try:
        while report := await reports.get():
            progress(*report)
    except BaseException:
        abandoned.set()
        await asyncio.to_thread(thread.join, CLEANUP_SECONDS)
        raise
    return outcome.result()
