"""OpenAI's batch files: requests, one on each line, and a record for each of them in the same order.

The output is the job's only state. A record's id is a hash of its request, so a later run can tell how far the job has
come, and that the records are this input's.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pyweb.errors import BadArgument
from pyweb.host.native.files import sha256_hex
from pyweb.host.text_io import stream_lines
from pyweb.server.openai.errors import ApiError
from pyweb.server.openai.routes import MAX_BYTES, MAX_BYTES_WITH_IMAGES


class Line(NamedTuple):
    number: int
    """Its place in the file, from 1, with blank lines counted."""
    data: bytes
    id: str

    def peek(self, *keys: str) -> str | None:
        """The string that the keys lead to, if there is one, even in a line that is not a valid request."""
        with suppress(ValueError, RecursionError, LookupError, TypeError):
            value = json.loads(self.data.decode("utf-8-sig", "replace"))
            for key in keys:
                value = value[key]
            return value if isinstance(value, str) else None
        return None

    def answered(self, body: str) -> bytes:
        return self._record(200, body, None)

    def refused(self, error: ApiError) -> bytes:
        summary = {"code": error.code, "message": f"line {self.number}: {error}"}
        return self._record(error.status, json.dumps(error.body()), summary)

    @property
    def opening(self) -> str:
        """How its record begins."""
        return f'{{"id": "batch_req_{self.id}", '

    def _record(self, status: int, body: str, error: dict[str, Any] | None) -> bytes:
        """The body goes in as text, since parsing a large one again would hold up the model."""
        response = f'{{"status_code": {status}, "request_id": "req_{self.id}", "body": {body}}}'
        custom_id = json.dumps(self.peek("custom_id"))
        fields = f'"custom_id": {custom_id}, "response": {response}, "error": {json.dumps(error)}'
        return f"{self.opening}{fields}}}\n".encode()


def read_requests(path: Path) -> Iterator[Line]:
    """The lines that are not blank. One that is too long is cut a little past the limit."""
    lines = enumerate(stream_lines(path, MAX_BYTES_WITH_IMAGES + 1), 1)
    filled = ((number, text) for number, text in lines if text.strip())
    for index, (number, text) in enumerate(filled):
        data = (text if ";base64," in text else text[: MAX_BYTES + 1]).encode(errors="surrogateescape")
        yield Line(number, data, sha256_hex(b"%d %s" % (index, data))[:24])


def recorded(output: BinaryIO, lines: Iterator[Line]) -> Iterator[bytes]:
    """Yields the records of an earlier run, and leaves `output` at their end. A half-written last one is removed."""
    output.seek(end := 0)
    for number, record in enumerate(output, 1):
        line, whole = next(lines, None), record.endswith(b"\n")
        start = record if whole else record.rstrip(b"\0")  # After a power cut, a file may end in zeros.
        if line is None or not (start.startswith(opening := line.opening.encode()) or opening.startswith(start)):
            raise BadArgument(
                f"line {number} of {output.name} is not a record of this input's request {number}, "
                "so the job cannot go on in it; name a new output file"
            )
        if whole:
            end += len(record)
            yield record
    output.truncate(end)


def is_error(record: bytes) -> bool:
    return not record.rstrip().endswith(b'"error": null}')
