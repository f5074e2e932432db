"""Answers a batch file's lines through the API's own handlers, many at once, and gives their records in order."""

import itertools
import json
from collections import deque
from collections.abc import Generator, Iterator
from concurrent import futures
from typing import Literal

from pyweb.bulk.files import Line
from pyweb.errors import DeviceError
from pyweb.server.openai.catalog import Catalog
from pyweb.server.openai.errors import ApiError, as_api_error, invalid, is_device_failure
from pyweb.server.openai.parameters import Json, Parameters
from pyweb.server.openai.routes import HANDLERS, MAX_BYTES, body_limit
from pyweb.server.openai.runner import MAX_JOBS, Emit, Runner

MAX_HELD_BYTES = 32 << 20
"""Later lines go on while a slow one holds up the output, until their records take this much memory."""


class _Envelope(Parameters):
    custom_id: str
    method: Literal["POST"] = "POST"
    url: str
    body: Json


def answer_lines(runner: Runner, lines: Iterator[Line]) -> Generator[bytes, None, None]:
    """Yields a record for each line. It stops if the device fails, since the lines are not to blame for that."""
    running: dict[futures.Future[str | None], Line] = {}
    unwritten: deque[str] = deque()  # the ids of the lines, in order
    records: dict[str, bytes] = {}
    held = 0
    try:
        while True:
            for line in itertools.islice(lines, MAX_JOBS - len(running) if held < MAX_HELD_BYTES else 0):
                running[runner.submit(_answer, line.data, lambda _: None)] = line
                unwritten.append(line.id)
            if not running:
                return
            for outcome in futures.wait(running, return_when=futures.FIRST_COMPLETED).done:
                line = running.pop(outcome)
                records[line.id] = _record(line, outcome)
                held += len(records[line.id])
            while unwritten and unwritten[0] in records:
                record = records.pop(unwritten.popleft())
                held -= len(record)
                yield record
    finally:
        for outcome in running:
            outcome.cancel()


async def _answer(data: bytes, catalog: Catalog, emit: Emit) -> str | None:
    if len(data) > (limit := body_limit(catalog) if b";base64," in data else MAX_BYTES):
        raise ApiError(413, "request_too_large", f"the line is over {limit >> 20} MiB; give less in one request")
    envelope = _Envelope.from_body(data)
    if envelope.url not in HANDLERS:
        raise invalid("url", f"cannot take {json.dumps(envelope.url):.60}; give one of {', '.join(HANDLERS)}")
    body = {name: value for name, value in envelope.body.items() if name != "stream"}
    if len(catalog) == 1:
        body.setdefault("model", *catalog)
    return await HANDLERS[envelope.url](json.dumps(body).encode(), catalog, emit)


def _record(line: Line, outcome: futures.Future[str | None]) -> bytes:
    if is_device_failure(error := outcome.exception()):
        raise DeviceError(f"the device failed at line {line.number} ({error}); run the command again to go on")
    return line.refused(as_api_error(error)) if error else line.answered(str(outcome.result()))
