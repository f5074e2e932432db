import io
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pyweb.errors import BadArgument
from pyweb.host.text_io import decode_text, read_stream, read_text, stream_lines
from tests.text.properties import examples

LINES = st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n\ufeff")))
MARKED = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@examples(100)
@given(LINES, st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from([None, *MARKED]))
def test_any_text_reads_the_same_however_it_was_saved(lines, line_end, encoding):
    written = line_end.join(lines)
    assert decode_text(f"\ufeff{written}".encode(encoding) if encoding else written.encode(), "it") == "\n".join(lines)


@examples(100)
@given(st.sampled_from([b"", *("\ufeff".encode(encoding) for encoding in MARKED)]), st.binary())
def test_any_bytes_are_whole_text_or_an_error(mark, data):
    try:
        text = decode_text(mark + data, "the file")
    except BadArgument as error:
        assert str(error).startswith("the file") and str(error).endswith("save it as UTF-8")
    else:
        assert not {0, ord("\r")} & set(text.encode())


@pytest.mark.parametrize(
    ("data", "cause"),
    [("café".encode("cp1252"), "see byte 3"), (b"\xef\xbb\xbfcaf\xe9", "see byte 6"), (b"a\0b\0", "unmarked UTF-16")],
)
def test_an_encoding_is_never_guessed(data, cause):
    with pytest.raises(BadArgument, match=cause):
        decode_text(data, "it")


def test_a_stream_may_reach_its_limit_but_not_pass_it():
    assert len(read_stream(io.BytesIO(b"a" * 2**20), "it", 2**20)) == 2**20
    with pytest.raises(BadArgument, match="it is over 1 MiB"):
        read_stream(io.BytesIO(b"a" * (2**20 + 1)), "it", 2**20)


def test_the_rest_of_a_long_line_is_skipped_in_small_pieces(tmp_path):
    limit = 4 << 20
    (tmp_path / "lines").write_bytes(b"a" * (3 * limit) + b"\r\nnext")
    lines = stream_lines(tmp_path / "lines", limit)
    assert len(next(lines)) == limit
    tracemalloc.start()
    try:
        assert list(lines) == ["next"]
        assert tracemalloc.get_traced_memory()[1] < limit // 4
    finally:
        tracemalloc.stop()


def test_a_name_may_begin_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~$notes é.txt").write_text("a")
    assert read_text((tmp_path / "~$notes é.txt").relative_to(tmp_path)) == "a"
