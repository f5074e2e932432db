"""The cache converts a source once, and neither uses a damaged pack nor loses a good one when a conversion fails."""

import asyncio
import errno
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from pyweb.errors import BadArgument
from pyweb.loader import open_pack
from pyweb.weights import cache, writer
from pyweb.weights import convert as conversion
from pyweb.weights.atomic import beside, locked
from tests.support import ROOT
from tests.weights.support import (
    checkpoint_tensors,
    contents,
    editing,
    flip_last_byte,
    load,
    refused,
    save,
    shard_of,
    stages_of,
)


def test_a_folder_is_converted_once_for_each_content_quantization_and_converter(qwen3, monkeypatch):
    assert stages_of(qwen3) == {"convert"}
    assert stages_of(f"{qwen3}/../qwen3/") == set()
    assert stages_of(qwen3, "f16") == {"convert"}
    with editing(qwen3 / "generation_config.json") as config:
        config["temperature"] = 0.123
    assert load(qwen3).generation_config["temperature"] == 0.123

    weights, before = qwen3 / "model.safetensors", load(qwen3)
    stat = weights.stat()
    flip_last_byte(weights)
    if os.name != "nt":  # Windows keeps no time of change that a program cannot set.
        os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert load(qwen3).manifest.shards != before.manifest.shards

    monkeypatch.setattr(conversion, "CONVERTER_VERSION", 0)
    assert stages_of(qwen3) == {"convert"}


@pytest.mark.parametrize(
    "damage", [flip_last_byte, Path.unlink, lambda shard: flip_last_byte(shard.parent / "manifest.json")]
)
def test_a_damaged_cached_pack_is_made_again(qwen3, packs, damage):
    shard = shard_of(load(qwen3))
    whole = contents(packs)
    damage(shard)
    load(qwen3)
    assert contents(packs) == whole


def test_progress_is_called_on_the_event_loop_and_the_work_is_not(qwen3, monkeypatch):
    reports, reporters, workers = [], set(), set()
    write_file = writer.write_file
    monkeypatch.setattr(writer, "write_file", lambda *args: (workers.add(threading.get_ident()), write_file(*args)))
    load(qwen3, progress=lambda *report: (reports.append(report), reporters.add(threading.get_ident())))
    assert reporters == {threading.get_ident()} != workers
    total = sum(tensor.size * 2 for tensor in checkpoint_tensors(qwen3).values())
    assert reports == sorted(reports)
    assert (reports[0], reports[-1]) == (("convert", 0, total), ("convert", total, total))


def test_two_conversions_at_once_do_the_work_once(qwen3, packs):
    starts = []

    def progress(stage, done, total):
        starts.append((stage, done) == ("convert", 0))

    async def race():
        return await asyncio.gather(*(open_pack(qwen3, progress=progress) for _ in range(3)))

    assert {pack.folder.location for pack in asyncio.run(race())} == {str(path) for path in packs.iterdir()}
    assert sum(starts) == 1


def test_cancelling_stops_a_conversion_that_waits_for_another(qwen3, packs):
    path = Path(load(qwen3).folder.location)
    cache.remove(*cache.entries())

    async def cancel_when_waiting():
        task = asyncio.create_task(open_pack(qwen3, progress=lambda stage, *_: stage == "wait" and task.cancel()))
        await task

    with locked(path, pytest.fail):
        with pytest.raises(asyncio.CancelledError):
            asyncio.run(cancel_when_waiting())
        assert "pyweb-convert" not in [thread.name for thread in threading.enumerate()]
    assert not list(packs.iterdir())


def test_a_killed_conversion_leaves_nothing_that_is_used(qwen3, packs):
    code = (
        "import os, sys; from pyweb.models import wanted_tensors\n"
        "from pyweb.weights.resolve import Origin, cached_pack\n"
        "def progress(stage, done, total): done > total / 2 and os._exit(9)\n"
        "cached_pack(Origin(sys.argv[1]), 'q8', wanted_tensors, progress)"
    )
    assert subprocess.run([sys.executable, "-c", code, qwen3], cwd=ROOT).returncode == 9
    assert [entry.kind for entry in cache.entries()] == ["unfinished"]
    assert stages_of(qwen3) == {"convert"}
    assert [str(path) for path in packs.iterdir()] == [load(qwen3).folder.location]


@pytest.fixture
def full_disk(monkeypatch):
    def fsync(descriptor):
        if os.fstat(descriptor).st_size > 50_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


def test_a_full_disk_loses_no_pack_and_leaves_no_draft(qwen3, ready, tmp_path, full_disk):
    before = contents(tmp_path)
    with refused("No space left"):
        save(qwen3, ready, "f16")
    with refused("No space left.*PYWEB_CACHE"):
        load(qwen3)
    assert contents(tmp_path) == before


def test_a_pack_comes_back_after_a_replacement_died_between_its_renames(qwen3, ready, full_disk):
    before = contents(ready)
    ready.rename(beside(ready, "old"))
    with refused("No space left"):
        save(qwen3, ready, "f16")
    assert contents(ready) == before


def test_such_a_pack_also_comes_back_when_it_is_loaded(ready):
    ready.rename(beside(ready, "old"))
    assert load(ready).folder.location == str(ready)


def test_a_pack_folder_is_used_where_it_is_and_as_it_is(ready, packs):
    assert load(ready).folder.location == load(ready, "q8").folder.location == str(ready)
    assert not packs.exists()
    with refused("pack in q8, which cannot become f16", BadArgument):
        load(ready, "f16")
    flip_last_byte(shard_of(load(ready)))
    with refused("safetensors is damaged.*SHA-256"):
        load(ready)


def test_another_tools_manifest_does_not_make_a_checkpoint_a_pack(qwen3):
    (qwen3 / "manifest.json").write_text('{"run": 7}')
    assert stages_of(qwen3) == {"convert"}
