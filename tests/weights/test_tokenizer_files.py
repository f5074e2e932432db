"""Tokenizer files that disagree with each other, against Transformers' ids."""

import json

import pytest

import pyweb.sync
from pyweb.errors import Unsupported
from pyweb.host.native.tokenizer import NativeTokenizer
from pyweb.host.protocols import MemoryBlob
from pyweb.weights.tokenizer_files import reconciled_tokenizer
from tests.support import DATA
from tests.weights.support import editing, load, refused

RECORDED = json.loads((DATA / "tokenizer_files.json").read_text("utf-8"))


@pytest.mark.parametrize("name", RECORDED["cases"])
def test_the_ids_are_those_of_transformers(name):
    case = RECORDED["cases"][name]
    contents = case["files"] | {"tokenizer": RECORDED["definitions"][case["kind"]]}
    files = {f"{file}.json": json.dumps(content).encode() for file, content in contents.items()}
    definition = reconciled_tokenizer(files, case["model_type"], name) or files["tokenizer.json"]
    tokenizer = NativeTokenizer(MemoryBlob(memoryview(definition)))
    assert [tokenizer.encode(text, add_special=True) for text in RECORDED["texts"]] == case["ids"]


def test_a_pack_has_the_checkpoints_own_file_until_another_overrules_it(qwen3):
    assert load(qwen3).manifest.files["tokenizer.json"].size == (qwen3 / "tokenizer.json").stat().st_size
    (qwen3 / "added_tokens.json").write_text('{"<tool>": 331}')
    with pyweb.sync.load(qwen3, device="cpu") as model:
        assert model.tokenizer.encode("<tool>") == [331]


def test_what_cannot_be_reconciled(qwen3):
    with editing(qwen3 / "tokenizer_config.json") as config:
        config["added_tokens_decoder"] = {"first": None}
    with refused("tokenizer of qwen3 is damaged"):
        load(qwen3)
    with editing(qwen3 / "tokenizer_config.json") as config:
        config["split_special_tokens"] = True
    with refused("split_special_tokens", Unsupported):
        load(qwen3)


def test_a_file_with_no_list_of_added_tokens_gets_the_named_ones(qwen3):
    with editing(qwen3 / "tokenizer.json") as definition:
        del definition["added_tokens"]
    with pyweb.sync.load(qwen3, device="cpu") as model:
        end = json.loads((qwen3 / "tokenizer_config.json").read_text("utf-8"))["eos_token"]
        assert model.tokenizer.encode(end) == [definition["model"]["vocab"][end]]
