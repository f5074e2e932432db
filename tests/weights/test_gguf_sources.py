"""Finding GGUF files, caching them, and refusing those that are unsupported or that lie."""

import shutil
import struct
import tracemalloc
from pathlib import Path

import gguf
import numpy as np
import pytest

from pyweb.errors import BadArgument, Unsupported
from pyweb.weights import cache
from pyweb.weights.gguf.header import read_header
from tests.support import TINY
from tests.weights.gguf_samples import RECORDED, sentence_piece, with_vocabulary
from tests.weights.gguf_writer import from_checkpoint, write_gguf
from tests.weights.support import HTML, contents, decoded, flip_last_byte, load, refused, save

MIXED = RECORDED / "mixed.gguf"


@pytest.fixture
def path(tmp_path):
    (tmp_path / "files").mkdir()
    return Path(shutil.copy(MIXED, tmp_path / "files" / "model.gguf"))


def stages_of(source):
    stages = set()
    load(source, progress=lambda stage, done, total: stages.add(stage))
    return stages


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
    with refused(r"holds GGUF files\. Name one, as .*FILE: model\.gguf"):
        load(path.parent)
    with refused("There is no file models/other.gguf"):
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
    shutil.copy(path, path.parent / "Q4" / "other.gguf")
    hub.publish("owner/repo", path.parent)
    name = "owner/repo:Q4/other.gguf"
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


def test_the_hub_lists_its_files(path, hub):
    hub.publish("owner/repo", path.parent)
    with refused(r"Name one, as owner/repo:FILE: model\.gguf"):
        load("owner/repo")
    with refused(r"has no file modle\.gguf.*: model\.gguf"):
        load("owner/repo:modle.gguf")


def test_a_bad_download_is_fetched_again_or_named(path, hub):
    file = hub.publish("owner/repo", path.parent) + "model.gguf"
    hub.mishaps[file] = ["html"]
    with refused("owner/repo/model.gguf is a web page"):
        load("owner/repo:model.gguf")
    hub.mishaps[file] = [None, "flip"]
    np.testing.assert_equal(decoded(load("owner/repo:model.gguf")), decoded(load(path)))


Q2_K = (np.zeros((2, 84), np.uint8), gguf.GGMLQuantizationType.Q2_K)
UNSUPPORTED = [
    ({"general.architecture": "phi3"}, {}, "'phi3'; pyweb supports llama, qwen2, qwen3, gemma3"),
    ({"general.type": "adapter"}, {}, "'adapter'"),
    ({"llama.expert_count": 8}, {}, "expert_count 8"),
    ({"llama.pooling_type": 3}, {}, "embedding models only as sentence-transformers"),
    ({"llama.rope.dimension_count": 8}, {}, "dimension_count 8; pyweb supports only 16"),
    ({"llama.rope.scaling.type": "longrope"}, {}, "'longrope'; pyweb supports none, linear, yarn"),
    ({"tokenizer.ggml.pre": "default"}, {}, "'default'; pyweb supports llama-bpe"),
    ({"tokenizer.ggml.pre": None}, {}, "does not say how its text is split"),
    ({"tokenizer.ggml.model": "t5"}, {}, "'t5'; pyweb supports gpt2, llama"),
    ({}, {"blk.0.ffn_up.weight": Q2_K}, "'blk.0.ffn_up.weight' as Q2_K; pyweb reads F32, F16"),
    ({}, {"blk.0.attn_sinks.weight": np.zeros(6, np.float32)}, "'blk.0.attn_sinks.weight'"),
]


@pytest.mark.parametrize(("settings", "more", "message"), UNSUPPORTED)
def test_what_is_unsupported_is_named_before_the_download(settings, more, message, path, hub, tmp_path):
    metadata, tensors = from_checkpoint(TINY / "llama")
    hub.publish("owner/repo", write_gguf(path, metadata | settings, tensors | more).parent)
    with refused(message, Unsupported):
        load("owner/repo:model.gguf")
    assert not list((tmp_path / "hub").rglob("*.gguf"))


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
    "nesting": (start(0, 1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1), "the type 9"),
    "names": (start(0, 2), "the same name"),
    "alignment": (start(0, 1) + text(b"general.alignment") + struct.pack("<II", 4, 0), "alignment is not from 1"),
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
        with refused(message):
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
