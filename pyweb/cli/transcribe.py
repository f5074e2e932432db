import asyncio
from contextlib import aclosing
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import pyweb.sync
from pyweb.audio.source import Recording
from pyweb.audio.subtitles import WRITERS
from pyweb.cli import options
from pyweb.cli.terminal import print_json, printable, progress_bars
from pyweb.model import DEFAULT_SPEECH_MODEL


class OutputFormat(StrEnum):
    text = "text"
    json = "json"
    srt = "srt"
    vtt = "vtt"


def transcribe(
    file: Annotated[Path, typer.Argument(help="A recording: WAV, FLAC, MP3, Ogg, M4A or WebM.")],
    model: options.ModelOption = DEFAULT_SPEECH_MODEL,
    adapter: options.AdapterOption = None,
    revision: options.RevisionOption = None,
    quant: options.QuantOption = "auto",
    device: options.DeviceOption = "auto",
    kv_cache: options.KvCacheOption = "f16",
    exact: options.ExactOption = False,
    language: Annotated[str | None, typer.Option(help="The spoken language's code.", show_default="detected")] = None,
    translate: Annotated[bool, typer.Option("--translate", help="Write English, whatever is spoken.")] = False,
    prompt: Annotated[str | None, typer.Option(help="Text whose spellings to follow, such as names.")] = None,
    temperature: Annotated[float, typer.Option(min=0, max=1, help="0 takes the likeliest token.")] = 0.0,
    format: Annotated[OutputFormat, typer.Option(help="What to print.")] = OutputFormat.text,
    as_json: options.JsonOption = False,
) -> None:
    """Print what is said in a recording, as text or as subtitles."""
    asyncio.run(_check(file))
    chosen = options.LoadOptions(model, adapter, revision, quant, device, None, "dense", kv_cache, exact)
    with progress_bars() as progress, pyweb.sync.load(**chosen._asdict(), progress=progress) as loaded:
        transcript = loaded.transcribe(
            file, language, translate, prompt=prompt, temperature=temperature, progress=progress
        )
    if as_json or format is OutputFormat.json:
        print_json(asdict(transcript) | {"device": loaded.info.device})
    else:
        print(printable(WRITERS[format](transcript)), end="")


async def _check(file: Path) -> None:
    """Refuses a wrong name or format before the model is downloaded."""
    async with aclosing(Recording(file).blocks()) as blocks:
        await anext(blocks, None)
