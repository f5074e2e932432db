"""The browser's tokenizer, in a real Pyodide, against the native library."""

import inspect
import unicodedata

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from pyweb.server.chromium import hosted
from pyweb.server.http import create_app
from pyweb.text.tokenizer import Tokenizer, token_bytes
from tests.text.structures import (
    STRUCTURES,
    assert_same,
    awkward_inputs,
    native_tokenizer,
    observe,
    tokenizer_file,
    unusual_characters,
)
from tools.common.driven_python import Python


@pytest.fixture(scope="module")
def python(browser):
    def file(request):
        return Response(tokenizer_file(request.path_params["name"]))

    app = Starlette(routes=[Route("/sub/path/tokenizers/{name}", file), Mount("/sub/path", create_app([]))])
    with hosted(app) as url:
        python = Python(browser.new_page(), url + "sub/path/")
        python.run(f"from pyweb import errors, host\n{inspect.getsource(observe)}\nresult = None")
        yield python


def compare(python, name, texts, id_lists):
    code = """
tokenizer = await host.open_tokenizer(await host.open_folder("tokenizers").fetch(name))
result = observe(tokenizer, texts, id_lists)
"""
    found = python.run(code, name=name, texts=texts, id_lists=id_lists)
    assert_same(found, observe(native_tokenizer(name), texts, id_lists))


@pytest.mark.parametrize("name", STRUCTURES)
def test_ids_and_text_are_the_native_ones(python, name):
    compare(python, name, *awkward_inputs(native_tokenizer(name)))


def test_a_batch_has_the_ids_of_each_text_alone(python):
    native = native_tokenizer("minilm")
    texts, _ = awkward_inputs(native)
    code = """
tokenizer = await host.open_tokenizer(await host.open_folder("tokenizers").fetch("minilm"))
result = [tokenizer.encode_batch(texts, add_special=special) for special in (False, True)]
"""
    expected = [[native.encode(text, add_special=special) for text in texts] for special in (False, True)]
    assert python.run(code, texts=texts) == expected


@pytest.mark.parametrize("name", ["qwen", "minilm"])
def test_unusual_characters_are_classed_as_they_are_natively(python, name):
    # The two native versions disagree with each other about later punctuation.
    def is_disputed(character):
        return unicodedata.category(character)[0] == "P" and unicodedata.ucd_3_2_0.category(character) == "Cn"

    texts = [text for text in unusual_characters() if not is_disputed(text[1]) and text[1] not in "\u166d\U000111c9"]
    compare(python, name, texts, [])


@pytest.mark.parametrize("name", ["qwen", "gemma", "llama2", "metaspace_words"])
def test_tokens_stand_for_the_native_bytes(python, name):
    code = """
from pyweb.text.tokenizer import Tokenizer, token_bytes
tokenizer = Tokenizer(await host.open_tokenizer(await host.open_folder("tokenizers").fetch(name)))
result = [spelt.hex() for spelt in token_bytes(tokenizer, ["</s>"])]
"""
    expected = token_bytes(Tokenizer(native_tokenizer(name)), ["</s>"])
    assert python.run(code, name=name) == [spelt.hex() for spelt in expected]


def test_masks_and_forced_tokens_are_the_native_ones(python):
    code = """
from pyweb.text.tokenizer import Tokenizer
tokenizer = Tokenizer(await host.open_tokenizer(await host.open_folder("tokenizers").fetch("smollm2")))
result = follow(tokenizer)
"""
    assert python.run(inspect.getsource(follow) + code) == follow(Tokenizer(native_tokenizer("smollm2")))


def follow(tokenizer):
    import zlib

    from pyweb.text import grammar
    from pyweb.text.grammar import rules

    properties = {"full_name": {"maxLength": 12}, "age": {"type": "integer", "maximum": 2**40}, "more": True}
    value = grammar.json_value({"properties": properties, "required": ["full_name"]})
    rule = rules.sequence(rules.text_until("</think>"), rules.SPACE, value)
    matcher = grammar.GrammarCompiler(tokenizer, frozenset({2}), tokenizer.size, []).matcher(rule, [1])
    seen = []
    for token in tokenizer.encode(
        'Hm.</think> {"full_name": "Zoë 🌍\\n", "age": 1099511627776, "more": [{"a": -1e3}]}'
    ):
        seen.append([zlib.crc32(matcher.mask()), matcher.forced()])
        matcher.push(token)
    return seen


def test_a_file_that_is_no_tokenizer_is_an_error(python):
    code = """
try:
    await host.open_tokenizer(await host.open_folder(".").fetch("site.json"))
    result = "no error"
except errors.LoadError as error:
    result = str(error)
"""
    assert "tokenizer.json" in python.run(code)
