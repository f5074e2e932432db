"""/v1/audio/transcriptions and /v1/audio/translations, whose requests are multipart forms."""
# ruff: noqa: RUF012 (Pydantic copies a default)

import json
import math
from collections.abc import AsyncGenerator
from importlib.util import find_spec
from typing import Literal

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from pyweb.audio.subtitles import WRITERS
from pyweb.errors import about
from pyweb.results import Transcript
from pyweb.server.openai.catalog import Catalog
from pyweb.server.openai.errors import ApiError, api_errors, invalid
from pyweb.server.openai.parameters import Ignored, Parameters, Refused
from pyweb.server.openai.runner import Emit

MAX_AUDIO_BYTES = 100 << 20
AUDIO_ROUTES = {"/v1/audio/transcriptions": False, "/v1/audio/translations": True}
"""Whether each route translates."""
_MEDIA_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}


class TranscriptionRequest(Parameters):
    model: str
    language: str | None = None
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    prompt: str | None = None
    temperature: float = 0.0
    stream: Refused = False
    timestamp_granularities: Refused = ["segment"]
    include: Refused = None
    chunking_strategy: Ignored = None

    @property
    def media_type(self) -> str:
        return _MEDIA_TYPES.get(self.response_format, "application/json")


async def read_form(request: Request, body: AsyncGenerator[bytes, None]) -> tuple[TranscriptionRequest, bytes]:
    """The parameters and the file."""
    if find_spec("python_multipart") is None:
        raise ApiError(501, "not_installed", "this server reads no audio; install it with: pip install 'pyweb[audio]'")
    try:
        if not request.headers.get("Content-Type", "").lower().startswith("multipart/form-data"):
            raise MultiPartException("its Content-Type is another")
        form = await MultiPartParser(request.headers, body, max_files=1, max_fields=32).parse()
    except (MultiPartException, ValueError, LookupError) as error:
        message = f"the body is not a multipart form ({error!s:.100}); send one, as `curl -F` does"
        raise ApiError(400, "invalid_form", message) from None
    try:
        if not isinstance(file := form.get("file"), UploadFile):
            raise ApiError(400, "missing_required_parameter", "file is missing; upload the recording as that", "file")
        fields: dict[str, object] = {}
        for key, value in form.multi_items():
            name = key.partition("[")[0]  # Clients write a list as `name[]` or `name`, and an object as `name[field]`.
            if name != key or name == "timestamp_granularities":
                fields[name] = [*map(str, form.getlist(key))]
            elif name != "file" and value != "":  # A form has only text, so an empty field is one that is left out.
                fields[name] = _as_json(str(value)) if name in ("temperature", "stream") else value
        return TranscriptionRequest.from_body(json.dumps(fields).encode()), await file.read()
    finally:
        await form.close()


async def transcribe(request: TranscriptionRequest, translate: bool, audio: bytes, catalog: Catalog, emit: Emit) -> str:
    served = await catalog.ready(request.model)
    if not served.transcribes:
        raise invalid("model", f"{served.name} does not transcribe; serve a speech model, and name that")
    with api_errors("prompt"), about("file"):
        transcript = await served.model.transcribe(
            audio, request.language, translate, prompt=request.prompt, temperature=request.temperature
        )
    served.meter.add_generated(sum(len(segment.token_ids) for segment in transcript.segments))
    if request.response_format in WRITERS:
        return WRITERS[request.response_format](transcript)
    answer = {"text": transcript.text, "usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
    return json.dumps(answer | (_details(transcript, translate) if request.response_format == "verbose_json" else {}))


def _details(transcript: Transcript, translate: bool) -> dict[str, object]:
    segments = [
        {"id": index, "start": each.start, "end": each.end, "text": each.text, "tokens": each.token_ids}
        for index, each in enumerate(transcript.segments)
    ]
    task = "translate" if translate else "transcribe"
    return {"task": task, "language": transcript.language or "", "duration": transcript.duration, "segments": segments}


def _as_json(text: str) -> object:
    try:
        return text.lower() == "true" if text.lower() in ("true", "false") else float(text)
    except ValueError:
        return text
