import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyweb.text.detokenizer import Detokenizer
from pyweb.text.tokenizer import Tokenizer
from tests.text.properties import examples
from tests.text.vocabularies import KINDS, binding_for, definition_of, tokenizer_of

TEXT = "你好 🌍 👩‍👩‍👧 𠮷"
SPECIAL = 1


def stream(tokenizer, ids):
    detokenizer = Detokenizer(tokenizer)
    return [detokenizer.push(token_id) for token_id in ids], detokenizer.flush()


@pytest.mark.parametrize("kind", KINDS)
def test_no_half_character_is_sent_wherever_the_reply_ends(kind):
    tokenizer = tokenizer_of(kind)
    ids = tokenizer.encode(TEXT)
    for end in range(len(ids) + 1):
        pieces, rest = stream(tokenizer, ids[:end])
        assert "\ufffd" not in "".join(pieces)
        assert "".join(pieces) + rest == tokenizer.decode(ids[:end])


def test_a_character_is_sent_with_its_last_byte():
    tokenizer = tokenizer_of("byte level")
    assert stream(tokenizer, tokenizer.encode("1雨🌍")) == (["1", "", "", "雨", "", "", "", "🌍"], "")


def test_fallback_bytes_are_sent_when_their_run_ends():
    tokenizer = tokenizer_of("byte fallback")
    assert stream(tokenizer, tokenizer.encode("a雨 a")) == (["a", "", "", "", "雨 ", "a"], "")


@pytest.mark.parametrize("kind", ["byte level", "byte fallback, stripped"])
def test_special_tokens_break_no_character_and_take_no_space(kind):
    tokenizer = tokenizer_of(kind)
    ids = [each for token_id in tokenizer.encode(TEXT) for each in [token_id, *[SPECIAL] * 10]]
    pieces, rest = stream(tokenizer, ids)
    assert "".join(pieces) + rest == TEXT


def token_lists(tokenizer):
    """Real text, cut anywhere, between special tokens, tokens that are awkward to decode, and any others."""
    texts = st.text(TEXT + "aé\n\ufffd\ufeff", max_size=4).map(tokenizer.encode)
    cut_texts = st.builds(lambda ids, start, stop: ids[start:stop], texts, st.integers(0, 3), st.integers(1, 12))
    awkward = st.sampled_from([SPECIAL, *range(tokenizer.size - 6, tokenizer.size)])
    tokens = st.lists(awkward | st.integers(0, tokenizer.size - 1), max_size=4)
    return st.lists(texts | cut_texts | tokens, max_size=12).map(lambda runs: [each for run in runs for each in run])


@pytest.mark.parametrize("kind", KINDS)
@examples(200)
@given(data=st.data())
def test_the_pieces_join_to_the_unstreamed_text(kind, data):
    tokenizer = tokenizer_of(kind)
    ids = data.draw(token_lists(tokenizer))
    pieces, rest = stream(tokenizer, ids)
    assert "".join(pieces) + rest == tokenizer.decode(ids, skip_special_tokens=True)


class CountingTokenizer(Tokenizer):
    decoded = 0

    def decode(self, ids, **options):
        self.decoded += len(ids)
        return super().decode(ids, **options)


@pytest.mark.parametrize(
    ("kind", "token"),
    [
        ("byte level", "a"),
        ("byte level", "łä½"),  # the text never ends on a whole character
        ("byte level", "ÿ"),  # never valid
        ("byte level", "<|im_start|>"),
        ("byte fallback", "<0xE4>"),
        ("byte fallback, stripped", "▁"),
    ],
)
def test_a_token_costs_the_same_however_long_the_reply(kind, token):
    tokenizer = CountingTokenizer(binding_for(definition_of(kind)))
    stream(tokenizer, [tokenizer.token_id(token)] * 1000)
    assert tokenizer.decoded < 12 * 1000


@pytest.mark.parametrize("kind", KINDS)
def test_a_token_that_any_reply_has_had_needs_no_decoding(kind):
    tokenizer = CountingTokenizer(binding_for(definition_of(kind)))
    ids = [*tokenizer.encode("a a  aa a"), SPECIAL]
    stream(tokenizer, ids)
    tokenizer.decoded = 0
    pieces, rest = stream(tokenizer, ids + ids[::-1])
    assert tokenizer.decoded == 1  # the first token, which may lose its space
    assert "".join(pieces) + rest == tokenizer.decode(ids + ids[::-1], skip_special_tokens=True)


def test_a_decoder_that_looks_at_the_token_before_is_not_cached():
    decoder = {"type": "BPEDecoder", "suffix": "a"}  # a word's end becomes a space only once another token follows
    tokenizer = Tokenizer(binding_for(definition_of("metaspace") | {"decoder": decoder}))
    pieces, rest = stream(tokenizer, [tokenizer.token_id(token) for token in ["好", "▁a", "好", "好"]])
    assert "".join(pieces) + rest == "好▁ 好好"
