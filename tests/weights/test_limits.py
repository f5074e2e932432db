"""Files past the limits of docs/packs.md are refused before they cost memory."""

import errno
import os
import shutil
import subprocess
import sys

import pytest

from pyweb.host.native.files import unreadable
from tests.support import DATA, ROOT, TINY
from tests.weights.support import load, refused

LOAD_EACH = """
import asyncio, resource, sys
import pyweb.weights.resolve
from pyweb.loader import open_pack
# Not RLIMIT_AS, which would count a file that is only mapped.
resource.setrlimit(resource.RLIMIT_DATA, (400 << 20, 400 << 20))
for source in sys.argv[1:]:
    try:
        asyncio.run(open_pack(source))
    except pyweb.Error as error:
        print(error)
"""
HUGE = 1 << 30
CROWDED = b'{"a": [' + b"[]," * 5_000_000 + b"[]]}"
"""Under 16 MiB, and over 300 MB once parsed."""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limit on a process's memory")
def test_files_past_a_limit_are_refused_under_a_memory_cap(tmp_path):
    expected = {}

    def case(source, name, data, size, message):
        folder = shutil.copytree(source, tmp_path / str(len(expected)))
        (folder / name).write_bytes(data)
        os.truncate(folder / name, size or len(data))  # A hole takes no room on the disk.
        expected[folder] = name, message
        return folder

    for name in "config.json", "chat_template.jinja", "model.safetensors.index.json":
        case(TINY / "llama3", name, b"", HUGE, "at most 16 MiB")
    case(TINY / "llama", "tokenizer.json", b"", HUGE, "at most 128 MiB")
    case(TINY / "llama", "model.safetensors", (HUGE - 8).to_bytes(8, "little"), HUGE, "at most 16 MiB")
    case(TINY / "llama", "model.safetensors", len(CROWDED).to_bytes(8, "little") + CROWDED, None, "1,048,576 values")
    case(TINY / "llama", "config.json", b"[" * 500_000, None, "nested too deeply")
    case(DATA / "pack_v1", "manifest.json", b"", HUGE, "at most 16 MiB")
    case(DATA / "pack_v1", "manifest.json", CROWDED, None, "1,048,576 values")

    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    lines = subprocess.check_output([sys.executable, "-c", LOAD_EACH, *expected], cwd=ROOT, env=environment, text=True)
    for line, (name, message) in zip(lines.splitlines(), expected.values(), strict=True):
        assert f"{name} is damaged" in line and message in line


def test_a_folders_file_past_its_limit_is_refused_even_if_it_cannot_be_mapped(tmp_path, monkeypatch):
    def fail(path):
        raise unreadable(path, OSError(errno.ENOMEM, "Cannot allocate memory"))

    monkeypatch.setattr("pyweb.weights.local.map_file", fail)
    folder = shutil.copytree(DATA / "adapters" / "plain", tmp_path / "adapter")
    os.truncate(folder / "adapter_config.json", 17 << 20)
    with refused("adapter_config.json is damaged.*at most 16 MiB"):
        load(folder)
