"""`load`: from a source to a model on a device."""

import asyncio
import logging
from typing import NamedTuple

from pyweb import host, models
from pyweb.engine.engine import Engine
from pyweb.errors import BadArgument, Unsupported
from pyweb.host.protocols import Device
from pyweb.model import Model
from pyweb.results import Progress, no_progress
from pyweb.settings import whole_number
from pyweb.sources import Source, open_pack
from pyweb.text.tokenizer import Tokenizer
from pyweb.weights.pack import Pack

_LOG = logging.getLogger("pyweb")


class _Parts(NamedTuple):
    """All of a model that needs no device."""

    pack: Pack
    network: models.Network
    blueprint: models.Blueprint
    tokenizer: Tokenizer


async def load(
    source: Source,
    *,
    quant: str = "auto",
    device: str = "auto",
    context: int | None = None,
    attention: str = "dense",
    progress: Progress | None = None,
) -> Model:
    """Loads a Hub id, a checkpoint folder, a GGUF file, or a pack's folder or URL. Converting is done once."""
    _check_choice("device", device, "auto", "gpu", "cpu")
    context = check_options(context, attention)
    if progress is not None and not callable(progress):
        raise BadArgument(f"progress must be a function of stage, done and total, not {progress!r:.60}")
    progress = progress or no_progress

    async def read() -> _Parts:
        return await _parts(await open_pack(source, quant, progress), context, attention)

    # The driver starts while the files are read. A GPU that is required and missing ends a download early.
    opening, reading = asyncio.ensure_future(host.open_device(device)), asyncio.ensure_future(read())
    try:
        await asyncio.wait([opening, reading], return_when=asyncio.FIRST_EXCEPTION)
        opened, parts = await opening, await reading
        if device == "auto" and opened.capabilities.kind == "cpu":
            _LOG.warning("No GPU found, so the model runs on the CPU; for speed, %s.", host.DRIVER_ADVICE)
        return await _start(parts, opened, progress)
    except BaseException:
        reading.cancel()
        outcome, _ = await asyncio.gather(opening, reading, return_exceptions=True)
        if not isinstance(outcome, BaseException):
            outcome.close()
        raise


async def load_pack(pack: Pack, device: Device, context: int | None = None, attention: str = "dense") -> Model:
    """For tools and tests, which open the device themselves."""
    return await _start(await _parts(pack, context, attention), device, no_progress)


def check_options(context: object, attention: object) -> int | None:
    """What can be refused before any download. It returns the context."""
    _check_choice("attention", attention, "dense", "dash")
    return None if context is None else whole_number("context", context, least=2)


def build_network(pack: Pack, context: int | None, attention: str) -> tuple[models.Network, models.Blueprint]:
    dash = pack.dash if attention == "dash" else None
    if attention == "dash" and pack.pooling:
        raise Unsupported(f"{pack.name} is an embedding model, which attends densely; leave attention out")
    if attention == "dash" and dash is None:
        raise Unsupported(
            f"{pack.name} has no DASH routers; give its pack some with `pyweb fit-router`, or attend densely"
        )
    return models.build(pack.config, context, pack.pooling is not None, dash)


async def open_tokenizer(pack: Pack) -> Tokenizer:
    return Tokenizer(await host.open_tokenizer(await pack.tokenizer_definition(), pack.folder.location))


def _check_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise BadArgument(f"{name} must be one of {', '.join(choices)}, not {value!r:.60}")


async def _parts(pack: Pack, context: int | None, attention: str) -> _Parts:
    return _Parts(pack, *build_network(pack, context, attention), await open_tokenizer(pack))


async def _start(parts: _Parts, device: Device, progress: Progress) -> Model:
    pack, network, blueprint, tokenizer = parts
    engine = await Engine.start(device, network, blueprint, pack, tokenizer.size, progress)
    return Model(pack, blueprint, tokenizer, engine)
