import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyweb.errors import Unsupported
from pyweb.text.tokenizer import token_bytes, token_decoder
from tests.text.properties import examples
from tests.text.vocabularies import KINDS, tokenizer_of


@pytest.mark.parametrize("kind", KINDS)
@examples(50)
@given(data=st.data())
def test_tokens_spell_what_the_library_decodes(kind, data):
    tokenizer = tokenizer_of(kind)
    runs = st.text().map(tokenizer.encode) | st.lists(st.integers(0, tokenizer.size - 1), max_size=3)
    ids = [tokenizer.token_id("a"), *data.draw(runs), *data.draw(runs)]  # a first token may lose its space
    spelt = b"".join(map(token_bytes(tokenizer).__getitem__, ids)).decode(errors="replace")
    decoded = tokenizer.decode(ids, skip_special_tokens=True)
    # One bad byte spoils a whole run of fallback bytes.
    assert spelt == decoded or (kind != "byte level" and "\ufffd" in spelt and "\ufffd" in decoded)


@pytest.mark.parametrize("decoder", [None, {"type": "WordPiece"}, {"type": "Replace", "pattern": {}, "content": ""}])
def test_a_decoder_whose_tokens_have_no_fixed_spelling_is_refused(decoder):
    with pytest.raises(Unsupported, match="byte-level or SentencePiece"):
        token_decoder(decoder)
