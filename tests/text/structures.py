"""Tokenizers with the structure of published ones, and texts that find where two libraries disagree.

The made-up vocabularies merge neighbours at random, so a word that is split elsewhere gets other ids.
"""

import itertools
import json
import random
import re
import unicodedata
from functools import cache, partial
from pathlib import Path

from huggingface_hub import hf_hub_download

from pyweb.host.native.tokenizer import NativeTokenizer
from pyweb.host.protocols import MemoryBlob
from tests.text.vocabularies import SENTENCEPIECE_DECODERS, tiny_definition

CONTRACTIONS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA_3 = rf"{CONTRACTIONS}|[^\r\n\p{{L}}\p{{N}}]?\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
QWEN = LLAMA_3.replace("{1,3}", "")
QWEN_3_5 = QWEN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
HUNYUAN = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
]

PIECES = [
    *" \n\t\r\0\x04\x0b\x1c\x7f\x85\xa0\xad\u180e\u200b\u200d\u2028\u3000\ufeff\ufffd\ue000\U000e0001",
    *"'.,!-$^_¿。aZsé1٣²１Ⅷ你好𠮷\U0002b820\U0002b920豈あ한🌍▁Ġ\u0301\u0323\u093eΣİßſK\u212b",
    *["  ", "\n\n", "'s", "'LL", "'ſ", " n't", " do not", "the", "Hello", "ΟΔΟΣ", "1234", "##", "<0x41>", "x" * 101],
    *["<s>", "</s>", "<unk>", "<think>", "<left>", "<right>", "word", "[CLS]", "[MASK]", "[mask]", "<|im_end|>"],
]
TEXTS = [
    "",
    "Hello , world ! It 's not cleaned up . I'm sure we'll see.",
    "<|im_start|>user\nWhy?<|im_end|>\n<|im_start|>assistant\n",
    "你好 🌍 👩‍👩‍👧 𠮷 température e\u0301",
    "def f(x):\n\treturn  x ** 2\r\n\n\n    # 1234567.89",
    "a  ٣  ²  １  Ⅷ  7",
    "a\x85b \x85 c  \x85\x85",
    "\ufeffa \ufeff b  \ufeff",
    "a\x04b \x04 !\x04! \x00\x1c\x1f",
    unicodedata.normalize("NFD", "Tiếng Việt ở Hà Nội, 한국어 텍스트"),
    "ｶﾞｲﾄﾞﾌﾞｯｸ ﾊﾟﾝ ～ ﬁ ½",
    *PIECES,
]


def awkward_inputs(native, count=400):
    """Texts, and lists of ids: whole, cut inside characters as a streamed reply is, and in any order."""
    choices = random.Random(1).choices
    texts = TEXTS + ["".join(choices(PIECES, k=2 + index % 12)) for index in range(count)]
    encoded = [native.encode(text, add_special=True) for text in texts]
    used = sorted({*itertools.chain(*encoded), *range(native.size - 12, native.size), native.size + 5})
    shuffled = [choices(used, k=1 + index % 6) for index in range(count)]
    return texts, encoded + [ids[1:-1] for ids in encoded] + shuffled


def unusual_characters():
    """Every mark, control, space, number and punctuation sign that Python knows, among letters and before a digit."""
    characters = map(chr, itertools.chain(range(0xD800), range(0xF900, 0x20000), range(0xE0000, 0xE0200)))
    return [f"a{each}b {each}1" for each in characters if re.match("[MZNP]|C[cf]", unicodedata.category(each))]


def observe(tokenizer, texts, id_lists):
    """All that a `TokenizerBinding` does. Its source also runs in other interpreters, so it uses no other name."""
    added = tokenizer.added_tokens()
    escaping = tokenizer.escaping_encoder([text for _, text, _ in added if text[0] in "<["], "90210")
    return {
        "added tokens": [list(token) for token in added],
        "escaped ids": [escaping(text.replace("<", "<90210", 1 + len(text) % 2)) for text in texts[:600]],
        "size": [tokenizer.size],
        "token ids": [tokenizer.token_id(text) for text in texts],
        "ids": [tokenizer.encode(text, add_special=False) for text in texts],
        "ids with special": [tokenizer.encode(text, add_special=True) for text in texts[:20]],
        "pair": [list(map(list, tokenizer.encode_pair("a", "the")))],
        "text": [tokenizer.decode(ids, skip_special=False) for ids in id_lists],
        "text without special": [tokenizer.decode(ids, skip_special=True) for ids in id_lists],
    }


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for what in expected:
        for index, (one, other) in enumerate(zip(found[what], expected[what], strict=True)):
            assert one == other, f"{what} of input {index}: {one!r} is not {other!r}"


def published(repository):
    return json.loads(Path(hf_hub_download(repository, "tokenizer.json")).read_bytes())


