"""A small vocabulary whose tokens straddle every boundary in JSON, and ways to walk through its masks."""

from functools import cache

import numpy as np

from pyweb.text.grammar import GrammarCompiler
from pyweb.text.grammar.derivatives import derivative
from pyweb.text.grammar.rules import NOTHING, Choice, Concat, FreeText
from pyweb.text.grammar.scanners import json_string
from pyweb.text.tokenizer import Tokenizer, token_bytes
from tests.text.vocabularies import binding_for, byte_level_definition

END = 2
STRADDLING = [
    *["{}", "[]", "[[", "]]", "]]]", "}}", "}]", "]}", '{"', '"}', '"]', '",', '":', '":Ġ"', '",Ġ"', '""', 'Ġ"', '["'],
    *['"},Ġ{"', ",Ċ", "{Ċ", "ĊĠĠ", "ĊĠĠĠĠ", "ĠĠ", 'ĊĠĠ"', "Ċ}", '",Ċ', 'a"', 'ab"', 'abc",', '"a', '"ab"', "abcde"],
    *["\\n", '\\"', "\\\\", "\\u", "\\ud83c", "\\udf0d", '\\u00e9"', "00", "10", "123", ".5", "-1", "0.", "e+", "1,"],
    *["true", "null", "Ġfalse", "null}", "</", "<a", "a>", "</a>", "</a>Ċ", "x</a", "aa", "aba", 'ł"', "Ã©", "Ã©Ã"],
]


@cache
def straddling_tokenizer():
    definition = byte_level_definition()
    vocabulary = definition["model"]["vocab"]
    for token in STRADDLING:
        vocabulary.setdefault(token, len(vocabulary))
    return Tokenizer(binding_for(definition))


def new_compiler(tokenizer=None, shown=()):
    tokenizer = tokenizer or straddling_tokenizer()
    return GrammarCompiler(tokenizer, frozenset({END}), tokenizer.size + 7, shown)


shared_compiler = cache(new_compiler)


@cache
def spellings():
    return token_bytes(straddling_tokenizer())


def allowed(matcher):
    return np.flatnonzero(np.unpackbits(np.frombuffer(matcher.mask(), np.uint8), bitorder="little")).tolist()


def accepts(rule, text):
    return derivative(rule, text if isinstance(text, bytes) else text.encode()).nullable


def check_mask(matcher, text):
    """The mask must be what trying each token gives."""
    rests = {token: derivative(matcher.state, spelt) for token, spelt in enumerate(spellings()) if spelt}
    assert set(allowed(matcher)) - {END} == {token for token in rests if rests[token] is not NOTHING}, text


def walk(rule, random, most=300, check=lambda matcher, text: None):
    """A random reply that soon tries to close what it has opened, or None if it has not ended in `most` tokens."""
    matcher, tokens, spelt = shared_compiler().matcher(rule, [1]), [], spellings()
    for step in range(most):
        check(matcher, b"".join(spelt[token] for token in tokens))
        options = allowed(matcher)
        assert (END in options) == matcher.complete
        assert (options == [END]) == matcher.finished
        assert matcher.forced() is None or matcher.forced() in options
        closing = [token for token in options if token == END or spelt[token][-1:] in b'"]}>']
        token = random.choice(closing if closing and random.random() < 0.1 + step / 50 else options)
        matcher.push(token)
        if token == END:
            return straddling_tokenizer().decode(tokens)
        tokens.append(token)
    return None


def in_free_text(rule):
    """Whether the rule begins inside a `text_without`, or inside a `text_until` that has no upper bound."""
    match rule:
        case Concat(first, _):
            return in_free_text(first)
        case Choice(options):
            return any(map(in_free_text, options))
    return isinstance(rule, FreeText) and rule.most is None and rule.scanner is not json_string()
