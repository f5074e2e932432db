import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

from pyweb.errors import BadArgument, LoadError
from pyweb.host.native.tokenizer import NativeTokenizer
from pyweb.host.protocols import MemoryBlob
from pyweb.text.chat import ChatTemplate
from pyweb.text.messages import as_messages
from pyweb.text.tokenizer import Tokenizer
from tests.support import DATA, SMOLLM
from tests.text.vocabularies import binding_for, tiny_definition


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(binding_for(tiny_definition("llama")))


def test_a_real_model_gets_the_ids_and_text_that_transformers_gives():
    def hub_json(name):
        return json.loads(Path(hf_hub_download(SMOLLM, name)).read_bytes())

    tokenizer = Tokenizer(binding_for(hub_json("tokenizer.json")))
    template = ChatTemplate(None, hub_json("tokenizer_config.json"))
    for reply in json.loads((DATA / "smollm2_135m.json").read_bytes()):
        prompt = template.render(as_messages(reply["prompt"]))
        assert tokenizer.encode(prompt, add_special_tokens=False) == reply["prompt_ids"]
        assert tokenizer.decode(reply["token_ids"]) == reply["text"]


def test_special_tokens_are_added_and_shown_unless_told_otherwise(tokenizer):
    ids = tokenizer.encode("the 雨")
    assert ids == [tokenizer.token_id("<|begin_of_text|>"), *tokenizer.encode("the 雨", add_special_tokens=False)]
    assert tokenizer.decode(ids) == "<|begin_of_text|>the 雨"
    assert tokenizer.decode(np.array(ids), skip_special_tokens=True) == "the 雨"


def test_empty_input_and_an_unknown_token_give_nothing(tokenizer):
    assert tokenizer.encode("", add_special_tokens=False) == []
    assert tokenizer.decode([]) == ""
    assert tokenizer.token_id("<|no such token|>") is None


def test_truncation_and_padding_in_the_file_are_ignored(tokenizer):
    definition = tiny_definition("llama")
    definition["truncation"] = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    padding = {"strategy": {"Fixed": 8}, "direction": "Right", "pad_id": 0, "pad_type_id": 0}
    definition["padding"] = padding | {"pad_token": "<|begin_of_text|>", "pad_to_multiple_of": None}
    configured = Tokenizer(binding_for(definition))
    for text in ("a", "1234567890" * 3):
        assert configured.encode(text) == tokenizer.encode(text)


def test_size_reaches_past_a_gap_in_the_ids(tokenizer):
    definition = tiny_definition("llama")
    assert tokenizer.size == len(definition["model"]["vocab"])
    definition["model"]["vocab"]["far"] = 400
    assert Tokenizer(binding_for(definition)).size == 401


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "NoneType"), (b"a", "bytes"), (["a", "b"], "list"), ("ab\ud83c", "D83C, at index 2")]
)
def test_only_unicode_text_is_taken(tokenizer, text, cause):
    for method in (tokenizer.encode, tokenizer.token_id):
        with pytest.raises(BadArgument, match=cause):
            method(text)


@pytest.mark.parametrize(
    ("ids", "cause"), [([5, -1], "-1"), ([331], "0 to 330"), ([1.0], "float"), ("ab", "str"), (7, "list of integers")]
)
def test_only_token_ids_are_decoded(tokenizer, ids, cause):
    with pytest.raises(BadArgument, match=cause):
        tokenizer.decode(ids)


@pytest.mark.parametrize("content", [b"", b"<html>\n", b"\xff\xfe", b"{}", b'{"model": {"type": "Other"}}'])
def test_a_broken_file_is_a_one_line_error(content):
    with pytest.raises(LoadError, match=r"^.*tokenizer\.json.*\Z"):
        NativeTokenizer(MemoryBlob(memoryview(content)))


def test_a_file_that_makes_the_library_panic_is_an_error_too():
    normalizer = {"type": "Precompiled", "precompiled_charsmap": ""}  # 0.23 panics; 1.x merely refuses it
    with pytest.raises(LoadError, match=r"tokenizer\.json"):
        binding_for(tiny_definition("llama") | {"normalizer": normalizer})
