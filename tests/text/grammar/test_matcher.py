import itertools
import json
import random
import tracemalloc
from functools import cache

import pytest

from pyweb.errors import BadArgument, Unsupported
from pyweb.text.grammar import json_value
from pyweb.text.grammar import matcher as matcher_module
from pyweb.text.grammar.rules import SPACE, Rule, literal, optional, sequence, text_until
from pyweb.text.tokenizer import Tokenizer, token_bytes
from tests.text.grammar.support import (
    END,
    accepts,
    allowed,
    check_mask,
    in_free_text,
    new_compiler,
    straddling_tokenizer,
    walk,
)
from tests.text.structures import native_tokenizer
from tests.text.vocabularies import KINDS, binding_for, definition_of, tokenizer_of

PERSON = {
    "properties": {"full_name": {"type": "string"}, "year_of_birth": {"type": "integer"}},
    "required": ["full_name", "year_of_birth"],
}


@cache
def smollm2():
    tokenizer = Tokenizer(native_tokenizer("smollm2"))
    return tokenizer, new_compiler(tokenizer)


@pytest.mark.parametrize("name", [*KINDS, "qwen", "gemma", "llama2"])
def test_a_tokens_bytes_are_what_it_decodes_to(name):
    tokenizer = tokenizer_of(name) if name in KINDS else Tokenizer(native_tokenizer(name))
    letter, spelt = tokenizer.token_id("a"), token_bytes(tokenizer)
    for token in {*range(min(tokenizer.size, 600)), *range(tokenizer.size - 20, tokenizer.size)}:
        assert "a" + spelt[token].decode(errors="replace") == tokenizer.decode(
            [letter, token], skip_special_tokens=True
        )
    if "metaspace" not in name:  # Metaspace has no token for a part of a character
        text = "".join(map(chr, range(0x80, 0x800, 7))) + "好🌍"
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert b"".join(spelt[token] for token in ids).decode().lstrip(" ") == tokenizer.decode(ids)


@pytest.mark.parametrize("decoder", [None, {"type": "WordPiece", "prefix": "##", "cleanup": True}])
def test_an_unknown_decoder_is_refused(decoder):
    compiler = new_compiler(Tokenizer(binding_for(definition_of("metaspace") | {"decoder": decoder})))
    with pytest.raises(Unsupported, match="decoder"):
        compiler.matcher(json_value(True), [1])


def test_a_text_that_no_token_spells_is_an_error():
    with pytest.raises(Unsupported, match="no token"):
        new_compiler(tokenizer_of("metaspace")).matcher(literal("z"), [1]).mask()


def test_only_shown_special_tokens_count_as_text():
    rule = text_until("<|im_start|>")
    assert not {0, 1, END} & set(allowed(new_compiler().matcher(rule, [1])))
    shown = new_compiler(shown=["<|im_start|>"]).matcher(rule, [1])
    assert {0, 1, END} & set(allowed(shown)) == {1}
    shown.push(1)
    assert shown.finished and allowed(shown) == [END]


