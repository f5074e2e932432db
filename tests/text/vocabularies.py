"""Small tokenizers, one for each way that real ones turn tokens back into text."""

import json
from functools import cache

from pyweb.host.native.tokenizer import NativeTokenizer
from pyweb.host.protocols import MemoryBlob
from pyweb.text.tokenizer import Tokenizer
from tests.support import TINY

SPACES = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
BYTE_FALLBACK = [SPACES, {"type": "ByteFallback"}, {"type": "Fuse"}]
STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
SENTENCEPIECE_DECODERS = {
    "byte fallback": {"type": "Sequence", "decoders": BYTE_FALLBACK},  # as in Gemma
    "byte fallback, stripped": {"type": "Sequence", "decoders": [*BYTE_FALLBACK, STRIP]},  # as in Llama 2
    "metaspace": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
}
KINDS = ["byte level", *SENTENCEPIECE_DECODERS]


def binding_for(definition):
    return NativeTokenizer(MemoryBlob(memoryview(json.dumps(definition).encode())))


def tiny_definition(family):
    return json.loads((TINY / family / "tokenizer.json").read_bytes())


def byte_level_definition():
    """The tiny checkpoints' vocabulary, plus tokens that hold the end of one character and the start of the next."""
    definition = tiny_definition("qwen3")
    vocabulary = definition["model"]["vocab"]
    for token in ["ä½", "łä½", "łå¥", "aðŁ", "ĮįðŁ", "ï¿½"]:  # in this alphabet, 你好 is ä½łå¥½ and 🌍 is ðŁĮį
        vocabulary[token] = len(vocabulary)
    return definition


def sentencepiece_definition(decoder):
    definition = tiny_definition("qwen3")
    specials = [token["content"] for token in definition["added_tokens"]]
    tokens = [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁", "▁a", "a", "好", "\ufffd"]
    model = {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": [], "byte_fallback": True}
    normalizer = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    parts = {"normalizer": normalizer, "pre_tokenizer": None, "post_processor": None}
    return definition | parts | {"model": model, "decoder": decoder}


def definition_of(kind):
    return byte_level_definition() if kind == "byte level" else sentencepiece_definition(SENTENCEPIECE_DECODERS[kind])


@cache
def tokenizer_of(kind):
    return Tokenizer(binding_for(definition_of(kind)))
