"""`load`: finds or makes a source's pack, builds its network, and starts an engine for it."""

import asyncio
import logging
import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from pyweb import host, models
from pyweb.engine.engine import Engine
from pyweb.engine.probes import probes_for
from pyweb.engine.settings import checked_progress, default_sampling, whole_number
from pyweb.engine.vision import Vision
from pyweb.errors import BadArgument, Unsupported
from pyweb.host.protocols import Device
from pyweb.model import Model
from pyweb.nn import wgsl
from pyweb.nn.ops.attention import KV_CACHE_TYPES
from pyweb.results import Progress, no_progress
from pyweb.tab.address import CONVERTED
from pyweb.text.tokenizer import Tokenizer
from pyweb.weights.pack import Pack
from pyweb.weights.parsing import is_inner_path
from pyweb.weights.source import QUANTS, Origin, check_quant, is_url

if TYPE_CHECKING:
    from pyweb.weights.convert import Calibrate

_LOG = logging.getLogger("pyweb")

Source = str | os.PathLike[str]
Picked = Any
"""In a browser, a `File`, `FileList` or `FileSystemHandle` of JavaScript's, a `pyweb.File`, or a list of files."""

listeners: list[Callable[[str, str, int, int], object]] = []
"""Each is told the source and the progress of every load, and last the stage "done". A script's page listens."""
shared_models: dict[object, Model] = {}
_shared_locks: weakref.WeakValueDictionary[object, asyncio.Lock] = weakref.WeakValueDictionary()


class _Parts(NamedTuple):
    """The parts of a model that can be made before the device is open."""

    pack: Pack
    network: models.Network
    blueprint: models.Blueprint
    tokenizer: Tokenizer