def test_a_token_that_is_not_allowed_changes_nothing():
    tokenizer, compiler = smollm2()
    matcher = compiler.matcher(json_value({"type": "integer"}), [1])
    mask = matcher.mask()
    assert len(mask) == 4 * -(-(tokenizer.size + 7) // 32)
    for token in [END, tokenizer.token_id("a"), tokenizer.size + 3, -1]:
        with pytest.raises(BadArgument):
            matcher.push(token)
    assert matcher.mask() is mask
    matcher.push(tokenizer.token_id("7"))
    assert matcher.complete and not matcher.finished


@pytest.mark.parametrize("indent", [None, 2])
def test_forced_tokens_are_those_of_the_whole_text(indent):
    tokenizer, compiler = smollm2()
    matcher, forced = compiler.matcher(json_value(PERSON), [1]), []
    for token in tokenizer.encode(json.dumps({"full_name": "Ada", "year_of_birth": 1815}, indent=indent)):
        assert matcher.forced() in (None, token)
        forced += [token] if matcher.forced() else []
        matcher.push(token)
    assert matcher.finished and tokenizer.decode(forced).endswith(' "year_of_birth":')


@pytest.mark.parametrize("name", ["qwen", "gemma", "llama2", "smollm2"])
def test_forced_tokens_spell_the_forced_text_and_never_a_special_token(name):
    tokenizer = Tokenizer(native_tokenizer(name))
    compiler, spelt = new_compiler(tokenizer), token_bytes(tokenizer)

    def forced(text):
        matcher, found = compiler.matcher(literal(text), tokenizer.encode("well\n")), []
        while (token := matcher.forced()) is not None:
            matcher.push(token)
            found.append(spelt[token])
        return found

    text = "§ the 好🌍 rest " * 60
    assert text.encode().startswith(found := b"".join(forced(text))) and 0 < len(text.encode()) - len(found) < 8
    assert all(forced("a <s> b <|im_start|> and the rest"))


def test_reasoning_is_unconstrained_and_its_mask_recurs():
    tokenizer, compiler = smollm2()
    reasoning = optional(sequence(SPACE, literal("<think>"), text_until("</think>")))
    matcher, masks = compiler.matcher(sequence(reasoning, SPACE, json_value({"type": "string"})), [1]), []
    for text, unconstrained in [("\n", False), ("<think>", True), ("Well", True), ("</think>", False), ('"a', False)]:
        for token in tokenizer.encode(text):
            matcher.push(token)
        assert in_free_text(matcher.state) == unconstrained
        masks.append(matcher.mask())
    assert masks[1] is masks[2]


def test_an_equal_schema_finds_its_masks_ready():
    tokenizer, compiler = straddling_tokenizer(), new_compiler()

    def held_after_a_reply():
        matcher = compiler.matcher(json_value(json.loads(json.dumps(PERSON))), [1])
        for token in tokenizer.encode('{"full_name": "Ada", "year_of_birth": 1815}', add_special_tokens=False):
            assert token in allowed(matcher)
            matcher.push(token)
        return compiler.masks.held_bytes

    assert held_after_a_reply() == held_after_a_reply()


def test_a_counter_does_not_make_memory_grow_without_bound(monkeypatch):
    monkeypatch.setattr(matcher_module, "MAX_CACHE_BYTES", 1 << 17)
    matcher = new_compiler().matcher(json_value({"items": {"const": 1}, "maxItems": 10**9}), [1])
    tokens = straddling_tokenizer().encode("[" + "1, " * 400, add_special_tokens=False)
    tracemalloc.start()
    try:
        for token in tokens:
            assert token in allowed(matcher)
            matcher.push(token)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1 << 18


WORDS = ["".join(each) for length in (1, 2, 3) for each in itertools.product('ab1"é', repeat=length)]


@pytest.mark.parametrize(
    "schema",
    [
        {"items": {"enum": [*WORDS, *range(130)]}},
        {"properties": {word: {"const": 1} for word in WORDS}, "required": [WORDS[100]]},
        {"properties": {word: {"const": 1} for word in WORDS}, "additionalProperties": {"const": 2}},
    ],
    ids=["enum", "keys", "other keys"],
)
def test_many_literals_give_the_masks_that_trying_each_token_does(schema):
    for seed in range(4):
        walk(json_value(schema), random.Random(seed), most=12, check=check_mask)


def test_a_tokens_work_does_not_grow_with_the_optional_properties(monkeypatch):
    def rules_built(count):
        tokenizer, compiler = smollm2()
        names = [tokenizer.decode([token]).strip() + str(token) for token in range(1000, 1000 + count)]
        schema = {"properties": {name: {"type": "integer"} for name in names}, "additionalProperties": True}
        matcher, built = compiler.matcher(json_value(schema), [1]), []
        with monkeypatch.context() as patch:
            make = type(Rule).__call__
            patch.setattr(type(Rule), "__call__", lambda *fields: built.append(None) or make(*fields))
            for token in tokenizer.encode(json.dumps(dict.fromkeys(names[:100:20], 1))):
                assert token in allowed(matcher)
                matcher.push(token)
        assert matcher.finished
        return len(built)

    assert rules_built(4900) < 5 * rules_built(100)


def test_the_largest_schemas_work():
    chain = {f"d{index}": {"$ref": f"#/$defs/d{index + 1}"} for index in range(2000)} | {"d2000": {"const": 5}}
    assert walk(json_value({"$ref": "#/$defs/d0", "$defs": chain}), random.Random(0)) == "5"
    names = [f"name {index}" for index in range(3000)]
    assert json.loads(walk(json_value({"enum": names}), random.Random(0))) in names
    wide = {"properties": dict.fromkeys(names[:1200], True), "required": names[:1200]}
    assert accepts(json_value(wide), json.dumps(dict.fromkeys(names[:1200], 1)))
