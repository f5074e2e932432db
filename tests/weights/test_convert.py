import asyncio
import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from pyweb.errors import Unsupported
from pyweb.results import no_progress
from pyweb.weights import convert as conversion
from pyweb.weights import encode, writer
from pyweb.weights.formats import TensorSpec
from pyweb.weights.resolve import write_pack
from pyweb.weights.source import Origin
from tests.support import TINY
from tests.weights.support import (
    checkpoint_tensors,
    decoded,
    editing,
    load,
    refused,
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


@pytest.mark.parametrize("family", ["llama", "qwen3"])
@pytest.mark.parametrize(("quant", "tolerance"), [("f16", 1e-6), ("q8", 0.007), ("q4tp", 0.1)])
def test_a_pack_holds_the_checkpoint(family, quant, tolerance, monkeypatch):
    monkeypatch.setattr(encode, "BLOCK_WEIGHTS", 1000)
    folder = TINY / family
    pack, expected = load(folder, quant), checkpoint_tensors(folder)
    assert (pack.name, pack.quant, set(pack.tensors)) == (family, quant, set(expected))
    for name, values in decoded(pack).items():
        assert np.linalg.norm(values - expected[name]) <= tolerance * np.linalg.norm(expected[name]), name
    assert pack.config == json.loads((folder / "config.json").read_text("utf-8"))
    assert pack.generation_config == json.loads((folder / "generation_config.json").read_text("utf-8"))
    assert pack.chat_template == (folder / "chat_template.jinja").read_text("utf-8")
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


def test_convert_takes_a_sharded_f32_checkpoint(pyweb, qwen3, tmp_path):
    whole = load(qwen3)
    split(qwen3)
    pyweb("convert", qwen3, tmp_path / "out")
    assert load(tmp_path / "out").manifest == whole.manifest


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
    monkeypatch.setattr(encode, "PackWriter", lambda folder: writer.PackWriter(folder, 1 << 20))
    monkeypatch.setattr(encode, "MAX_THREADS", 1)
    tracemalloc.start()
    try:
        write_pack(
            Origin(qwen3), tmp_path / "out", "q8", lambda *_, **__: {"big": TensorSpec(shape, "matrix")}, no_progress
        )
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (qwen3 / "model.safetensors").stat().st_size / 3
    assert len(load(tmp_path / "out").manifest.shards) > 16


def test_weights_that_may_not_be_read_are_not_blamed_on_the_cache(qwen3, monkeypatch):
    def refusing(path, *arguments, real=Path.open, **options):
        if path == qwen3 / "model.safetensors":
            raise PermissionError(13, "Permission denied")
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", refusing)
    with refused("cannot read .*model.safetensors"):
        load(qwen3)