def multilingual():
    """XLM-RoBERTa's Unigram tokenizer, without the long words of its vocabulary, which only make it slow to load."""
    definition = published("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2")
    pieces = definition["model"]["vocab"]
    definition["model"]["vocab"] = pieces[:2000] + [each for each in pieces[2000:] if len(each[0]) == 1]
    definition["added_tokens"] = [token for token in definition["added_tokens"] if token["id"] < 2000]
    return definition


def assemble(tokens, merges, added, model, **parts):
    """`added` maps each added token to its flags. A text begins with `<s>`."""
    random.Random(0).shuffle(merges)
    ids = {token: index for index, token in enumerate(dict.fromkeys([*tokens, *map("".join, merges), *added]))}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    begin, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [{"id": ids[token], "content": token} | flags | own for token, own in added.items()],
        "model": {"type": "BPE", "vocab": ids, "merges": merges, **model},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [begin, text],
            "pair": [begin, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [ids["<s>"]], "tokens": ["<s>"]}},
        },
        "normalizer": None,
        "pre_tokenizer": None,
    } | parts


def split(pattern, behavior="Isolated", invert=False):
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": invert}


def byte_level(*patterns, normalizer=None, ignore_merges=False):
    """With no pattern of its own, it splits as GPT-2 does."""
    alphabet = [token for token in tiny_definition("qwen3")["model"]["vocab"] if len(token) == 1]
    step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": not patterns}
    added = {
        "<s>": {"special": True},
        "</s>": {"special": True},
        "<think>": {},
        "<｜a b▁｜>": {},
        "<é>": {},
        "<left>": {"lstrip": True},
        "<right>": {"rstrip": True},
        "word": {"single_word": True, "normalized": True},
    }
    return assemble(
        [*alphabet, "Hello"],  # a token that no merge produces
        random.Random(0).sample([list(pair) for pair in itertools.product(alphabet, repeat=2)], 30_000),
        added,
        {"ignore_merges": ignore_merges},
        normalizer=normalizer,
        pre_tokenizer={"type": "Sequence", "pretokenizers": [*(split({"Regex": each}) for each in patterns), step]},
        decoder=step,
    )


def byte_fallback(decoder, added, **parts):
    alphabet = [*"▁\n\t'.,<>1adehlnorstwxHé好🌍"]
    specials = {token: {"special": True} for token in ("<unk>", "<s>", "</s>")}
    return assemble(
        [*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *alphabet],
        [list(pair) for pair in itertools.product(alphabet, repeat=2)] + [["▁▁", "▁"], ["xx", "xx"]],
        specials | added,
        {"unk_token": "<unk>", "fuse_unk": True, "byte_fallback": True},
        decoder=SENTENCEPIECE_DECODERS[decoder],
        **parts,
    )


def metaspace(prepend_scheme, split):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": prepend_scheme, "split": split}


NFC = {"type": "NFC"}
MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
EVERY_SPLIT = {
    "type": "Sequence",
    "pretokenizers": [
        split({"String": "l"}, "MergedWithPrevious"),
        split({"Regex": "[st]"}, "MergedWithNext"),
        split({"Regex": "[x1]"}, "Contiguous"),
        split({"String": "."}, "Removed"),
        split({"Regex": "[^,]+"}, "Removed", invert=True),
    ],
}
STRUCTURES = {
    "gpt2": byte_level,
    "llama3": partial(byte_level, LLAMA_3, ignore_merges=True),
    "qwen": partial(byte_level, QWEN, normalizer=NFC),
    "qwen3_5": partial(byte_level, QWEN_3_5, normalizer=NFC),
    "hunyuan": partial(byte_level, *HUNYUAN),
    "gemma": partial(
        byte_fallback,
        "byte fallback",
        {"\n": {}, "\n\n": {}, "▁▁": {}, "<think>": {}},
        normalizer=MARK_SPACES,
        pre_tokenizer=split({"String": " "}, "MergedWithPrevious"),
    ),
    "llama2": partial(
        byte_fallback,
        "byte fallback, stripped",
        {"<think>": {"normalized": True}, "<right>": {"rstrip": True}},
        normalizer={"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, MARK_SPACES]},
    ),
    "llama2_metaspace": partial(
        byte_fallback,
        "byte fallback, stripped",
        {"<think>": {"normalized": True}, "<right>": {"rstrip": True}},
        pre_tokenizer=metaspace("first", split=False),
    ),
    "metaspace_words": partial(byte_fallback, "metaspace", {}, pre_tokenizer=metaspace("always", split=True)),
    "delimiters": partial(byte_fallback, "byte fallback", {}, pre_tokenizer=EVERY_SPLIT),
    "smollm2": partial(published, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "minilm": partial(published, "sentence-transformers/all-MiniLM-L6-v2"),
    "e5": partial(published, "intfloat/e5-small-v2"),
    "multilingual": multilingual,
}


@cache
def tokenizer_file(name):
    return json.dumps(STRUCTURES[name]()).encode()


@cache
def native_tokenizer(name):
    return NativeTokenizer(MemoryBlob(memoryview(tokenizer_file(name))))
