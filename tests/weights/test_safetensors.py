"""Safetensors headers with wrong sizes, types and offsets."""

import json

import pytest

from pyweb.host.protocols import MemoryBlob
from pyweb.weights.safetensors import read_header
from tests.weights.support import refused


def framed(header, data_bytes=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


def entry(shape, start, stop):
    return {"dtype": "F32", "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "does not begin"),
        (b"\xff" * 64, "does not begin"),
        (framed(b"[" * 100_000), "nested too deeply"),
        (framed("{}".encode("utf-16"), 0), "not UTF-8"),
        (framed(b'{"a": 1, "a": %b}' % json.dumps(entry([2], 0, 8)).encode()), "one name twice"),
        (framed([]), "not a JSON object"),
        (framed({"a": entry([1 << 40, 1 << 40], 0, 8)}), "does not fit its shape"),
        (framed({"a": entry([1 << 40], 0, 4 << 40)}), "header describes 4,398"),
        (framed({"a": entry([1], 0, 4)}), "header describes"),
        (framed({"a": entry([2], 0, 8), "b": entry([1], 4, 8)}), "'b' does not begin"),
        (framed({"a": entry([-2, -1], 0, 8)}), "valid type, shape or offsets"),
        (framed({"a": entry([2], -8, 0)}), "valid type, shape or offsets"),
        (framed({"a": 1}), "valid type, shape or offsets"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_lying_header_is_refused(data, message):
    with refused(f"some.safetensors is damaged.*{message}"):
        read_header(MemoryBlob(memoryview(data)), "some.safetensors")
