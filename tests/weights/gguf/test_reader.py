"""GGUF headers with wrong sizes, types and offsets."""

import struct
import tracemalloc

import gguf
import pytest

from pyweb.errors import Error, Unsupported
from pyweb.weights.gguf.reader import read_header
from tests.weights.gguf.samples import MIXED
from tests.weights.server import HTML
from tests.weights.support import load, refused


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors, settings):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, settings)


def tensor(name, shape, kind=0, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


HUGE = 1 << 60
LIES = {
    "tensors": (start(HUGE, 0), "claims to have .* tensors"),
    "settings": (start(0, HUGE), "claims to have .* settings"),
    "name": (start(0, 1) + struct.pack("<Q", HUGE), "bytes in one name"),
    "string": (start(0, 1) + text(b"k") + struct.pack("<IQ", 8, HUGE), "runs past its end"),
    "long string": (start(0, 1) + text(b"k") + struct.pack("<IQ", 8, 1 << 27), "over 64 MiB"),
    "list": (start(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 8, 1 << 24), "items in one list"),
    "item": (start(0, 1) + text(b"k") + struct.pack("<IIQQ", 9, 8, 2, HUGE), "runs past its end"),
    "nesting": (start(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1), "a list of lists"),
    "type": (start(0, 1) + text(b"k") + struct.pack("<I", 13), "the type 13"),
    "names": (start(0, 2), "the same name"),
    "alignment": (start(0, 1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "alignment is not from 1"),
    "odd alignment": (start(0, 1) + text(b"general.alignment") + struct.pack("<II", 4, 12), "a multiple of 8"),
    "axes": (start(1, 0) + text(b"t") + struct.pack("<I", 1 << 31), "axes"),
    "shape": (start(1, 0) + tensor(b"t", (HUGE, HUGE)), "its tensors need"),
    "part of a block": (start(1, 0) + tensor(b"t", (32, 8), kind=12), "impossible shape"),
    "offset": (start(1, 0) + tensor(b"t", (8,), offset=HUGE), "its tensors need"),
    "overlap": (start(2, 0) + tensor(b"a", (16,)) + tensor(b"b", (16,), offset=32), "overlap"),
    "web page": (HTML, "is a web page"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", LIES)
def test_a_lying_header_fails_in_little_memory(name, path):
    header, message = LIES[name]
    with path.open("wb") as file:
        file.write(header)
        file.truncate(1 << 28)
    tracemalloc.start()
    try:
        with refused(message, Error):
            load(path)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("version", "message"), [(b"\1\0\0\0", "version 1"), (b"\0\0\0\3", "big-endian")])
def test_other_versions_are_refused(version, message, path):
    path.write_bytes(b"GGUF" + version + MIXED.read_bytes()[8:])
    with refused(message, Unsupported):
        load(path)


def test_a_file_cut_anywhere_is_refused():
    data = MIXED.read_bytes()
    for size in [*range(64), *range(64, 8000, 97), len(data) - 1]:
        with refused("not a GGUF file|is damaged"):
            read_header(iter([data[:size]]), size, "cut.gguf")


def test_no_more_than_the_header_is_read():
    data = MIXED.read_bytes()
    chunks = iter([data[i : i + 7] for i in range(0, len(data), 7)])
    header = read_header(chunks, len(data), "mixed.gguf")
    reader = gguf.GGUFReader(MIXED)
    assert {name: entry.start for name, entry in header.tensors.items()} == {
        tensor.name: tensor.data_offset for tensor in reader.tensors
    }
    assert len(b"".join(chunks)) > len(data) - reader.data_offset - 7