async def load(
    source: Source | Picked | None = None,
    *,
    adapter: Source | None = None,
    revision: str | None = None,
    quant: str = "auto",
    device: str = "auto",
    context: int | None = None,
    attention: str = "dense",
    kv_cache: str = "f16",
    exact: bool = False,
    kv_cache_tokens: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Loads a model onto a device. The first load of a checkpoint converts it, and later ones use the cached result.

    Args:
        source: A Hub id, a checkpoint's folder, a GGUF file, or a pack's folder or URL. In a browser, the folder or
            file is at a URL, or is one that the visitor picked.
        adapter: The folder or Hub id of a LoRA adapter to merge into the checkpoint. Alone, it finds its own base.
        revision: The commit, tag or branch of a source on the Hub.
        quant: The weight format that a checkpoint is converted to: "q4tp", "q8", "f16", or "auto" to go by its size.
        device: "gpu" for any WebGPU adapter, "cpu" for NumPy (natively only), or "auto" for a hardware GPU if there
            is one and otherwise the CPU.
        context: The most tokens in a prompt and its answer. The default is the model's own limit, up to 8,192.
        attention: "dense", or "dash" for sparse attention with the pack's routers.
        kv_cache: "f16", or "q8" to round the keys and values further, so that they take half the GPU memory.
        exact: Never round activations. Otherwise a GPU that gains by it rounds them where the weights are quantized:
            to 8 bits for prompts and large batches, and to 16 for a single token.
        kv_cache_tokens: The most tokens that the KV cache holds, over all requests. The default, and the least, is
            one full context. More lets more long requests run at once, and keeps more conversations cached.
        progress: Called with `stage, done, total` while the model loads.
    """
    context = check_options(context, attention, device, kv_cache)
    _check_choice("exact", exact, False, True)
    budget = 0 if kv_cache_tokens is None else whole_number("kv_cache_tokens", kv_cache_tokens, least=1)
    own_progress = checked_progress(progress)
    tell_listeners = partial(_tell_listeners, "your files" if _is_picked(source) else str(source or adapter))

    def report(stage: str, done: int, total: int) -> None:
        tell_listeners(stage, done, total)
        own_progress(stage, done, total)

    async def read() -> _Parts:
        pack = await open_pack(source, quant, report, adapter, revision)
        parts = await _parts(pack, context, attention, kv_cache, budget)
        await wgsl.parse_while_waiting(opening)
        return parts

    # The driver starts while the files are read. If there is no GPU, that error cancels the download.
    opening, reading = asyncio.ensure_future(host.open_device(device)), asyncio.ensure_future(read())
    try:
        await asyncio.wait([opening, reading], return_when=asyncio.FIRST_EXCEPTION)
        opened, parts = await opening, await reading
        if device == "auto" and opened.capabilities.kind == "cpu":
            _LOG.warning("No GPU found, so the model runs on the CPU; for speed, %s.", host.DRIVER_ADVICE)
        model = await _start(parts, opened, report, exact)
        model._engine.start_warm_up(default_sampling(parts.pack.generation_config))
        return model
    except BaseException:
        reading.cancel()
        outcome, _ = await asyncio.gather(opening, reading, return_exceptions=True)
        if not isinstance(outcome, BaseException):
            outcome.close()
        raise
    finally:
        tell_listeners("done", 1, 1)


async def shared(source: Source | None = None, *, progress: Progress | None = None, **options: Any) -> Model:
    """`load`, once for all callers: those who give the same source and options get the same model. Do not close it.

    A load that fails or is cancelled is tried again by the next caller, and so is a model that was closed.
    """
    if _is_picked(source):
        raise BadArgument("files that were picked have no name to share a model by; give them to `load`")
    # A model runs on one event loop at a time, so each thread and each forked process has its own.
    key = os.getpid(), threading.get_ident(), str(source), repr(sorted(options.items()))
    async with _shared_locks.setdefault((asyncio.get_running_loop(), key), asyncio.Lock()):
        if key not in shared_models or shared_models[key].closed:
            shared_models[key] = await load(source, progress=progress, **options)
        return shared_models[key]


async def load_pack(
    pack: Pack,
    device: Device,
    context: int | None = None,
    attention: str = "dense",
    kv_cache_tokens: int = 0,
    kv_cache: str = "f16",
) -> Model:
    """`load` for tools and tests, which open the pack and the device themselves."""
    return await _start(await _parts(pack, context, attention, kv_cache, kv_cache_tokens), device, no_progress)


def check_options(context: object, attention: object, device: object = "auto", kv_cache: object = "f16") -> int | None:
    """Refuses bad options before anything is downloaded, and returns the context."""
    _check_choice("device", device, "auto", "gpu", "cpu")
    _check_choice("attention", attention, "dense", "dash")
    _check_choice("kv_cache", kv_cache, *KV_CACHE_TYPES)
    return None if context is None else whole_number("context", context, least=2)


def build_network(
    pack: Pack, context: int | None, attention: str, kv_cache: str = "f16", kv_cache_tokens: int = 0
) -> tuple[models.Network, models.Blueprint]:
    dash = pack.dash if attention == "dash" else None
    if attention == "dash" and pack.pooling:
        raise Unsupported(f"{pack.name} is an embedding model, which attends densely; leave attention out")
    if attention == "dash" and pack.transcribes:
        raise Unsupported(f"{pack.name} is a speech model, which attends densely; leave attention out")
    if attention == "dash" and dash is None:
        raise Unsupported(
            f"{pack.name} has no DASH routers; give its pack some with `pyweb fit-router`, or attend densely"
        )
    network, blueprint = models.build(
        pack.config, context, dash=dash, slots=kv_cache_tokens, pooling=pack.pooling, kv_cache=kv_cache
    )
    if 0 < kv_cache_tokens < blueprint.context:
        raise BadArgument(
            f"kv_cache_tokens is {kv_cache_tokens}, and one request may need the whole context of {blueprint.context}; "
            "raise it, or lower the context"
        )
    return network, blueprint


async def open_tokenizer(pack: Pack) -> Tokenizer:
    location = pack.folder.location
    site = location if is_url(location) and not location.startswith(CONVERTED) else ""
    return Tokenizer(await host.open_tokenizer(await pack.tokenizer_definition(), site))


def _check_choice(name: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise BadArgument(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r:.60}")


async def _parts(pack: Pack, context: int | None, attention: str, kv_cache: str, kv_cache_tokens: int) -> _Parts:
    return _Parts(pack, *build_network(pack, context, attention, kv_cache, kv_cache_tokens), await open_tokenizer(pack))


async def _start(parts: _Parts, device: Device, progress: Progress, exact: bool = False) -> Model:
    pack, network, blueprint, tokenizer = parts
    try:
        weights, probes = pack.on(device), tuple(probes_for(blueprint, pack.tensors))
        engine = await Engine.start(device, network, blueprint, weights, tokenizer.size, progress, exact, probes)
    except BaseException:
        await host.stop_downloads(pack.folder)
        raise
    if pack.sees:
        engine.vision = Vision(engine.workspace, pack, partial(_tell_listeners, f"{pack.name}'s vision tower"))
    return Model(pack, blueprint, tokenizer, engine)


def _tell_listeners(source: str, stage: str, done: int, total: int) -> None:
    for listener in listeners:
        listener(source, stage, done, total)


async def open_pack(
    source: Source | Picked | None,
    quant: str = "auto",
    progress: Progress = no_progress,
    adapter: Source | None = None,
    revision: str | None = None,
) -> Pack:
    """The pack for a source. Natively it is first converted or downloaded into the cache, if it is not there yet."""
    if host.IN_BROWSER:
        pack = await _open_in_browser(source, quant, adapter, revision)
        check_quant(quant, pack.quant, pack.name)
        return pack
    origin = _checked(source, quant, adapter, revision)

    def work(report: Progress) -> Path:
        from pyweb.weights.resolve import cached_pack  # Native only, and slow to import.

        return cached_pack(origin, quant, models.wanted_tensors, report)

    return await _open_written(work, progress)


async def save_pack(
    source: Source,
    out: Path,
    quant: str = "auto",
    progress: Progress = no_progress,
    calibrate: "Calibrate | None" = None,
    adapter: Source | None = None,
    revision: str | None = None,
) -> Pack:
    """Writes a pack to `out`, which must be new, empty or an older pack. Natively only."""
    from pyweb.weights.resolve import write_pack

    origin = _checked(source, quant, adapter, revision)
    if calibrate and quant not in ("auto", "q4tp"):
        raise BadArgument(f"calibration makes q4tp, not {quant}; leave out --quant or --calibrate")
    return await _open_written(
        lambda report: write_pack(origin, out, quant, models.wanted_tensors, report, calibrate), progress
    )


async def _open_written(write: Callable[[Progress], Path], progress: Progress) -> Pack:
    from pyweb.host.native.worker import run_in_thread

    return await Pack.open(host.open_folder(str(await run_in_thread(write, progress))))


def _checked(source: object, quant: str, adapter: object, revision: object) -> Origin:
    _check_choice("quant", quant, *QUANTS)
    if not (revision is None or (isinstance(revision, str) and is_inner_path(revision))):
        raise BadArgument(f"revision must name a commit, tag or branch, not {revision!r:.60}")
    adapted = None if adapter is None else _checked_name(adapter, "an adapter")
    return Origin(_checked_name(adapted if source is None else source, "a model"), adapted, revision)


def _checked_name(source: object, kind: str) -> str | Path:
    text = os.fspath(source) if isinstance(source, os.PathLike) else source
    if not isinstance(text, str) or not text.strip() or any(character < " " for character in text):
        raise BadArgument(f"{kind} is named by a Hub id, a folder or a URL, not by {source!r}")
    return text if isinstance(source, str) else Path(text)


def _is_picked(source: object) -> bool:
    return host.IN_BROWSER and not isinstance(source, str | os.PathLike | None)


async def _open_in_browser(source: object, quant: str, adapter: object, revision: str | None) -> Pack:
    from pyweb.tab import resolve  # It needs Pyodide.

    if _is_picked(source):
        _check_choice("quant", quant, *QUANTS)
        if adapter or revision:
            raise BadArgument("files that were picked take no adapter or revision; leave those out")
        return await resolve.open_picked(source, quant)
    return await resolve.open_named(_checked(source, quant, adapter, revision), quant)
