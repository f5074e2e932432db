"""The messages between a script and its page: JSON, with bytes sent beside it. static/app/wire.js is the other end.

A value that JSON or JavaScript's numbers cannot hold travels as an object with the key `TAG`.
"""

import json
import math
from collections.abc import Sequence
from typing import Any

from pyweb.page.api import File

TAG = "\0"
_LARGEST_EXACT = 2**53 - 1  # in JavaScript


def encode(message: object) -> tuple[str, list[bytes]]:
    """`message` holds JSON's types, any numbers, bytes and files."""
    blobs: list[bytes] = []

    def attach(data: bytes) -> int:
        blobs.append(data)
        return len(blobs) - 1

    def tagged(value: object) -> object:
        match value:
            case int() if abs(value) > _LARGEST_EXACT:
                return {TAG: "integer", "text": str(value)}
            case float() if not math.isfinite(value):
                return {TAG: "number", "text": json.dumps(value)}
            case bytes():
                return {TAG: "bytes", "index": attach(value)}
            case File(name=name, data=data, type=media_type):
                return {TAG: "file", "index": attach(data), "name": name, "type": media_type}
            case dict():
                return {key: tagged(item) for key, item in value.items()}
            case list():
                return [tagged(item) for item in value]
        return value

    return json.dumps(tagged(message)), blobs


def decode(text: str, blobs: Sequence[bytes]) -> Any:
    def untagged(value: dict[str, Any]) -> object:
        match value.get(TAG):
            case "json":
                return json.loads(value["text"])
            case "file":
                return File(value["name"], blobs[value["index"]], value["type"])
        return value

    return json.loads(text, object_hook=untagged)
