import asyncio
import errno
import json
import os
import signal
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from pyweb.errors import BadArgument, Unsupported
from pyweb.results import no_progress
from pyweb.sources import open_pack
from pyweb.weights import cache, conversion, writer
from pyweb.weights.spec import TensorSpec
from pyweb.weights.staging import beside, locked
from pyweb.weights.store import write_pack
from tests.weights.support import (
    DATA,
    checkpoint_tensors,
    contents,
    decoded,
    editing,
    flip_last_byte,
    load,
    refused,
    save,
    shard_of,
)

UP = "model.layers.1.mlp.up_proj.weight"


def rewrite(folder, change):
    tensors = checkpoint_tensors(folder)
    change(tensors)
    save_file(tensors, folder / "model.safetensors")


def split(folder):
    tensors = checkpoint_tensors(folder)
    (folder / "model.safetensors").unlink()
    homes = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        save_file({name: tensors[name] for name in tensors if homes[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def stages_of(source, quant="auto"):
    reports = []
    load(source, quant, lambda *report: reports.append(report))
    return {stage for stage, _, _ in reports}


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(("quant", "tolerance"), [("f16", 1e-6), ("q8", 0.007), ("q4tp", 0.1)])
def test_a_pack_holds_the_checkpoint(family, quant, tolerance, monkeypatch):
    monkeypatch.setattr(conversion, "BLOCK_WEIGHTS", 1000)
    folder = DATA / "tiny" / family
    pack, expected = load(folder, quant), checkpoint_tensors(folder)
    assert (pack.name, pack.quant, set(pack.tensors)) == (family, quant, set(expected))
    for name, values in decoded(pack).items():
        assert np.linalg.norm(values - expected[name]) <= tolerance * np.linalg.norm(expected[name]), name
    assert pack.config == json.loads((folder / "config.json").read_text())
    assert pack.generation_config == json.loads((folder / "generation_config.json").read_text())
    assert pack.chat_template == (folder / "chat_template.jinja").read_text()
    assert asyncio.run(pack.tokenizer_definition()).read() == (folder / "tokenizer.json").read_bytes()


def test_q4tp_spares_tables_vectors_and_ragged_widths(llama, qwen3):
    formats = {name: tensor.format.name for name, tensor in load(llama, "q4tp").tensors.items()}
    assert formats[UP] == "q4tp"
    assert formats["model.embed_tokens.weight"] == "q8"
    assert formats["model.norm.weight"] == "f32"
    assert formats["model.layers.1.mlp.down_proj.weight"] == "f16"
    assert load(qwen3, "q4tp").tensors["lm_head.weight"].format.name == "q8"


def test_auto_turns_to_4_bits_at_a_billion_parameters(qwen3):
    assert [conversion.automatic_quant(count) for count in (10**9 - 1, 10**9)] == ["q8", "q4tp"]
    assert load(qwen3).folder == load(qwen3, "q8").folder


def test_a_sharded_f32_checkpoint_gives_the_same_pack(qwen3):
    whole = load(qwen3)
    split(qwen3)
    sharded = load(qwen3)
    assert sharded.folder != whole.folder
    assert sharded.manifest == whole.manifest


def test_tensors_that_the_model_does_not_want_are_left_out(llama):
    wanted = set(checkpoint_tensors(llama))
    rewrite(llama, lambda t: t.update({"lm_head.weight": t["model.embed_tokens.weight"].copy(), "ids": np.arange(4)}))
    assert set(load(llama).tensors) == wanted


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda t: t.update({UP: t[UP].T.copy()}), rf"{UP} with shape \[64, 96\].*\[96, 64\]"),
        (lambda t: t[UP].put(5, np.nan), f"{UP}.*not finite"),
        (lambda t: t[UP].put(5, 1e6), f"{UP}.*beyond half precision"),
    ],
)
def test_a_bad_tensor_is_named_and_nothing_is_cached(qwen3, packs, change, message):
    rewrite(qwen3, change)
    with refused(message):
        load(qwen3)
    assert not list(packs.iterdir())


def test_an_unknown_tensor_type_lists_the_known_ones(qwen3):
    rewrite(qwen3, lambda t: t.update({UP: t[UP].astype(np.int8)}))
    with refused("'I8'; pyweb reads F32, F16, BF16", Unsupported):
        load(qwen3)


def test_pickled_weights_are_refused(qwen3):
    (qwen3 / "model.safetensors").rename(qwen3 / "pytorch_model.bin")
    with refused("pickled.*safetensors", Unsupported):
        load(qwen3)


def test_a_quantized_checkpoint_is_refused(qwen3):
    with editing(qwen3 / "config.json") as config:
        config["quantization_config"] = {"quant_method": "awq"}
    with refused("quantized with awq.*bf16", Unsupported):
        load(qwen3)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"])
def test_a_truncated_file_is_named(qwen3, packs, name):
    (qwen3 / name).write_bytes((qwen3 / name).read_bytes()[:-9])
    with refused(f"{name} is damaged"):
        load(qwen3)
    assert not list(packs.glob("*"))


@pytest.mark.parametrize(
    ("home", "message"), [("../llama/model.safetensors", "not a name"), (7, "not a name"), ("x", "lacks the shard x")]
)
def test_an_index_may_name_only_shards_beside_it(qwen3, llama, home, message):
    split(qwen3)
    with editing(qwen3 / "model.safetensors.index.json") as index:
        index["weight_map"][UP] = home
    with refused(message):
        load(qwen3)


def test_memory_does_not_grow_with_a_tensor(qwen3, tmp_path, monkeypatch):
    shape = (32_768, 512)
    save_file({"big": np.ones(shape, np.float16)}, qwen3 / "model.safetensors")
    monkeypatch.setattr(conversion, "PackWriter", lambda folder: writer.PackWriter(folder, 1 << 20))
    monkeypatch.setattr(conversion, "MOST_THREADS", 1)
    tracemalloc.start()
    try:
        write_pack(qwen3, tmp_path / "out", "q8", lambda *_, **__: {"big": TensorSpec(shape, "matrix")}, no_progress)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (qwen3 / "model.safetensors").stat().st_size / 3
    assert len(load(tmp_path / "out").manifest.shards) > 16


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
        "import os, signal, sys; from pyweb.models import wanted_tensors; from pyweb.weights.store import cached_pack\n"
        "def progress(stage, done, total): done > total / 2 and os.kill(os.getpid(), signal.SIGKILL)\n"
        "cached_pack(sys.argv[1], 'q8', wanted_tensors, progress)"
    )
    assert subprocess.run([sys.executable, "-c", code, qwen3], cwd=DATA.parents[1]).returncode == -signal.SIGKILL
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
