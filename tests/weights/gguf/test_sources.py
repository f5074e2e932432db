"""Finding GGUF files, caching them, and refusing those that are unsupported or do not add up."""

import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import constants

from pyweb.errors import BadArgument, Unsupported
from pyweb.weights import cache
from tests.support import TINY
from tests.weights.gguf.samples import MIXED, sentence_piece, with_vocabulary
from tests.weights.gguf.writer import from_checkpoint, write_gguf
from tests.weights.support import contents, decoded, flip_last_byte, load, refused, save, stages_of


@pytest.fixture
def path(tmp_path):
    (tmp_path / "files").mkdir()
    return Path(shutil.copy(MIXED, tmp_path / "files" / "model.gguf"))


def test_a_file_is_repacked_once_and_again_when_it_changes(path, tmp_path):
    assert (stages_of(path), stages_of(str(path))) == ({"convert"}, set())
    assert contents(Path(load(path).folder.location)) == contents(Path(save(path, tmp_path / "out").folder.location))
    flip_last_byte(path)
    assert stages_of(path) == {"convert"}
    assert [(each.name, each.quant, cache.is_called(each, str(path))) for each in cache.entries()] == [
        ("model.gguf", "q4_k_m", True)
    ] * 2


def test_another_quant_is_refused(path, packs):
    with refused("in q4_k_m, which cannot become q8", BadArgument):
        load(path, "q8")
    assert not packs.exists()


def test_a_file_is_known_by_its_first_bytes(path):
    assert load(path.rename(path.with_name("sha256-0123"))).quant == "q4_k_m"


def test_wrong_names_say_what_to_write(path):
    with refused(r"holds GGUF files; name one, as .*FILE: model\.gguf"):
        load(path.parent)
    with refused("there is no file models/other.gguf"):
        load("models/other.gguf")
    with refused("owner/repo:file.gguf"):
        load("http://127.0.0.1:1/owner/repo/resolve/main/model.gguf?download=true")


def test_a_split_model_loads_by_any_part_and_needs_them_all(tmp_path):
    whole = decoded(load(write_gguf(tmp_path / "whole.gguf", *from_checkpoint(TINY / "llama3"))))
    write_gguf(tmp_path / "m.gguf", *from_checkpoint(TINY / "llama3"), split_max_tensors=20)
    first, second = sorted(tmp_path.glob("m-*.gguf"))
    np.testing.assert_equal(decoded(load(second)), whole)
    second.unlink()
    with refused("lacks m-00002-of-00002.gguf"):
        load(first)
    with refused("a model in 2 parts"):
        load(first.rename(tmp_path / "renamed.gguf"))


def test_only_the_named_file_comes_from_the_hub_and_then_works_offline(path, hub, packs):
    (path.parent / "Q4").mkdir()
    shutil.copy(path, path.parent / "Q4" / "Modèle [2].gguf")
    hub.publish("owner/repo", path.parent)
    name = "owner/repo:Q4/Modèle [2].gguf"
    assert stages_of(name) == {"download", "convert"}
    assert not hub.fetched("model.gguf")
    hub.gone = True
    assert stages_of(name) == set()
    shutil.rmtree(packs)
    pack = load(name)
    assert pack.name == name
    np.testing.assert_equal(decoded(pack), decoded(load(path)))
    with refused("cannot become f16", BadArgument):
        load(name, "f16")


def test_an_earlier_release_s_pack_is_made_anew_or_else_still_opens(path, hub, caplog):
    hub.publish("owner/repo", path.parent)
    name = "owner/repo:model.gguf"
    current = Path(load(name).folder.location)
    earlier = current.rename(str(current).rpartition("-")[0] + "-gguf1")
    assert stages_of(name) == {"convert"}
    shutil.rmtree(current)
    shutil.rmtree(constants.HF_HUB_CACHE)
    hub.gone = True
    assert Path(load(name).folder.location) == earlier and "an earlier release's pack" in caplog.text


def test_the_hub_lists_its_files(path, hub):
    hub.publish("owner/repo", path.parent)
    with refused(r"name one, as owner/repo:FILE: model\.gguf"):
        load("owner/repo")
    with refused(r"has no file modle\.gguf.*: model\.gguf"):
        load("owner/repo:modle.gguf")


def test_a_bad_download_is_fetched_again_or_named(path, hub):
    file = hub.publish("owner/repo", path.parent) + "model.gguf"
    hub.mishaps[file] = ["html"]
    with refused(f"{hub.url}{file} is a web page"):
        load("owner/repo:model.gguf")
    hub.mishaps[file] = ["cut", "flip"]
    np.testing.assert_equal(decoded(load("owner/repo:model.gguf")), decoded(load(path)))


IQ2_XS = (np.zeros((2, 74), np.uint8), gguf.GGMLQuantizationType.IQ2_XS)
UNSUPPORTED = [
    ({"general.architecture": "granitehybrid"}, {}, "'granitehybrid'; pyweb supports llama, qwen2, qwen3, "),
    ({"general.type": "adapter"}, {}, "'adapter'"),
    ({"general.quantization_version": 1}, {}, "quantization_version 1; pyweb supports only 2"),
    ({"llama.attention.clamp_kqv": 8.0}, {}, "clamp_kqv 8.0"),
    ({"llama.attention.max_alibi_bias": 8.0}, {}, "max_alibi_bias 8.0"),
    ({"llama.attention.head_count_kv": [2, 0]}, {}, "the same number in every layer"),
    ({"llama.attention.scale": 0.5}, {}, "attention.scale 0.5"),
    ({"llama.expert_count": 8}, {}, "expert_count 8"),
    ({"llama.pooling_type": 3}, {}, "embedding models only as sentence-transformers"),
    ({"llama.rope.dimension_count": 8}, {}, "dimension_count 8; pyweb supports only 16"),
    ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope'; pyweb supports none, linear, yarn"),
    ({"tokenizer.ggml.pre": "default"}, {}, "'default'; pyweb supports llama-bpe"),
    ({"tokenizer.ggml.pre": None}, {}, "does not say how its text is split"),
    ({"tokenizer.ggml.model": "t5"}, {}, "'t5'; pyweb supports gpt2, llama"),
    ({}, {"blk.0.ffn_up.weight": IQ2_XS}, "'blk.0.ffn_up.weight' as IQ2_XS; pyweb reads F32, F16"),
    ({}, {"blk.0.attn_sinks.weight": np.zeros(6, np.float32)}, "'blk.0.attn_sinks.weight'"),
]


@pytest.mark.parametrize(("settings", "more", "message"), UNSUPPORTED)
def test_what_is_unsupported_is_named_before_the_download(settings, more, message, path, hub, tmp_path):
    metadata, tensors = from_checkpoint(TINY / "llama")
    hub.publish("owner/repo", write_gguf(path, metadata | settings, tensors | more).parent)
    with refused(message, Unsupported):
        load("owner/repo:model.gguf")
    assert not list((tmp_path / "hub").rglob("*.gguf"))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("olmo2", "attention.sliding_window", 16),
        ("granite", "rope.scaling.finetuned", False),
        ("gemma4", "expert_count", 4),
        ("gemma4", "feed_forward_length", [64, 64, 96, 128, 128]),
        ("gemma4", "rope.dimension_count_swa", 8),
        ("lfm2", "attention.sliding_window", 16),
        ("lfm2", "attention.head_count_kv", [0, 2, 4]),
    ],
)
def test_a_relative_that_borrows_an_architectures_name_is_refused(family, key, value, path):
    metadata, tensors = from_checkpoint(TINY / family)
    with refused(key, Unsupported):
        load(write_gguf(path, metadata | {f"{family}.{key}": value}, tensors))


DAMAGED = [
    ({"llama.block_count": 3}, {}, "lacks the tensor blk.2"),
    ({"llama.block_count": 1 << 30}, {}, "block_count is not from 1 to"),
    ({"llama.attention.head_count": 0}, {}, "head_count is not from 1 to"),
    ({"llama.embedding_length": "96"}, {}, "embedding_length is not a whole number"),
    ({"llama.context_length": None}, {}, "has no llama.context_length"),
    ({"llama.feed_forward_length": 128}, {}, r"shape \[136, 96\], and its settings imply \[128, 96\]"),
    ({"llama.rope.freq_base": float("nan")}, {}, "freq_base is not finite"),
    ({"tokenizer.ggml.eos_token_id": 331}, {}, "eos_token_id is not one of its 331 tokens"),
    ({"tokenizer.ggml.token_type": [1, 1]}, {}, "token_type is not a list of 331"),
    ({"tokenizer.ggml.tokens": ["a"] * 331}, {}, "has 'a' twice"),
    ({"tokenizer.ggml.tokens": [b"\xff"] * 331}, {}, "tokens is not valid UTF-8"),
    ({"tokenizer.ggml.merges": ["no such"]}, {}, "merge 'no such'"),
    ({}, {"rope_freqs.weight": np.zeros(8, np.float32)}, "not all above zero"),
]


@pytest.mark.parametrize(("settings", "more", "message"), DAMAGED)
def test_settings_that_do_not_fit_are_named(settings, more, message, path):
    metadata, tensors = from_checkpoint(TINY / "llama")
    with refused(message):
        load(write_gguf(path, metadata | settings, tensors | more))
    assert not list(cache.entries())


def test_a_huge_sentence_piece_is_refused(path):
    with refused("over 256 characters"):
        load(write_gguf(path, *with_vocabulary(sentence_piece(["a" * 100_000]))))


def test_a_vocabulary_with_too_many_merges_is_refused(path, monkeypatch):
    monkeypatch.setattr("pyweb.weights.gguf.vocabulary.MAX_ITEMS", 5000)
    with refused("joined in over 5,000 ways"):
        load(write_gguf(path, *with_vocabulary(sentence_piece(["~" * length for length in range(1, 200)]))))


def test_a_header_that_is_cut_on_its_way_resumes(path, hub):
    metadata, tensors = from_checkpoint(TINY / "llama")
    write_gguf(path, metadata | {"general.description": "long " * 200_000}, tensors)
    file = hub.publish("owner/repo", path.parent) + "model.gguf"
    hub.mishaps[file] = ["cut"]
    assert load("owner/repo:model.gguf").manifest.shards == load(path).manifest.shards
    assert hub.fetched(file) == [0, path.stat().st_size // 2, 0]
